"""OpenTelemetry spans, made in a thread from each request's record once it has ended."""

import os
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from router import __version__
from router.core.errors import SetupError
from router.observe.record import FAULTS, Record
from router.observe.spool import Spool

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

_VARIABLES = ("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")


def wants_traces(endpoint: str | None) -> bool:
    return bool(endpoint or any(map(os.environ.get, _VARIABLES))) and os.environ.get("OTEL_TRACES_EXPORTER") != "none"


class Traces:
    """OpenTelemetry is slow to import, so that too is left to the thread."""

    def __init__(self, endpoint: str | None) -> None:
        self._url = _traces_url(endpoint) if endpoint else None
        self._provider: TracerProvider | None = None
        self.spool: Spool[tuple[Record, str | None]] = Spool("tracing", self._write)

    def close(self) -> None:
        self.spool.close()
        if self._provider:
            self._provider.shutdown()

    def _write(self, batch: list[tuple[Record, str | None]]) -> None:
        from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        self._provider = self._provider or _provider(self._url)
        tracer, propagator = self._provider.get_tracer("trtllm-router", __version__), TraceContextTextMapPropagator()
        for record, traceparent in batch:
            caller, start_ns = propagator.extract({"traceparent": traceparent or ""}), int(record.time * 1e9)
            span = tracer.start_span(
                f"infer {record.model}", caller, SpanKind.SERVER, _attributes(record), start_time=start_ns
            )
            if record.outcome in FAULTS:
                span.set_status(StatusCode.ERROR, record.outcome)
            if span.is_recording():
                inside, from_ns = set_span_in_context(span), start_ns
                for name, until_s in _phases(record):
                    until_ns = start_ns + int(until_s * 1e9)
                    tracer.start_span(name, inside, start_time=from_ns).end(until_ns)
                    from_ns = until_ns
            span.end(start_ns + int(record.total_s * 1e9))


def _traces_url(endpoint: str) -> str:
    if not endpoint.startswith(("http://", "https://")):
        example = "such as http://127.0.0.1:4318"
        raise SetupError(f"log.otlp_endpoint: {endpoint!r} must be the URL of a collector's OTLP/HTTP port, {example}")
    return endpoint if urlsplit(endpoint).path.strip("/") else endpoint.rstrip("/") + "/v1/traces"


def _provider(url: str | None) -> TracerProvider:
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    resource = Resource.create({"service.name": "trtllm-router"}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint=url)))
    return provider


def _phases(record: Record) -> list[tuple[str, float]]:
    """Each with its end."""
    phases = [("queue", record.wait_s)]
    if record.first_token_s is not None:
        return [*phases, ("prefill", record.first_token_s), ("decode", record.total_s)]
    return [*phases, ("run", record.total_s)] if record.attempts else phases


def _attributes(record: Record) -> dict[str, Any]:
    attributes = {
        "gen_ai.request.model": record.model,
        "gen_ai.request.max_tokens": record.max_tokens,
        "gen_ai.usage.input_tokens": record.prompt_tokens,
        "gen_ai.usage.output_tokens": record.output_tokens,
        "error.type": None if record.outcome == "ok" else record.outcome,
        "router.request_id": record.id,
    }
    for name in ("worker", "attempts", "resumes", "pauses", "tenant", "adapter", "adapter_tier", "cached_tokens"):
        attributes[f"router.{name}"] = getattr(record, name)
    return {name: value for name, value in attributes.items() if value not in (None, "", [])}

"""`/metrics`. Every label's values come from the config or from a fixed list, never from a client."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import get_args
from weakref import WeakSet

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import HistogramMetricFamily, Metric

from router import __version__
from router.control import State
from router.core.errors import Code, RequestError
from router.dispatch.live import LiveRequest
from router.dispatch.service import Service
from router.dispatch.totals import Totals
from router.dispatch.worker import Worker
from router.observe.gpus import Reading
from router.observe.record import OUTCOMES, TIERS, Record
from router.observe.status import kv_used_tokens
from router.observe.tally import Tally

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Samples = Iterable[tuple[dict[str, str], float | None]]

_MODEL_COUNTERS = {
    "judged": ("judged_requests", "Requests that were compared with the latency targets"),
    "within_target": ("within_target_requests", "Requests that met the latency targets"),
    "prompt_tokens": ("prompt_tokens", "Prompt tokens sent to workers"),
    "cached_tokens": ("cached_prompt_tokens", "Prompt tokens that were cached, by the worker's count or an estimate"),
    "output_tokens": ("output_tokens", "Tokens made"),
    "retries": ("retries", "Attempts after a request's first"),
    "resumes": ("resumes", "Retries that went on from tokens already made"),
    "pauses": ("pauses", "Times that an answer was paused to lend its adapter's slot"),
}
_HISTOGRAMS = {
    "wait": ("queue_wait", "From arrival until a worker took the request, or it left the queue"),
    "first_token": ("first_token", "From arrival until the first token"),
    "output_token": ("output_token", "A request's mean time for each token after the first"),
    "duration": ("request_duration", "From arrival until the end of a successful request"),
}
_WORKER_SERIES: dict[str, tuple[str, Callable[[Worker], float | None]]] = {
    "in_flight": ("Requests that it is running", lambda w: len(w.requests)),
    "max_batch_size": ("The most that it can run", lambda w: w.load.capacity.max_batch_size if w.load else None),
    "kv_used_tokens": ("KV cache in use", kv_used_tokens),
    "kv_cache_tokens": ("Size of its KV cache", lambda w: w.load.capacity.kv_cache_tokens if w.load else None),
    "running_adapters": ("GPU slots in use", lambda w: w.load.adapters.used_slots if w.load else None),
    "gpu_slots": (
        "Its GPU slots; an adapter of a high rank takes several",
        lambda w: w.load.capacity.gpu_slots if w.load else None,
    ),
    "requests_total": ("Attempts that it was given", lambda w: w.served),
    "restarts_total": ("Times that its process was replaced", lambda w: w.process.restarts if w.process else None),
}
_GPU_SERIES = {
    "utilization": ("nv_gpu_utilization", "Share of the time that the GPU was busy"),
    "memory_used_bytes": ("nv_gpu_memory_used_bytes", "GPU memory in use"),
    "memory_total_bytes": ("nv_gpu_memory_total_bytes", "GPU memory"),
    "power_watts": ("nv_gpu_power_usage", "Power drawn, in watts"),
    "power_limit_watts": ("nv_gpu_power_limit", "The most power that may be drawn, in watts"),
    "energy_joules": ("nv_energy_consumption", "Joules used since the driver was loaded"),
}
_TRITON_COUNTERS: dict[str, tuple[str, Callable[[Totals], float]]] = {
    "request_success": ("Requests that succeeded", lambda t: t.successes),
    "count": ("Inferences: one for each success", lambda t: t.successes),
    "exec_count": ("Executions: one for each success", lambda t: t.successes),
    "request_duration_us": ("Time that successes took", lambda t: round(t.success_s * 1e6)),
    "queue_duration_us": ("Time that successes waited for a worker", lambda t: round(t.queue_s * 1e6)),
    "compute_infer_duration_us": ("Time that they spent on one", lambda t: round((t.success_s - t.queue_s) * 1e6)),
    "compute_input_duration_us": ("Always 0: counted in compute_infer", lambda _: 0),
    "compute_output_duration_us": ("Always 0: counted in compute_infer", lambda _: 0),
}
_REASONS = ("REJECTED", "CANCELED", "BACKEND", "OTHER")
# prometheus-client would add `_total` to the names of Triton's counters, so they pass through it without a type.
_BARE_COUNTER = "unknown"


class Metrics:
    def __init__(self, service: Service) -> None:
        self.tallies: dict[str, Tally] = defaultdict(Tally)
        self._service = service
        self._triton: dict[str, Totals] = defaultdict(Totals)
        self._triton_failures: Counter[tuple[str, str]] = Counter()
        self._refusals: Counter[Code] = Counter()
        self._counted: WeakSet[RequestError] = WeakSet()
        self._process = ProcessCollector(registry=None)

    def add(self, live: LiveRequest, record: Record) -> None:
        self.tallies[record.model].add(record)
        name = self._triton_name(live)
        self._triton[name].add(live)
        if live.error:
            self._triton_failures[name, _reason(record)] += 1
            self._counted.add(live.error)

    def refused(self, error: RequestError) -> None:
        """An error passes several layers on its way out, and counts only at the first."""
        if error not in self._counted:
            self._counted.add(error)
            self._refusals[error.code] += 1

    async def render(self, gpus: list[Reading]) -> bytes:
        parts = []
        for group in (self._tritons(gpus), self._models(), self._workers(), self._process.collect()):
            for family in group:
                parts.append(generate_latest(_Only(family)))
                await asyncio.sleep(0)  # streams go on between families
        return b"".join(parts).replace(b" untyped\n", b" counter\n")

    def _triton_name(self, live: LiveRequest) -> str:
        """The name that the client used, so that `model="ensemble"` goes on working and a sum counts nothing twice."""
        name = live.request.caller.model
        return name if self._service.names.get(name) is live.pool else live.pool.name

    def _tritons(self, gpus: list[Reading]) -> Iterator[Metric]:
        service = self._service
        names = {name: {"model": name, "version": "1"} for name in service.names}
        for suffix, (text, read) in _TRITON_COUNTERS.items():
            samples: Samples = ((labels, read(self._triton[name])) for name, labels in names.items())
            yield _family(f"nv_inference_{suffix}", text, samples, _BARE_COUNTER)
        samples = ((names[n] | {"reason": why}, self._triton_failures[n, why]) for n in names for why in _REASONS)
        yield _family("nv_inference_request_failure", "Requests that failed", samples, _BARE_COUNTER)
        pools = service.pools.values()
        waiting = Counter(self._triton_name(ticket.owner) for pool in pools for ticket in pool.scheduler.waiting)
        samples = ((labels, waiting[name]) for name, labels in names.items())
        yield _family("nv_inference_pending_request_count", "Requests that wait for a worker", samples)
        for key, (name, text) in _GPU_SERIES.items():
            samples = (({"gpu_uuid": gpu["uuid"]}, gpu.get(key)) for gpu in gpus)
            yield _family(name, text, samples, _BARE_COUNTER if key == "energy_joules" else "gauge")

    def _models(self) -> Iterator[Metric]:
        service = self._service
        pools = [({"model": name}, pool) for name, pool in service.pools.items()]
        tallies = [(labels, self.tallies[pool.name]) for labels, pool in pools]
        yield _family("router_build_info", "The router's version", [({"version": __version__}, 1)])
        yield _family("router_ready", "1 if the router takes requests for every model", [({}, service.ready)])
        yield _family("router_model_ready", "1 if the model has a ready worker", ((m, p.ready) for m, p in pools))
        samples: Samples = ((model, len(pool.scheduler.waiting)) for model, pool in pools)
        yield _family("router_queued_requests", "Requests that wait for a worker", samples)
        targets = service.config.latency_targets
        samples = [({"target": name}, getattr(targets, f"{name}_s")) for name in ("first_token", "output_token")]
        yield _family("router_latency_target_seconds", "The configured targets", samples)
        samples = (({"code": name}, self._refusals[code]) for code, name in OUTCOMES.items())
        yield _family("router_refusals_total", "Calls that were refused before they reached a queue", samples)
        outcomes = ("ok", *OUTCOMES.values())
        samples = ((m | {"outcome": one}, tally.outcomes[one]) for m, tally in tallies for one in outcomes)
        yield _family("router_requests_total", "Requests that have ended", samples)
        samples = ((m | {"tier": tier}, tally.adapter_tiers[tier]) for m, tally in tallies for tier in TIERS)
        yield _family("router_adapter_requests_total", "Requests, by where their adapter was: gpu is a hit", samples)
        for key, (name, text) in _MODEL_COUNTERS.items():
            yield _family(f"router_{name}_total", text, ((model, getattr(tally, key)) for model, tally in tallies))
        for key, (name, text) in _HISTOGRAMS.items():
            family = HistogramMetricFamily(f"router_{name}_seconds", text, labels=["model"])
            for model, tally in tallies:
                histogram = getattr(tally, key)
                buckets = zip([*map(str, histogram.bounds), "+Inf"], accumulate(histogram.counts), strict=True)
                family.add_metric([model["model"]], list(buckets), histogram.sum)
            yield family

    def _workers(self) -> Iterator[Metric]:
        workers = [({"model": w.pool.name, "worker": w.id}, w) for w in self._service.workers.values()]
        states = ((labels | {"state": one}, w.state == one) for labels, w in workers for one in get_args(State))
        yield _family("router_worker_state", "1 for the state that the worker is in", states)
        for name, (text, read) in _WORKER_SERIES.items():
            yield _family(f"router_worker_{name}", text, ((labels, read(worker)) for labels, worker in workers))


class _Only(CollectorRegistry):
    def __init__(self, family: Metric) -> None:
        self._family = family

    def collect(self) -> Iterable[Metric]:
        return [self._family]


def _family(name: str, text: str, samples: Samples, kind: str = "gauge") -> Metric:
    family = Metric(name.removesuffix("_total"), text, "counter" if name.endswith("_total") else kind)
    for labels, value in samples:
        if value is not None:
            family.add_sample(name, labels, value)
    return family


def _reason(record: Record) -> str:
    if record.outcome == "cancelled":
        return "CANCELED"
    if record.attempts:
        return "BACKEND"
    return "REJECTED" if record.outcome in ("resource_exhausted", "deadline_exceeded") else "OTHER"

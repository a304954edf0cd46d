import http.client
import json
import os
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.files import write_adapter
from tests.support.gpus import gpu_environment, host
from tests.support.router import free_port, serving, sim, wait_for
from tests.support.router import http as call

HERE = Path(__file__).parent
KEY = {"x-api-key": "a-secret-key"}
MARKUP = "<img src=x onerror=alert(1)>"  # a GPU's name


@pytest.fixture(scope="package")
def collector():
    """Takes OTLP over HTTP, and keeps the spans."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            export = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["content-length"])))
            if self.path == "/v1/traces":
                server.spans += [s for one in export.resource_spans for scope in one.scope_spans for s in scope.spans]
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", free_port()), Handler) as server:
        server.spans = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="package")
def shared_router(tiny_model, tmp_path_factory, collector):
    """Two workers, each on a stand-in GPU and with room for one request."""
    folder = tmp_path_factory.mktemp("observed")
    for seed, name in enumerate(("legal", "poet", "fresh")):
        write_adapter(folder / "adapters" / name, tiny_model, seed)
    env = gpu_environment(host(2, names=dict.fromkeys((0, 1), MARKUP)))
    env["PYTHONPATH"] = os.pathsep.join([str(HERE / "nvml"), str(HERE.parents[1])])
    model = sim(tiny_model, max_batch_size=1, max_seq_len=200_000, adapters={"dir": str(folder / "adapters")})
    log = {"level": "debug", "format": "json", "requests": str(folder / "requests.jsonl")}
    with serving(
        {"tiny": model},
        env | {"OTEL_BSP_SCHEDULE_DELAY": "100"},
        keys=[{"key": KEY["x-api-key"], "tenant": "acme"}],
        log=log | {"otlp_endpoint": f"http://127.0.0.1:{collector.server_port}"},
    ) as router:
        router.requests_file = folder / "requests.jsonl"
        yield router


@pytest.fixture
def router(shared_router):
    yield shared_router
    shared_router.wait_idle()
    shared_router.wait_ready()


def why(router, request_id):
    return call(f"{router.metrics_url}/admin/requests/{request_id}")


@contextmanager
def long_requests(router, *ids):
    """Each is running or queued before the next is sent, and all are cancelled at the end."""
    connections = [http.client.HTTPConnection("127.0.0.1", router.listen["http_port"]) for _ in ids]
    try:
        for connection, request_id in zip(connections, ids, strict=True):
            body = json.dumps({"text_input": "Hello", "max_tokens": 100_000})
            connection.request("POST", "/v2/models/tiny/generate", body, KEY | {"x-request-id": request_id})
            wait_for(lambda request_id=request_id: why(router, request_id).status == 200)
        yield
    finally:
        for connection in reversed(connections):
            connection.close()

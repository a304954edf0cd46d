"""What is told of one request: by `why`, in the logs, and as a trace."""

import json
import logging
import subprocess
import sys
import time

import msgspec
import pytest

from router.config.schema import LatencyTargets
from router.core.errors import SetupError
from router.observe import record, request_log
from router.observe.traces import Traces
from tests.observe.conftest import KEY, long_requests, why
from tests.support.router import http, serving, sim, wait_for

SECRET = "my diagnosis is private "


def made_up(**fields):
    blank = dict.fromkeys(record.Record.__struct_fields__, 0) | {"id": "r", "model": "m", "attempts": []}
    return record.Record(**blank | {"outcome": "ok", "first_token_s": None} | fields)


def logged(path, request_id):
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return [line for line in map(json.loads, lines) if line["id"] == request_id]


def test_why_names_the_worker_and_the_costs(router):
    response = router.generate(model="poet", headers=KEY | {"x-request-id": "team/1"})
    [told] = why(router, "team/1").json["requests"]
    assert (told["worker"], told["outcome"], told["adapter"]) == (response.worker, "ok", "poet")
    assert told["costs_s"][response.worker] == min(told["costs_s"].values())
    assert 0 <= told["wait_s"] < told["first_token_s"] < told["total_s"]
    shown = router.cli("why", "team/1").stdout
    assert "Request team/1 to tiny: ok" in shown and "poet" in shown
    assert [line.split()[0] for line in shown.splitlines() if "chosen" in line] == [response.worker]


def test_why_knows_running_queued_repeated_and_unknown_ids(router):
    with long_requests(router, "w1", "w2", "w3"):
        told = [why(router, name).json["requests"][0] for name in ("w1", "w2", "w3")]
        assert [one["outcome"] for one in told] == ["running", "running", "queued"] and told[2]["worker"] is None
        assert "queued" in router.cli("why", "w3").stdout
    router.generate(headers=KEY | {"x-request-id": "w1"})
    router.wait_idle()
    assert [one["outcome"] for one in why(router, "w1").json["requests"]] == ["ok", "cancelled"]
    assert why(router, "nobody").status == 404 and "no request 'nobody'" in why(router, "nobody").json["error"]


@pytest.mark.parametrize("path", ["overview", "requests/w1"])
def test_the_new_admin_calls_are_guarded(router, path):
    assert http(f"{router.metrics_url}/admin/{path}", headers={"host": "router.test"}).status == 401


def test_logs_tell_of_a_request_but_not_what_it_said(router):
    router.requests_file.rename(router.requests_file.with_suffix(".1"))  # as logrotate does
    router.generate(SECRET * 40, "legal", KEY | {"x-request-id": "logged"})
    [line] = wait_for(lambda: logged(router.requests_file, "logged"))
    expected = {"model": "tiny", "tenant": "acme", "adapter": "legal", "priority": 5, "outcome": "ok"}
    assert line.items() >= (expected | {"max_tokens": 8, "output_tokens": 8}).items()
    assert len(line["blocks"]) == line["prompt_tokens"] // 64 > 0 and line["time"] == pytest.approx(time.time(), abs=99)
    [entry] = [json.loads(text) for text in router.log.splitlines() if '"request_id": "logged"' in text]
    assert entry["level"] == "debug" and entry["worker"] == line["worker"]
    everything = router.log + router.requests_file.read_text()
    assert "diagnosis" not in everything and KEY["x-api-key"] not in everything
    assert router.requests_file.stat().st_mode & 0o077 == 0


def test_warnings_are_few_and_only_for_our_own_failures(caplog, monkeypatch):
    lines = request_log.RequestLines()
    with caplog.at_level(logging.WARNING):
        for outcome in ["ok", "cancelled", "invalid_argument", *["unavailable"] * 50]:
            lines.add(made_up(outcome=outcome, adapter="a\n12:00 forged"))
        monkeypatch.setattr(request_log, "_WARN_EVERY_S", 0)
        lines.add(made_up(outcome="unavailable"))
    first, second = caplog.messages
    assert "unavailable" in first and "\n" not in first and "49 more" in second


def test_an_unwritable_request_log_stops_the_start(tiny_model, tmp_path):
    with serving({"tiny": sim(tiny_model, 1)}, wait=False, log={"requests": str(tmp_path / "no/log")}) as router:
        assert router.process.wait(90) != 0
        assert "log.requests: cannot write to" in router.log and "Traceback" not in router.log


def test_the_request_log_outlasts_a_failing_disk_and_is_flushed_at_the_end(tmp_path, caplog):
    path = tmp_path / "logs/requests"
    path.parent.mkdir()
    spool = request_log.RequestFile(str(path)).spool
    path.parent.rename(tmp_path / "gone")
    spool.put((made_up(id="lost"), []))
    wait_for(lambda: "log.requests is losing requests" in caplog.text)
    path.parent.mkdir()
    spool.put((made_up(id="kept"), []))
    spool.close()
    assert logged(path, "kept")


@pytest.mark.parametrize(
    ("fields", "verdict"),
    [
        ({"first_token_s": 0.9, "total_s": 5, "output_tokens": 100}, True),
        ({"first_token_s": 0.9, "total_s": 7, "output_tokens": 100}, False),
        ({"first_token_s": 0.9, "total_s": 1.5, "output_tokens": 3}, True),
        ({"first_token_s": 0.9, "total_s": 5, "output_tokens": 100, "pause_s": 3}, False),
        ({"first_token_s": 1.2}, False),
        ({"first_token_s": 1.2, "prompt_tokens": 8000}, True),
        ({"total_s": 5, "output_tokens": 100}, True),
        ({"total_s": 7, "output_tokens": 100}, False),
        ({"total_s": 7}, None),
        ({"outcome": "unavailable"}, False),
        ({"outcome": "cancelled", "wait_s": 0.1}, None),
        ({"outcome": "cancelled", "wait_s": 9}, False),
    ],
)
def test_the_verdict_on_the_targets(fields, verdict):
    assert record._judge(msgspec.structs.replace(made_up(), **fields), LatencyTargets()) is verdict


def test_spans_continue_the_callers_trace(router, collector):
    sampled, unsampled, parent = "ab" * 16, "cd" * 16, "12" * 8
    for traceparent in (f"00-{unsampled}-{parent}-00", "nonsense", f"00-{sampled}-{parent}-01"):
        response = router.generate(SECRET, headers=KEY | {"traceparent": traceparent})

    def trace(trace_id):
        return {span.name: span for span in list(collector.spans) if span.trace_id.hex() == trace_id}

    wait_for(lambda: len(trace(sampled)) == 4, "the spans")
    root, *phases = map(trace(sampled).get, ("infer tiny", "queue", "prefill", "decode"))
    assert root.parent_span_id.hex() == parent and all(span.parent_span_id == root.span_id for span in phases)
    starts, ends = [span.start_time_unix_nano for span in phases], [span.end_time_unix_nano for span in phases]
    assert [root.start_time_unix_nano, *ends] == [*starts, root.end_time_unix_nano]
    attributes = {one.key: one.value.string_value for one in root.attributes}
    assert attributes["router.worker"] == response.worker
    assert attributes["router.request_id"] == response.headers["x-request-id"]
    assert not trace(unsampled) and "diagnosis" not in str(root)


def test_a_collector_needs_a_url():
    with pytest.raises(SetupError, match="OTLP/HTTP"):
        Traces("collector:4317")


def test_opentelemetry_is_not_imported_unless_it_is_used():
    code = "import sys, router.cli.router_process; sys.exit('opentelemetry' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

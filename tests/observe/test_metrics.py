import json
import os
import re
import subprocess
import sys
import threading

import pytest
import tritonclient.grpc as grpcclient
import yaml
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException

from router.observe import gpus
from router.plan import Gpu
from tests.observe.conftest import HERE, KEY, long_requests, why
from tests.observe.nvml import pynvml
from tests.support.gpus import host, use_gpus, uuid
from tests.support.peers import debian_program
from tests.support.router import http, wait_for

MONITORING = HERE.parents[1] / "deploy/monitoring"


def scrape(router):
    """By each series as it is written. The library's parser would rename Triton's counters."""
    lines = http(f"{router.metrics_url}/metrics").body.decode().splitlines()
    return {series: float(value) for series, _, value in (line.rpartition(" ") for line in lines if line[0] != "#")}


def total(series, name, *labels):
    return sum(v for key, v in series.items() if key.partition("{")[0] == name and all(one in key for one in labels))


def panel_queries():
    panels = json.loads((MONITORING / "grafana.json").read_text())["panels"]
    return [target["expr"] for panel in panels for target in panel["targets"]]


@pytest.fixture(scope="module")
def promtool():
    path = debian_program("prometheus", "usr/bin/promtool")
    return lambda *words, **more: subprocess.run([path, *map(str, words)], capture_output=True, **more)


def test_requests_are_counted_once(router):
    before = scrape(router)
    for model in ("tiny", "ensemble", "legal"):
        assert router.generate(model=model, headers=KEY).status == 200
    after = scrape(router)
    added = {series: after[series] - before.get(series, 0) for series in after}
    assert total(added, "nv_inference_request_success", 'version="1"') == 3
    assert added['nv_inference_request_success{model="ensemble",version="1"}'] == 1
    assert added['router_requests_total{model="tiny",outcome="ok"}'] == 3
    assert total(added, "router_output_tokens_total") == 24 and total(added, "router_prompt_tokens_total") == 9
    assert total(added, "router_worker_requests_total") == total(added, "router_judged_requests_total") == 3
    assert total(added, "router_first_token_seconds_bucket", "+Inf") == 3
    duration_us = total(added, "nv_inference_request_duration_us")
    assert duration_us == pytest.approx(1e6 * total(added, "router_request_duration_seconds_sum"), abs=10)


def test_an_adapter_is_loaded_and_then_hit(router):
    before = scrape(router)
    for _ in range(2):
        assert router.generate(model="fresh", headers=KEY | {"x-router-worker": "tiny-0"}).status == 200
    after, name = scrape(router), "router_adapter_requests_total"
    assert [total(after, name, tier) - total(before, name, tier) for tier in ("disk", "host", "gpu")] == [1, 0, 1]


def test_each_refusal_is_counted_once(router):
    before = scrape(router)
    assert router.generate().status == router.post("/v1/completions", {}).status == 401
    assert router.generate(headers=KEY, max_tokens=-1).status == 400
    with grpcclient.InferenceServerClient(router.grpc) as client, pytest.raises(InferenceServerException):
        client.infer("tiny", [])
    assert router.generate(headers=KEY | {"x-router-timeout": "0.5"}, max_tokens=100_000).status == 504  # it ran
    after, name = scrape(router), "router_refusals_total"
    added = [total(after, name, code) - total(before, name, code) for code in ("unauthenticated", "invalid", "code")]
    assert added == [3, 1, 4]


def test_the_pending_count_is_the_queue(router):
    cancelled = total(scrape(router), "nv_inference_request_failure", "CANCELED")
    with long_requests(router, "m1", "m2", "m3"):
        series = scrape(router)
        assert total(series, "nv_inference_pending_request_count") == total(series, "router_queued_requests") == 1
        assert total(series, "router_worker_in_flight") == 2
    router.wait_idle()
    assert total(scrape(router), "nv_inference_request_failure", "CANCELED") == cancelled + 3


def test_a_lost_worker_shows_as_a_resume_and_a_restart(router):
    with long_requests(router, "moved"):
        wait_for(lambda: why(router, "moved").json["requests"][0]["output_tokens"])
        first = why(router, "moved").json["requests"][0]["worker"]
        os.kill(router.worker(first)["pid"], 9)
        wait_for(lambda: len(why(router, "moved").json["requests"][0]["attempts"]) == 2)
    router.wait_idle()
    router.wait_ready()
    series = scrape(router)
    assert total(series, "router_retries_total") == total(series, "router_resumes_total") == 1
    assert total(series, "router_worker_restarts_total", first) == 1
    events = [event["text"] for event in http(f"{router.metrics_url}/admin/overview").json["events"]]
    assert events[0] == f"{first} is ready" and any(text.startswith(f"{first} is down") for text in events)


def test_clients_cannot_add_series(router):
    before = scrape(router).keys()
    for n, model in enumerate(("poet", "tensorrt_llm_bls", "no-such-model")):
        router.generate(model=model, headers=KEY | {"x-request-id": f"id{n}", "x-router-priority": str(n + 7)})
    router.generate(headers=KEY | {"x-router-worker": "no-such-worker"})
    router.generate(headers=KEY, lora_name="no-such-adapter")
    assert scrape(router).keys() == before
    assert not re.search("acme|poet", "".join(before))


def test_gpu_series_have_tritons_names_and_units(router):
    series = scrape(router)
    expected = {"utilization": 0.75, "power_usage": 412, "power_limit": 700, "memory_total_bytes": 80 * 2**30}
    assert {name: series[f'nv_gpu_{name}{{gpu_uuid="{uuid(1)}"}}'] for name in expected} == expected
    text = http(f"{router.metrics_url}/metrics").body.decode()
    kinds = {family.name: family.type for family in text_string_to_metric_families(text)}
    assert kinds["nv_energy_consumption"] == kinds["nv_inference_request_success"] == "counter"


async def test_a_driver_that_withholds_or_hangs_costs_only_its_figures(monkeypatch):
    use_gpus(monkeypatch, host(1, unsupported=["GetTotalEnergyConsumption"]))
    monkeypatch.setitem(sys.modules, "pynvml", pynvml)
    meter = gpus.GpuMeter()
    meter.gpus = [Gpu(index=0, uuid=uuid(0))]
    [reading] = await meter.read()
    assert reading["power_watts"] == 412 and "energy_joules" not in reading
    recovered = threading.Event()
    monkeypatch.setattr(pynvml, "nvmlDeviceGetPowerUsage", lambda _: recovered.wait(30))
    monkeypatch.setattr(gpus, "_FRESH_S", 0)
    monkeypatch.setattr(gpus, "_PATIENCE_S", 0.05)
    [reading] = await meter.read()
    recovered.set()
    assert reading["uuid"] == uuid(0) and "power_watts" not in reading


@pytest.mark.parametrize("name", ["grafana.json", "alerts.yaml"])
def test_every_name_and_label_value_in_use_is_exported(router, name):
    exported = scrape(router)
    text = (MONITORING / name).read_text().replace('\\"', '"')
    used = set(re.findall(r"\b(?:router|nv|process)_[a-z_]+", text))
    assert len(used) > 5 and not used - {series.partition("{")[0] for series in exported}
    for label, values in re.findall(r'\b(state|outcome|tier|target)=~?"([^"]+)"', text):
        assert all(f'{label}="{value}"' in "".join(exported) for value in values.split("|"))


def test_promtool_accepts_the_metrics(router, promtool):
    done = promtool("check", "metrics", input=http(f"{router.metrics_url}/metrics").body)
    complaints = (done.stdout + done.stderr).decode().splitlines()
    assert complaints and all(line.startswith("nv_") for line in complaints)  # it dislikes Triton's names


def test_promtool_accepts_the_rules_and_the_dashboards_queries(promtool, tmp_path):
    rules = [{"record": f"q{n}", "expr": q.replace("$__rate_interval", "1m")} for n, q in enumerate(panel_queries())]
    (tmp_path / "panels.yaml").write_text(yaml.safe_dump({"groups": [{"name": "panels", "rules": rules}]}))
    done = promtool("check", "rules", MONITORING / "alerts.yaml", tmp_path / "panels.yaml")
    assert done.returncode == 0, done.stdout + done.stderr


def test_alerts_fire_for_the_sick_model_only(promtool, tmp_path):
    series = {  # a sick model's values, and a well one's
        'up{job="trtllm-router",': ("0x60", "1x60"),
        "router_model_ready{": ("1x30 0x30", "1x60"),
        'router_worker_state{state="failed",': ("1x60", "0x60"),
        'router_worker_state{state="ready",': ("0x60", "1x60"),
        "router_worker_restarts_total{": ("0+1x60", "1x60"),
        'router_requests_total{outcome="ok",': ("0+100x60", "0+100x60"),
        'router_requests_total{outcome="unavailable",': ("0+10x60", "0+1x60"),
        "router_judged_requests_total{": ("0+100x60", "0+100x60"),
        "router_within_target_requests_total{": ("0+80x60", "0+99x60"),
        "router_queued_requests{": ("50x60", "0x58 50 50"),
        'router_adapter_requests_total{tier="gpu",': ("0+100x60", "0+100x60"),
        'router_adapter_requests_total{tier="disk",': ("0+100x60", "0+5x60"),
    }
    inputs = [
        {"series": f'{start}model="{model}"}}', "values": values}
        for start, both in series.items()
        for model, values in zip(("sick", "well"), both, strict=True)
    ]
    rules = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"][0]["rules"]
    check = {"expr": 'count by (model) (ALERTS{alertstate="firing"})', "eval_time": "59m"}
    check["exp_samples"] = [{"labels": '{model="sick"}', "value": len(rules)}]
    tests = [{"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}]
    (tmp_path / "t.yaml").write_text(yaml.safe_dump({"rule_files": [str(MONITORING / "alerts.yaml")], "tests": tests}))
    done = promtool("test", "rules", tmp_path / "t.yaml")
    assert done.returncode == 0, done.stdout + done.stderr

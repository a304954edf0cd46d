import json
import time
from collections import Counter
from contextlib import ExitStack

import psutil
import pytest
from tritonclient.grpc.model_config_pb2 import ModelConfig

from router.protocols.triton_signature import Signature
from tests.support.files import write_adapter
from tests.support.router import http, serving, sim, wait_for
from tests.support.tritonserver import existing
from tests.triton_servers.wire import FINAL, connect, echo, llm, output, request, run, stream, text, tokens, worker

FOREVER = 100_000
PINGS = {"keepalive_time_ms": 100, "keepalive_permit_without_calls": 1, "http2.max_pings_without_data": 0}


def events(servers):
    return [event for server in servers for event in server.events()]


def step(sequence, value, start=False, end=False):
    parameters = {"sequence_id": sequence, "sequence_start": start, "sequence_end": end}
    return request("total", f"{sequence}/{value}", parameters, value=value)


@pytest.fixture(scope="module")
def keyed(servers):
    """A second router on the same servers, with tenants, and room for one request on each."""
    keys = [{"key": f"key-of-{tenant}", "tenant": tenant} for tenant in "ab"]
    with serving({"pool": existing(servers, max_batch_size=1, aliases=["echo", "other"])}, keys=keys) as router:
        yield router


def key(tenant):
    return [("authorization", f"Bearer key-of-{tenant}")]


def test_forty_requests_on_one_stream_are_split(router):
    got = run(router.grpc, *(llm(str(index), tokens=60) for index in range(40)))
    assert [text(messages) for messages in got.values()] == [tokens(60)] * 40
    assert min(Counter(worker(messages[0]) for messages in got.values()).values()) in range(16, 21)


def test_two_routers_on_one_pool_balance_it(servers, router):
    with serving({"pool": existing(servers)}) as second, ExitStack() as stack:
        streams = [stack.enter_context(stream(one.grpc)) for one in (router, second)]
        for index in range(20):
            streams[index % 2].send(llm(str(index), f"prompt {index}", FOREVER))
            streams[index % 2].read_until(str(index))
        shares = Counter(worker(messages[0]) for one in streams for messages in one.got.values())
    assert len(shares) == 2 and max(shares.values()) <= 11


def test_sequences_stick_and_keep_their_order(router):
    names = [1, 2, 3, "four", "five"]
    got = run(router.grpc, *(step(name, value, value == 0, value == 9) for value in range(10) for name in names))
    for name in names:
        assert output(got[f"{name}/9"][0].infer_response, "values") == list(range(10))


def test_a_sequence_that_starts_in_the_queue_sticks(keyed):
    with stream(keyed.grpc, key("a")) as waiting:
        with stream(keyed.grpc, key("a")) as busy:
            busy.send(llm("1", tokens=FOREVER), llm("2", tokens=FOREVER))
            busy.read_until("1", "2")
            waiting.send(*(step(7, value, value == 0, value == 5) for value in range(6)))
            wait_for(lambda: keyed.status()["queued"])
        assert output(waiting.finish()["7/5"][0].infer_response, "values") == list(range(6))


def test_tenants_do_not_share_a_sequence_or_show_their_keys(keyed):
    with connect(keyed.grpc) as stub:
        here = [("x-router-worker", keyed.workers[0]["id"])]
        stub.ModelInfer(step(5, 1, start=True), metadata=key("a") + here)
        stub.ModelInfer(step(5, 2, start=True), metadata=key("b") + here)
        assert output(stub.ModelInfer(step(5, 3, end=True), metadata=key("a")), "values") == [1, 3]
        assert json.loads(output(stub.ModelInfer(echo(), metadata=key("a")), "seen")[0]) == {}
    (refusal,) = run(keyed.grpc, step(6, 1), metadata=key("a"))["6/1"]
    assert "sequence 6 " in refusal.error_message


def test_an_alias_stands_for_the_one_model_that_the_config_names(keyed):
    response = keyed.post("/v2/models/other/generate", {"data": [1, 2]}, dict(key("a")))
    assert (response.json["model_name"], response.json["data_out"]) == ("other", [1, 2])


def test_a_stop_reaches_its_own_request_among_equal_ids(servers, router):
    with ExitStack() as stack:
        streams = [stack.enter_context(stream(router.grpc)) for _ in range(4)]
        for index, one in enumerate(streams):
            one.send(llm("1", f"same id {index}", FOREVER))
            one.read()
        for index, one in enumerate(streams):
            one.send(llm("1", stop=True))
            assert sum(message.infer_response.parameters[FINAL].bool_param for message in one.finish()["1"]) == 2
            stopped = sorted(event for event in events(servers) if "same id" in event)
            assert stopped == [f"stopped same id {earlier}" for earlier in range(index + 1)]


def test_a_stop_needs_no_room_and_ends_a_queued_request(servers, keyed):
    with stream(keyed.grpc, key("a")) as opened:
        opened.send(*(llm(name, f"full {name}", FOREVER) for name in "123"))
        opened.read_until("1", "2")
        opened.send(*(llm(name, stop=True) for name in "321"))
        got = opened.finish()
    assert text(got["3"]) == "" and len(got["3"]) == 2
    assert sorted(event for event in events(servers) if "full " in event) == ["stopped full 1", "stopped full 2"]


def test_a_deadline_cancels_only_its_own_request(servers, router):
    here = {"router_worker": router.workers[0]["id"]}
    with stream(router.grpc) as opened:
        opened.send(llm("stays", "stays", FOREVER, parameters=here))
        opened.send(llm("goes", "goes", FOREVER, parameters=here | {"timeout": 1_000_000}))
        wait_for(lambda: "cancelled goes" in events(servers))
        assert "cancelled stays" not in events(servers)
    wait_for(lambda: "cancelled stays" in events(servers))
    router.wait_idle()


def test_a_client_that_stops_reading_costs_little_and_delays_nobody(router):
    process = psutil.Process(router.status()["router_pid"])
    before = process.memory_info().rss
    here = {"router_worker": router.workers[0]["id"]}
    with stream(router.grpc, **{"http2.bdp_probe": 0}) as stuck:
        stuck.send(*(llm(str(index), "big", 500, parameters=here) for index in range(4)))  # 125 MiB
        stuck.read()
        assert text(run(router.grpc, llm("other", tokens=600, parameters=here))["other"]) == tokens(600)
        assert process.memory_info().rss - before < 70 << 20
        assert [len(text(messages)) for messages in stuck.finish().values()] == [500 << 16] * 4


@pytest.mark.parametrize("idle_s", [1.5, pytest.param(200, marks=pytest.mark.optin)])
def test_an_idle_stream_lives_on_with_and_without_pings(router, idle_s):
    with stream(router.grpc, **PINGS) as pinging, stream(router.grpc) as silent:
        for one in (pinging, silent):
            one.send(echo("before"))
            one.read()
        time.sleep(idle_s)
        for one in (pinging, silent):
            one.send(llm("after"))
            assert text(one.finish()["after"]) == tokens(3)


def test_a_router_in_front_of_routers(tiny_model, tmp_path):
    write_adapter(tmp_path / "poet", tiny_model, 1)
    model = {"llama": sim(tiny_model, 1, max_batch_size=1, adapters={"dir": str(tmp_path)})}
    keys, secret = [{"key": "between-routers", "tenant": "front"}], {"x-api-key": "between-routers"}
    with (
        serving(model, keys=keys, queue={"max_requests": 1}, wait=False) as small,
        serving(model, keys=keys, wait=False) as large,
        serving({"hosts": existing([small, large], api_key="between-routers")}) as front,
    ):
        base, poet = large.text(headers=secret), large.text(model="poet", headers=secret)
        assert (front.text(model="hosts"), front.text(model="poet"), front.text(lora_name="poet")) == (base, poet, poet)
        assert base != poet and front.generate(lora_name="nope").status == 404

        got = run(front.grpc, *(llm(str(index), tokens=50) for index in range(12)))
        assert len(got) == 12 and not any(message.error_message for messages in got.values() for message in messages)

        with stream(front.grpc) as opened:
            opened.send(llm("long", tokens=1500, parameters={"router_worker": front.workers[0]["id"]}))
            opened.read()
            small.process.terminate()
            assert [front.text() for _ in range(10)] == [base] * 10
            assert not any(message.error_message for message in opened.finish()["long"])
        wait_for(lambda: front.workers[0]["state"] != "ready")


def test_tenants_share_no_prefix_behind_a_second_router(tiny_model):
    keys = [{"key": f"key-of-{tenant}", "tenant": tenant} for tenant in "ab"]
    with (
        serving({"llama": sim(tiny_model, 1)}, wait=False) as host,
        serving({"m": existing([host])}, keys=keys) as front,
    ):

        def cached_tokens(tenant):
            front.text("Machine learning is " * 60, model="m", headers=dict(key(tenant)))
            lines = http(f"{host.metrics_url}/metrics").body.decode().splitlines()
            return sum(float(line.split()[-1]) for line in lines if "cached_prompt_tokens_total{" in line)

        assert [cached_tokens(tenant) > 0 for tenant in "abb"] == [False, False, True]


def test_a_priority_past_a_models_levels_is_its_last_level():
    levels = Signature(ModelConfig(dynamic_batching={"priority_levels": 3, "default_priority_level": 1}))
    assert [levels.priority_level(priority) for priority in (2, 9)] == [2, 3]
    assert Signature(ModelConfig()).priority_level(9) == 9

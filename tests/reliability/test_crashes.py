"""A client should not be able to tell that a worker died."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.files import write_adapter
from tests.support.gpus import gpu_environment, host
from tests.support.router import serving, sim, wait_for
from tests.support.streams import APIS, Reader
from tests.support.trtllm import standin_env

SLOW = {"step_s": 0.004}
TOKENS = 500


@pytest.fixture(scope="module")
def shared_router(tiny_model, tmp_path_factory):
    adapters = write_adapter(tmp_path_factory.mktemp("adapters") / "poet", tiny_model, 1).parent
    model = sim(tiny_model, 2, engine_args=SLOW, stall_s=2, adapters={"dir": str(adapters)})
    with serving({"tiny": model}) as router:
        yield router


@pytest.fixture
def router(shared_router):
    shared_router.wait_ready()
    yield shared_router
    shared_router.wait_idle()


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_every_api_goes_on_with_no_gap_and_no_repeat(router, fault):
    expected = {model: Reader(router, "generate", max_tokens=TOKENS, model=model) for model in ("tiny", "poet")}
    expected = {model: reader.text for model, reader in expected.items()}
    readers = [Reader(router, api, max_tokens=TOKENS, model=model) for api in APIS for model in 2 * [*expected]]
    wait_for(lambda: all(reader.pieces for reader in readers if reader.api != "generate"))
    victim = max(router.workers, key=lambda worker: worker["in_flight"])
    os.kill(victim["pid"], fault)
    assert victim["in_flight"] and all(reader.text == expected[reader.model] for reader in readers)
    wait_for(lambda: router.worker(victim["id"])["restarts"] == victim["restarts"] + 1)


def test_a_slow_worker_that_advances_is_left_alone(tiny_model):
    slow = {"step_s": 0.3, "prefill_token_s": 0.002}  # the prefill alone takes longer than stall_s
    with serving({"tiny": sim(tiny_model, 1, engine_args=slow, stall_s=2)}) as router:
        assert router.text("word " * 1300, max_tokens=8)
        assert router.workers[0]["restarts"] == 0


def test_with_no_worker_requests_wait_a_while_and_service_returns_by_itself(tiny_model, tmp_path):
    gate, python = tmp_path / "open", tmp_path / "python"
    python.write_text(f'#!/bin/sh\nuntil [ -e {gate} ]; do sleep 0.05; done\nexec {sys.executable} "$@"\n')
    python.chmod(0o755)
    gate.touch()
    with serving(
        {"tiny": sim(tiny_model, 1, python=str(python), engine_args=SLOW)}, queue={"no_worker_s": 1}
    ) as router:
        readers = [Reader(router, api, max_tokens=2000) for api in APIS]
        wait_for(lambda: router.workers[0]["in_flight"] == len(APIS) and readers[2].pieces)
        gate.unlink()
        os.kill(router.workers[0]["pid"], signal.SIGKILL)
        for reader in readers:  # a cut stream never looks like success
            reader.join(60)
            assert "no worker" in str(reader.error), reader.api
        refusal = router.generate()
        assert (refusal.status, refusal.headers["retry-after"]) == (503, "1")
        assert [router.get(f"/v2/health/{check}").status for check in ("live", "ready")] == [200, 503]
        gate.touch()
        router.wait_ready()
        assert router.text()


def on_the_standin(tiny_model, replicas, **behaviour):
    """Its workers share no GPU, so the plan needs as many."""
    env = gpu_environment(host(replicas))
    engine_env = standin_env("1.2", **behaviour)
    env |= engine_env | {"PYTHONPATH": os.pathsep.join([env["PYTHONPATH"], engine_env["PYTHONPATH"]])}
    model = {"engine": "trtllm", "model": str(tiny_model), "prefill_stall_s": 2, "stall_s": 2}
    return serving({"tiny": model}, env=env)


def test_what_cannot_go_on_exactly_is_restarted_if_unseen_and_otherwise_fails(tiny_model):
    seeded = {"temperature": 1.0, "seed": 3, "end_id": -1, "max_tokens": 300}
    with on_the_standin(tiny_model, 2, step_s=0.005) as router:
        expected = router.text("Hi", **seeded)
        unstreamed = Reader(router, "generate", **seeded)
        victim = wait_for(lambda: [w for w in router.workers if w["in_flight"] and w["kv_used_tokens"] != 0])[0]
        os.kill(victim["pid"], signal.SIGKILL)
        assert unstreamed.text == expected
        router.wait_ready()
        streamed = Reader(router, "grpc", **seeded)
        wait_for(lambda: streamed.pieces)
        os.kill(router.worker(streamed.worker)["pid"], signal.SIGKILL)
        streamed.join(60)
        assert "cannot be continued exactly" in str(streamed.error) and expected.startswith("".join(streamed.pieces))


def test_a_request_that_breaks_workers_is_failed_before_it_breaks_them_all(tiny_model):
    with on_the_standin(tiny_model, 3, poison=777) as router, ThreadPoolExecutor() as pool:
        poison = pool.submit(router.post, "/v2/models/tiny/generate", {"input_ids": [777], "request_output_len": 5})
        assert poison.result().status in (500, 503)
        assert router.text()
        wait_for(lambda: any(worker["restarts"] for worker in router.workers))  # it takes a trial to tell
        router.wait_ready()
        assert sum(worker["restarts"] for worker in router.workers) <= 2


def test_requests_in_the_batch_that_another_breaks_go_on_elsewhere(tiny_model):
    with on_the_standin(tiny_model, 3, poison=777, step_s=0.01) as router:
        readers = [Reader(router, "grpc", max_tokens=300, end_id=-1) for _ in range(6)]
        wait_for(lambda: all(reader.pieces for reader in readers))
        poison = {"input_ids": [777], "request_output_len": 5}
        assert router.post("/v2/models/tiny/generate", poison, {"x-router-worker": readers[0].worker}).status == 503
        assert {reader.text for reader in readers} == {router.text("Hi", max_tokens=300, end_id=-1)}

"""Changing things while serving loses nothing."""

import os
import signal
import threading
from contextlib import contextmanager

import psutil
import pytest

from tests.support.router import alive, serving, sim, wait_for
from tests.support.streams import APIS, Reader


@pytest.fixture
def router(tiny_model):
    with serving({"tiny": sim(tiny_model)}) as router:
        yield router


@contextmanager
def under_load(router):
    """Every answer on every API must be whole and right."""
    expected, done, answers = router.text("Hi", "tiny", max_tokens=150), threading.Event(), []

    def client(api):
        while not done.is_set():
            (reader := Reader(router, api, max_tokens=150)).join()
            answers.append(reader.error or "".join(reader.pieces))

    clients = [threading.Thread(target=client, args=[api]) for api in APIS]
    for one in clients:
        one.start()
    try:
        wait_for(lambda: answers)
        yield
    finally:
        done.set()
        for one in clients:
            one.join()
    assert set(answers) == {expected}


def test_a_drained_worker_gets_nothing_even_from_a_new_router(router):
    with under_load(router):
        router.cli("drain", "tiny-0")
        drained = router.worker("tiny-0")
        served = router.worker("tiny-1")["served"]
        wait_for(lambda: router.worker("tiny-1")["served"] > served + 8)
        assert (drained["state"], drained["in_flight"], router.worker("tiny-0")["served"]) == (
            "draining",
            0,
            drained["served"],
        )
        assert "no ready worker" in router.cli("drain", "tiny-1", check=False).stderr
    os.kill(old := router.status()["router_pid"], signal.SIGKILL)
    wait_for(lambda: not psutil.pid_exists(old) and router.cli("status", check=False).returncode == 0)
    assert router.worker("tiny-0")["state"] == "draining"
    router.cli("drain", "--undo", "tiny-0")
    assert router.worker("tiny-0")["state"] == "ready"


def test_draining_the_router_finishes_its_work_and_turns_new_work_away(router):
    reader = Reader(router, "grpc", max_tokens=1000)
    wait_for(lambda: reader.pieces)
    router.cli("drain")
    assert (router.generate().status, router.get("/v2/health/ready").status) == (503, 503)
    router.cli("drain", "--undo")
    assert reader.text == router.text("Hi", max_tokens=1000)


@pytest.mark.parametrize("replicas", [1, 3])
def test_a_rolling_restart(tiny_model, replicas):
    with serving({"tiny": sim(tiny_model, replicas)}, queue={"no_worker_s": 0.1}) as router:
        before = {worker["pid"] for worker in router.workers}
        with under_load(router):
            router.cli("restart")
            assert all(worker["state"] == "ready" and worker["pid"] not in before for worker in router.workers)
        events = [
            line.split()[3] for line in router.log.split("Try it")[1].splitlines() if " is " in line and "tiny-" in line
        ]
        assert events == ["starting", "ready"] * replicas


def test_reloads_of_replicas_settings_and_models(router, tiny_model):
    def reload(models):
        router.write_config({"models": models})
        router.cli("reload")
        wait_for(
            lambda: [w["model"] for w in router.workers] == [n for n, m in models.items() for _ in range(m["replicas"])]
        )
        router.wait_ready()

    with under_load(router):
        first, second = (psutil.Process(worker["pid"]) for worker in router.workers)
        reload({"tiny": sim(tiny_model, 3), "other": sim(tiny_model, 1)})
        other = psutil.Process(router.worker("other-0")["pid"])
        leaving = Reader(router, "grpc", model="other", max_tokens=1000)
        wait_for(lambda: leaving.pieces)
        reload({"tiny": sim(tiny_model, 1)})
        assert leaving.text == router.text("Hi", max_tokens=1000) and router.generate(model="other").status == 404
        wait_for(lambda: not alive(second) and not alive(other))
        assert router.workers[0]["pid"] == first.pid
        router.write_config({"models": {"tiny": sim(tiny_model, 1, max_batch_size=7)}})
        router.process.send_signal(signal.SIGHUP)
        wait_for(lambda: router.workers[0]["max_batch_size"] == 7)


def test_a_bad_config_is_refused_and_the_old_one_stays(router, tiny_model):
    good = sim(tiny_model)
    bad = {
        "did you mean 'replicas'": {"models": {"tiny": good | {"replicaz": 3}}},
        "`listen` cannot change": {"models": {"tiny": good}, "listen": {"host": "127.0.0.2"}},
        "models.tiny.engine cannot change": {"models": {"tiny": good | {"engine": "torch"}}},
        "no adapter 'absent'": {
            "models": {"tiny": sim(tiny_model, 1), "b": good | {"adapters": {"pinned": ["absent"]}}}
        },
    }
    with under_load(router):
        before = [worker["pid"] for worker in router.workers]
        for said, config in bad.items():
            router.write_config(config)
            refusal = router.cli("reload", check=False)
            assert refusal.returncode == 1 and said in refusal.stderr
        assert [worker["pid"] for worker in router.workers] == before


def test_sigterm_finishes_running_work_and_exits_0(router):
    expected, processes = router.text("Hi", max_tokens=2000), router.descendants()
    readers = [Reader(router, api, max_tokens=2000) for api in APIS]
    wait_for(lambda: sum(worker["in_flight"] for worker in router.workers) == len(APIS))
    router.process.terminate()
    wait_for(lambda: router.get("/v2/health/ready").status == 503)
    assert router.generate().status == 503
    assert [reader.text for reader in readers] == [expected] * len(APIS)
    assert router.process.wait(60) == 0 and not any(map(alive, processes))
    assert not list((router.folder / "state").glob("*/admin-*"))


def test_work_that_outlasts_the_grace_time_ends_with_an_error(tiny_model):
    with serving({"tiny": sim(tiny_model, 1, max_seq_len=90_000)}, shutdown_grace_s=0.2) as router:
        readers = [Reader(router, api, max_tokens=80_000) for api in APIS]
        wait_for(lambda: router.workers[0]["in_flight"] == len(APIS))
        router.process.terminate()
        assert router.process.wait(60) == 0
        for reader in readers:
            reader.join(60)
            assert "shut down" in str(reader.error), reader.api

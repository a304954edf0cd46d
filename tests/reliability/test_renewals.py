"""When adapters make a worker need a new process, and when they must not."""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import psutil

from router.config.schema import LatencyTargets
from router.plan import Slots
from router.scheduling.load import Capacity
from router.scheduling.scheduler import Scheduler
from router.scheduling.ticket import Ticket
from router.supervisor.member import _widened
from tests.support.files import write_adapter
from tests.support.gpus import gpu_environment, host
from tests.support.router import serving, sim, wait_for
from tests.support.streams import Reader
from tests.support.trtllm import standin_model


def test_two_hundred_adapters_that_fit_the_workers_together_replace_none(tiny_model, tmp_path):
    names, rng = [write_adapter(tmp_path / f"a{n}", tiny_model, n).name for n in range(200)], random.Random(1)
    model = sim(tiny_model, 3, adapters={"dir": str(tmp_path), "gpu_slots": 8, "lifetime": 72})
    with serving({"m": model}) as router, ThreadPoolExecutor(12) as threads:
        asked = [name for name in names[:50] for _ in range(4)] + names + rng.sample(names, 200)
        texts = set(threads.map(lambda name: router.text(lora_name=name, max_tokens=4), asked))
        assert len(texts) > 190
        assert [worker["restarts"] for worker in router.workers] == [0, 0, 0] and "replacing" not in router.log


def test_a_lone_worker_is_replaced_only_when_a_new_adapter_does_not_fit(tiny_model, tmp_path):
    names = [write_adapter(tmp_path / f"a{n}", tiny_model, n).name for n in range(6)]
    with serving({"m": sim(tiny_model, 1, adapters={"dir": str(tmp_path), "gpu_slots": 2, "lifetime": 5})}) as router:
        assert all(router.text(lora_name=name) for name in 2 * names[:5]) and "replacing" not in router.log
        assert router.text(lora_name=names[5])
        assert router.workers[0]["restarts"] == 1 and "adapters.lifetime" in router.log


def narrow_slots(tiny_model, folder, replicas):
    """TensorRT-LLM 1.3 replays CUDA graphs, whose slots get the size of the largest adapter that it starts with."""
    write_adapter(folder / "narrow", tiny_model, 1, rank=8)
    return standin_model(tiny_model, "1.3", replicas=replicas, adapters={"dir": str(folder)})


def add_wide_adapter(router, tiny_model, folder):
    write_adapter(folder / ".wide", tiny_model, 2, rank=30).rename(folder / "wide")
    wait_for(lambda: b"wide" in router.get("/v1/models").body, "the adapter to be found")


def test_a_wider_adapter_outwaits_a_lone_workers_restart_and_no_request_is_lost(tiny_model, tmp_path):
    model, queue = narrow_slots(tiny_model, tmp_path, 1), {"timeout_s": 1, "no_worker_s": 0.1}
    with serving({"tiny": model}, gpu_environment(host(1)), queue=queue) as router:
        before, narrow = router.workers[0], router.text("Hi", "narrow", max_tokens=400)
        add_wide_adapter(router, tiny_model, tmp_path)
        running = Reader(router, "generate_stream", model="narrow")
        wait_for(lambda: running.pieces, "tokens")
        wide = Reader(router, "generate", model="wide")
        starting = psutil.Process(wait_for(lambda: (pid := router.workers[0]["pid"]) != before["pid"] and pid))
        starting.suspend()
        later = Reader(router, "generate", model="narrow")
        time.sleep(2 * queue["timeout_s"])
        starting.resume()
        assert running.text == later.text == narrow != wide.text
        assert (router.workers[0]["restarts"], router.workers[0]["gpu_slots"]) == (1, before["gpu_slots"] // 4)
        assert "replacing tiny-0: an adapter of rank 30" in router.log
        router.cli("restart")
        assert router.workers[0]["gpu_slots"] == before["gpu_slots"]


def test_workers_get_wider_slots_one_at_a_time(tiny_model, tmp_path):
    with serving({"tiny": narrow_slots(tiny_model, tmp_path, 2)}, gpu_environment(host(2))) as router:
        add_wide_adapter(router, tiny_model, tmp_path)
        wide = Reader(router, "generate", model="wide", max_tokens=8)

        def renewed():
            workers = router.workers
            assert any(worker["state"] == "ready" for worker in workers)
            return all((worker["state"], worker["restarts"]) == ("ready", 1) for worker in workers)

        wait_for(renewed, "both to be replaced")
        for name in ("tiny-0", "tiny-1"):
            assert router.text("Hi", "wide", headers={"x-router-worker": name}) == wide.text


def test_a_worker_that_cannot_start_with_wider_slots_goes_back_and_refuses_the_adapter(tiny_model, tmp_path):
    (adapters := tmp_path / "adapters").mkdir()
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "if 'router.worker' in sys.orig_argv and b'\"rank\":32' in open(sys.orig_argv[-2], 'rb').read():\n"
        "    os._exit(1)\n"
    )
    model = narrow_slots(tiny_model, adapters, 1)
    model["env"]["PYTHONPATH"] += f"{os.pathsep}{tmp_path}"
    with serving({"tiny": model}, gpu_environment(host(1))) as router:
        add_wide_adapter(router, tiny_model, adapters)
        for response in [router.generate(model="wide") for _ in range(2)]:
            assert response.status == 400 and b"its rank is 30" in response.body
        assert router.text(model="narrow") and "goes back to its old slots" in router.log


def test_wider_slots_take_no_more_memory():
    slots = Slots(gpu=48, host=96, rank=16, max_rank=60, modules=[], lifetime=3)
    assert _widened(slots, 9) == slots
    assert _widened(slots, 17) == Slots(gpu=32, host=64, rank=24, max_rank=60, modules=[], lifetime=3, lifetime_rank=16)
    assert _widened(slots, 59) == Slots(gpu=12, host=25, rank=60, max_rank=60, modules=[], lifetime=3, lifetime_rank=16)


def test_after_widening_a_narrow_adapter_spends_no_more_of_the_lifetime_than_before():
    scheduler = Scheduler(LatencyTargets(), "cost")
    load = scheduler.add_worker("0", Capacity(gpu_slots=12, adapter_lifetime=8, slot_rank=64, lifetime_rank=16))
    load.open = True
    for rank in (16, 64):
        scheduler.submit(Ticket(0.0, 10, 10, adapter=str(rank), rank=rank))
    assert len(scheduler.assign(0.0).started) == 2 and (load.lifetime_left, load.adapters.free_slots) == (3, 10)

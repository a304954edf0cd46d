"""When adapters make a worker need a new process, and when they must not."""

import random
from concurrent.futures import ThreadPoolExecutor

from router.plan import Slots
from router.supervisor.member import _widened
from tests.support.files import write_adapter
from tests.support.router import serving, sim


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


def test_wider_slots_take_no_more_memory():
    slots = Slots(gpu=48, host=96, rank=16, max_rank=60, modules=[], lifetime=3)
    assert _widened(slots, 9) == slots
    assert _widened(slots, 17) == Slots(gpu=32, host=64, rank=24, max_rank=60, modules=[], lifetime=2)
    assert _widened(slots, 59) == Slots(gpu=12, host=25, rank=60, max_rank=60, modules=[], lifetime=1)

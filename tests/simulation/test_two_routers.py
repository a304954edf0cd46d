"""Two routers share servers, and each believes that all their room is its own."""

from itertools import takewhile

import pytest

from router.scheduling.load import Capacity
from router.scheduling.preemption import Moves
from router.scheduling.scheduler import Scheduler
from router.simulation.replay import Host, Replay
from router.simulation.traffic import Mix

HOST = Host(gpus=4, reserves_max_tokens=False)
AS_VLLM_TELLS = Capacity(kv_cache_tokens=HOST.kv_cache_tokens, gpu_slots=HOST.slots, reserves_max_tokens=False)


class TwoRouters:
    """Stands in for one scheduler, and gives the two alternate requests."""

    def __init__(self):
        self._both = [Scheduler(HOST.targets, "cost") for _ in range(2)]
        for scheduler in self._both:
            for worker in range(HOST.gpus):
                scheduler.add_worker(str(worker), AS_VLLM_TELLS).open = True

    def __getattr__(self, method):
        return lambda ticket, *rest: getattr(self._both[ticket.owner.number % 2], method)(ticket, *rest)

    @property
    def pending(self):
        return any(scheduler.pending for scheduler in self._both)

    def assign(self, now):
        one, other = (scheduler.assign(now) for scheduler in self._both)
        lists = {name: getattr(one, name) + getattr(other, name) for name in ("started", "paused", "resumed")}
        return Moves(**lists, cut_short=one.cut_short or other.cut_short)


def share_met(replay, mix, rate):
    served = replay.run(takewhile(lambda arrival: arrival.at_s < 30, mix.at(rate)))
    return sum(one.met(HOST.targets) for one in served) / len(served)


@pytest.mark.parametrize(
    ("mix", "rate"), [(Mix(adapters=100), 25), (Mix(prefixes=128, prefix_tokens=6000), 25), (Mix(burstiness=3), 80)]
)
def test_they_do_no_worse_than_least_connections(mix, rate):
    two, proxy = Replay(HOST), Replay(HOST)
    two.scheduler, proxy.scheduler.policy = TwoRouters(), "least_requests"
    assert share_met(two, mix, rate) >= share_met(proxy, mix, rate) - 0.01  # with nothing to cache, they tie

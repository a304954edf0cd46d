"""Brings adapters to our own workers ahead of their requests."""

import asyncio
from array import array
from collections import OrderedDict
from contextlib import suppress
from typing import TYPE_CHECKING

from router.adapters.adapter import Adapter
from router.backends.own import OwnBackend
from router.dispatch.flight import Flight
from router.dispatch.worker import Worker
from router.errors import RequestError
from router.messages import Sampling, Warm
from router.request import Caller, Generation, Request, slot_key
from router.scheduling.residency import Tier

if TYPE_CHECKING:
    from router.dispatch.pool import Pool

_CHECK_S = 1.0
_MOST_NAMES = 16_384


class Warmth:
    def __init__(self, pool: "Pool") -> None:
        self._pool = pool
        self._pinned: dict[str, Adapter] = {}  # by name
        self._recent: OrderedDict[str, Adapter] = OrderedDict()  # by key, the latest last

    def hold(self, adapter: Adapter) -> None:
        """Keeps its files until `release`."""
        self._recent[slot_key(adapter)] = adapter
        self._recent.move_to_end(slot_key(adapter))
        if len(self._recent) > _MOST_NAMES:
            self._recent.popitem(last=False)
        if adapter.weights:
            self._pool.catalogue.hold(adapter)

    def release(self, adapter: Adapter) -> None:
        if adapter.weights:
            self._pool.catalogue.release(adapter)

    def pinned_slots(self, worker: Worker) -> int:
        """What a new process of the worker would spend of its lifetime budget before it served anything."""
        limits = worker.limits
        return sum(limits.lifetime_slots(adapter.weights) for adapter in self._pinned.values()) if limits else 0

    def name(self, key: str) -> str:
        return self._recent[key].name if key in self._recent else key

    def prefetch(self, flight: Flight) -> None:
        """Load a waiting request's adapter into host memory while it waits."""
        adapter, pool = flight.request.adapter, self._pool
        if adapter and pool.hello and adapter not in self._pinned.values():
            if worker := pool.scheduler.prefetch(flight.ticket):
                _send(pool.workers[worker], adapter, pin=False)

    def warm_up(self, worker: Worker) -> None:
        """A new process loads the pinned adapters and those used last, before it takes its share."""
        assert worker.load
        if worker.load.capacity.gpu_slots and (self._pinned_names or self._recent):
            worker.holds.add("warming")
            self._pool.spawn(self._warm_up(worker))

    async def keep_pinned(self) -> None:
        while True:
            await self._follow_versions()
            for worker in list(self._pool.workers.values()):
                if worker.state == "ready":
                    await self._pin(worker)
            await asyncio.sleep(_CHECK_S)

    @property
    def _pinned_names(self) -> list[str]:
        adapters = self._pool.plan.settings.adapters
        return adapters.pinned if adapters else []

    async def _warm_up(self, worker: Worker) -> None:
        load, limits, catalogue = worker.load, worker.limits, self._pool.catalogue
        assert load and limits
        try:
            await self._follow_versions()
            await self._pin(worker)
            # Under a lifetime budget, a guess would use up memory for good.
            slots = 0 if load.capacity.adapter_lifetime else load.adapters.gpu_slots - self.pinned_slots(worker)
            names = dict.fromkeys(adapter.name for adapter in reversed(self._recent.values()))
            for name in [name for name in names if name in catalogue and name not in self._pinned][: max(0, slots)]:
                with suppress(RequestError):
                    adapter = await catalogue.by_name(name)
                    if (slots := slots - limits.slots(adapter.weights)) < 0:
                        break
                    await self._touch(worker, adapter)
        finally:
            if worker.load is load:
                worker.hold("warming", False)

    async def _follow_versions(self) -> None:
        for name in self._pinned_names:
            adapter = None
            with suppress(RequestError):  # the catalogue shows why
                adapter = await self._pool.catalogue.by_name(name)
            if (old := self._pinned.pop(name, None)) and old != adapter:
                for worker in self._pool.workers.values():
                    _send(worker, old, pin=False)
            if adapter:
                self._pinned[name] = adapter
                self.hold(adapter)
            if old:
                self.release(old)

    async def _pin(self, worker: Worker) -> None:
        for adapter in list(self._pinned.values()):
            if worker.load and slot_key(adapter) not in worker.load.adapters.pinned:
                _send(worker, adapter, pin=True)
            await self._touch(worker, adapter)

    async def _touch(self, worker: Worker, adapter: Adapter) -> None:
        """A request for one token loads an adapter on any engine, even one with no call for it."""
        if not (worker.limits and worker.load and _can_load(worker, adapter)):
            return
        if worker.load.adapters.tier(slot_key(adapter)) < Tier.DISK:
            return
        sampling = Sampling(max_tokens=1, beam_width=min(worker.limits.beam_widths))
        body, done = Generation(array("I", [0]), sampling, False, 0), _Done()
        with suppress(RequestError):
            self._pool.submit(Request(body, Caller(), adapter, 1, 1, pinned=worker.id, internal=True), done)
            await done.wait()


class _Done(asyncio.Event):
    def output(self, item: object, worker: str) -> None:
        pass

    def end(self, error: RequestError | None) -> None:
        self.set()


def _can_load(worker: Worker, adapter: Adapter) -> bool:
    """Whether its present process can, so that warming never waits for another."""
    load, weights = worker.load, adapter.weights
    if not (load and weights and worker.limits) or worker.refusal(weights) or worker.needs_rank(weights.rank):
        return False
    unseen = load.capacity.adapter_lifetime and slot_key(adapter) not in load.adapters_seen
    return not unseen or worker.limits.lifetime_slots(weights) <= load.lifetime_left


def _send(worker: Worker, adapter: Adapter, pin: bool) -> None:
    if worker.load and adapter.weights and _can_load(worker, adapter) and isinstance(worker.backend, OwnBackend):
        worker.backend.warm(Warm(adapter.weights, pin))
        if pin and worker.last_report.host_adapters is not None:  # an engine that reports can also pin
            worker.load.adapters.pinned.add(slot_key(adapter))
        else:
            worker.load.adapters.pinned.discard(slot_key(adapter))

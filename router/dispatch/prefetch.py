"""Brings adapters to our own workers ahead of their requests."""

import asyncio
from array import array
from contextlib import suppress

from router.core.adapter import Adapter
from router.core.errors import RequestError
from router.core.messages import Sampling, Warm
from router.core.request import Caller, Generate, Request, slot_key
from router.dispatch.live import LiveRequest
from router.dispatch.pool import Pool
from router.dispatch.worker import Worker
from router.scheduling.residency import Tier

_CHECK_S = 1.0


class Prefetcher:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._pinned: dict[str, Adapter] = {}  # by name
        pool.on_hello, pool.on_wait = self._on_hello, self._on_wait
        if self._pinned_names:
            pool.tasks.spawn(self._keep_pinned())

    def pinned_slots(self, worker: Worker) -> int:
        """What a new process of the worker would spend of its lifetime budget before it served anything."""
        limits = worker.limits
        return sum(limits.lifetime_slots(adapter.weights) for adapter in self._pinned.values()) if limits else 0

    def _on_wait(self, live: LiveRequest) -> None:
        """Load a waiting request's adapter into host memory while it waits."""
        adapter, pool = live.request.adapter, self._pool
        if adapter and pool.encoder and adapter not in self._pinned.values():
            if worker := pool.scheduler.prefetch(live.ticket):
                _send(pool.workers[worker], adapter, pin=False)

    def _on_hello(self, worker: Worker) -> None:
        """A new process loads the pinned adapters and those used last, before it takes its share."""
        assert worker.load
        if worker.load.capacity.gpu_slots and (self._pinned_names or self._pool.recent_adapters):
            worker.cordons.add("warming")
            self._pool.tasks.spawn(self._warm_up(worker))

    async def _keep_pinned(self) -> None:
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
            names = dict.fromkeys(adapter.name for adapter in reversed(self._pool.recent_adapters.values()))
            for name in [name for name in names if name in catalogue and name not in self._pinned][: max(0, slots)]:
                with suppress(RequestError):
                    adapter = await catalogue.by_name(name)
                    if (slots := slots - limits.slots(adapter.weights)) < 0:
                        break
                    await self._touch(worker, adapter)
        finally:
            if worker.load is load:
                worker.cordon("warming", False)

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
                self._pool.recent_adapters[slot_key(adapter)] = adapter
                self._pool.catalogue.hold(adapter)
            if old:
                self._pool.catalogue.release(old)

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
        request = Request(Generate(array("I", [0]), sampling), Caller(), adapter, 1, 1, pinned=worker.id, internal=True)
        with suppress(RequestError):
            await self._pool.generate(request)


def _can_load(worker: Worker, adapter: Adapter) -> bool:
    """Whether its present process can, so that warming never waits for another."""
    load, weights = worker.load, adapter.weights
    if not (load and weights and worker.limits) or worker.refusal(weights) or worker.needs_rank(weights.rank):
        return False
    unseen = load.capacity.adapter_lifetime and slot_key(adapter) not in load.adapters_seen
    return not unseen or worker.limits.lifetime_slots(weights) <= load.lifetime_left


def _send(worker: Worker, adapter: Adapter, pin: bool) -> None:
    if worker.load and adapter.weights and _can_load(worker, adapter) and worker.backend:
        worker.backend.advise(Warm(adapter.weights, pin))
        if pin and worker.last_report.host_adapters is not None:  # an engine that reports can also pin
            worker.load.adapters.pinned.add(slot_key(adapter))
        else:
            worker.load.adapters.pinned.discard(slot_key(adapter))

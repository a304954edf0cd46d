"""A worker as the router sees it: its process, its backend and its leases."""

import asyncio
import logging
from typing import TYPE_CHECKING

from router.backends.base import Backend, ServerLimits
from router.config.schema import Adapters
from router.control import ProcessState, Ready, Replace, State
from router.dispatch.flight import Flight
from router.messages import Hello, Limits, Report, Weights
from router.plan import WorkerPlan
from router.scheduling.load import Capacity, Load

if TYPE_CHECKING:
    from router.dispatch.pool import Pool

log = logging.getLogger(__name__)

_MOST_ADAPTERS_SHOWN = 256


class Worker:
    def __init__(self, pool: "Pool", plan: WorkerPlan) -> None:
        self.pool = pool
        self.plan = plan
        self.id = plan.id
        self.process: ProcessState | None = None  # None for an existing server
        self.backend: Backend | None = None
        self.load: Load | None = None  # None while it is down
        self.limits: Limits | None = None  # of its latest process, if it is our own
        self.server_limits = ServerLimits()  # if it is another's
        self.flights: set[Flight] = set()
        self.served = 0
        self.adapters_used: dict[str, None] = {}  # lately, by key, the latest last
        self.last_report = Report()
        self.models: frozenset[str] = frozenset()  # this and the next: what another's server answers to
        self.adapters: frozenset[str] = frozenset()
        self.error: str | None = None
        self.holds: set[str] = set()  # why it takes no new requests, though it is up
        self.changed = asyncio.Event()
        self._running: asyncio.Task[None] | None = None
        if plan.url:
            self._attach(plan.url)

    @property
    def state(self) -> State:
        if self.process and self.process.state in ("backoff", "failed"):
            return self.process.state
        if self.load is None or "paused" in self.holds:
            return "backoff" if self.error and not self.process else "starting"
        return "starting" if "warming" in self.holds else "draining" if self.holds else "ready"

    @property
    def max_seq_len(self) -> int | None:
        return (self.limits or self.server_limits).max_seq_len

    @property
    def asked_rank(self) -> int:
        return self.process.rank if self.process else 0

    def needs_rank(self, rank: int) -> bool:
        """Whether a new process could load adapters of this rank, where this one cannot."""
        return bool(self.limits and self.limits.outranked_by(rank)) and rank > self.asked_rank

    def refusal(self, adapter: Weights) -> str | None:
        if self.limits is None:
            return None
        if self.load and self.limits.outranked_by(adapter.rank) and not self.needs_rank(adapter.rank):
            return f"its rank is {adapter.rank}, and {self.id} did not start for more than {self.limits.max_rank}"
        return self.limits.refusal(adapter)

    def follow(self, process: ProcessState) -> None:
        """The supervisor tells how its process is."""
        before, self.process = self.process, process
        self.error = process.error
        if before is None or before.address != process.address:
            self.detach("its process ended")
            if process.address:
                self._attach(process.address)
        self._announce()

    def hold(self, reason: str, held: bool = True) -> None:
        (self.holds.add if held else self.holds.discard)(reason)
        self._announce()

    async def drain(self, reason: str) -> None:
        self.hold(reason)
        while self.flights and reason in self.holds:
            await self.next_change()

    async def next_change(self) -> None:
        self.changed.clear()
        await self.changed.wait()

    def replace(self, fault: str | None = None, suspects: bool = True, afresh: bool = False) -> None:
        self.detach(fault or "it was replaced", suspects)
        rank = self.pool.roster.rank if self.needs_rank(self.pool.roster.rank) else 0
        self.pool.tell(Replace(self.id, self.process.address if self.process else None, fault, rank, afresh))

    def detach(self, reason: str, suspects: bool = True) -> None:
        self._lose_flights(reason, suspects)
        if self._running:
            self._running.cancel()
        self.backend = self._running = None

    def start(self, flight: Flight) -> None:
        assert self.backend
        self.flights.add(flight)
        self.backend.start(flight)
        self.served += not flight.request.internal
        if key := flight.ticket.adapter:
            self.adapters_used[key] = self.adapters_used.pop(key, None)
            if len(self.adapters_used) > _MOST_ADAPTERS_SHOWN:
                del self.adapters_used[next(iter(self.adapters_used))]
            if self.pool.scheduler.lifetimes.running_out:
                self.pool.roster.renew_worn()

    def cancel(self, flight: Flight) -> None:
        assert self.backend
        self.backend.cancel(flight)

    def forget(self, flight: Flight) -> None:
        self.flights.remove(flight)
        if not self.flights:
            self.changed.set()

    # What its backend tells of it

    def up(self, hello: Hello | None = None) -> None:
        if self.load is None:
            self.load = self.pool.scheduler.add_worker(self.id, self._capacity(hello))
            if self.load.capacity.adapter_lifetime:
                self.pool.count_adapters()
            if hello:
                self.pool.hello, self.limits = hello, hello.limits
                for adapter, slots in hello.adapters_seen.items():
                    self.pool.scheduler.lifetimes.spend(self.load, str(adapter), slots)
                self.report(hello.report)
                self.pool.warmth.warm_up(self)
            if self.process and self.process.address:
                self.pool.tell(Ready(self.id, self.process.address))
        if self.error and not self.process:
            log.info("%s is back", self.id)
            self.error = None
        self.hold("paused", False)

    def down(self, reason: str, suspects: bool = True) -> None:
        if self.process:
            self.replace(reason, suspects)
        else:
            self._note(reason)
            self._lose_flights(reason, suspects)

    def pause(self, reason: str) -> None:
        self._note(reason)
        self.hold("paused")

    def report(self, report: Report) -> None:
        before, self.last_report = self.last_report, report
        gpu, host = report.gpu_adapters, report.host_adapters
        if self.load and gpu is not None and host is not None:
            if (gpu, host) != (before.gpu_adapters, before.host_adapters):
                self.load.adapters.correct(map(str, gpu), map(str, host))

    def offers(self, models: frozenset[str], adapters: frozenset[str] = frozenset()) -> None:
        self.models, self.adapters = models, adapters

    def sized(self, limits: ServerLimits) -> None:
        if limits != self.server_limits:
            self.server_limits = limits
            if self.load:
                self.load.resize(self._capacity(None))
                self._announce()

    def _attach(self, address: str) -> None:
        self.backend = self.pool.connect(address, self)
        self._running = self.pool.spawn(self.backend.run())

    def _capacity(self, hello: Hello | None) -> Capacity:
        if hello:
            limits = hello.limits
            return Capacity(
                max_batch_size=limits.max_batch_size,
                kv_cache_tokens=limits.kv_cache_tokens,
                prefix_cache=limits.prefix_cache,
                gpu_slots=limits.gpu_slots,
                host_slots=limits.host_slots,
                adapter_lifetime=limits.adapter_lifetime,
                slot_rank=limits.slot_rank,
                lifetime_rank=limits.lifetime_rank,
                # If it failed to start with wider slots, waiting requests must reach it to get their refusal.
                max_rank=None if limits.outranked_by(self.asked_rank) else limits.max_rank,
                adapter_load_s=limits.adapter_load_s,
                answer_cache=limits.answer_cache,
                host_kv_cache_tokens=limits.host_kv_cache_tokens,
            )
        settings, told = self.pool.plan.settings, self.server_limits
        adapters = settings.adapters or Adapters()
        return Capacity(
            max_batch_size=settings.max_batch_size or told.max_batch_size,
            kv_cache_tokens=settings.kv_cache_tokens or told.kv_cache_tokens,
            max_seq_len=told.max_seq_len,
            reserves_max_tokens=settings.engine == "triton" or told.reserves_max_tokens,
            prefix_cache=told.prefix_cache is not False,
            gpu_slots=adapters.gpu_slots or told.gpu_slots,
            host_slots=adapters.host_slots,
            adapter_lifetime=adapters.lifetime,
        )

    def _lose_flights(self, reason: str, suspects: bool) -> None:
        if self.load is None:
            return
        self.load.open = False
        for flight in list(self.flights):
            if flight.worker is self:  # ending one request can cancel the others of its batch
                self.cancel(flight)
                flight.lost(reason, suspects)
        self.pool.scheduler.remove_worker(self.id)
        self.load, self.last_report = None, Report()
        self.holds -= {"warming", "paused"}
        self._announce()

    def _note(self, reason: str) -> None:
        if self.error is None:
            log.warning("%s is out of service: %s", self.id, reason)
        self.error = reason

    def _announce(self) -> None:
        if self.load:
            self.load.open = not self.holds
        self.changed.set()
        self.pool.workers_changed()

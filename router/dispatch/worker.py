"""A worker as the router sees it: its process, its backend and its leases."""

import asyncio
import logging
from collections.abc import Callable
from typing import Literal, Protocol

from router.adapters.catalogue import Catalogue
from router.backends.base import Attempt, Backend
from router.config.schema import Adapters
from router.control import ProcessState, Ready, Replace, State, ToSupervisor
from router.core.messages import Hello, Limits, Report, ServerLimits, Weights
from router.core.request import slot_key
from router.plan import ModelPlan, WorkerPlan
from router.scheduling.load import Capacity, Load
from router.scheduling.scheduler import Scheduler
from router.tasks import Tasks

log = logging.getLogger(__name__)

_MOST_ADAPTERS_SHOWN = 256

# A cordon keeps new requests from a worker that is up. The first of these that it has gives its state.
Cordon = Literal["paused", "warming", "restart", "leaving", "operator"]
_STATES: dict[Cordon, State] = {
    "paused": "starting",  # its probes fail
    "warming": "starting",  # it is loading adapters
    "restart": "draining",
    "leaving": "draining",  # it is no longer in the config
    "operator": "draining",
}


class Owner(Protocol):
    """What a worker needs of its pool."""

    name: str
    plan: ModelPlan
    catalogue: Catalogue
    scheduler: Scheduler
    tasks: Tasks
    backend_type: type[Backend]
    widest_rank: int
    tell: Callable[[ToSupervisor], None]

    def worker_started(self, worker: Worker) -> None: ...
    def workers_changed(self) -> None: ...


class Worker:
    def __init__(self, pool: Owner, plan: WorkerPlan) -> None:
        self.pool = pool
        self.plan = plan
        self.id = plan.id
        self.process: ProcessState | None = None  # None for an existing server
        self.backend: Backend | None = None
        self.load: Load | None = None  # None while it is down
        self.hello: Hello | None = None  # of its latest process, if it is our own
        self.server_limits = ServerLimits()  # if it is an existing server
        self.requests: set[Attempt] = set()
        self.served = 0
        self.adapters_used: dict[str, None] = {}  # lately, by key, the latest last
        self.last_report = Report()
        self.models: frozenset[str] = frozenset()  # this and the next: what an existing server answers to
        self.adapters: frozenset[str] = frozenset()
        self.error: str | None = None
        self.cordons: set[Cordon] = set()
        self.changed = asyncio.Event()
        self._running: asyncio.Task[None] | None = None
        if plan.url:
            self._attach(plan.url)

    @property
    def state(self) -> State:
        if self.process and self.process.state in ("backoff", "failed"):
            return self.process.state
        cordons = (state for cordon, state in _STATES.items() if cordon in self.cordons)
        state: State = next(cordons, "ready") if self.load else "starting"
        return "backoff" if state == "starting" and self.error and not self.process else state

    @property
    def limits(self) -> Limits | None:
        return self.hello.limits if self.hello else None

    @property
    def max_seq_len(self) -> int | None:
        return (
            self.limits.max_seq_len
            if self.limits
            else self.pool.plan.settings.max_seq_len or self.server_limits.max_seq_len
        )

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

    def cordon(self, reason: Cordon, on: bool = True) -> None:
        (self.cordons.add if on else self.cordons.discard)(reason)
        self._announce()

    async def drain(self, reason: Cordon) -> None:
        self.cordon(reason)
        while self.requests and reason in self.cordons:
            await self.next_change()

    async def next_change(self) -> None:
        self.changed.clear()
        await self.changed.wait()

    def replace(self, fault: str | None = None, suspects: bool = True, afresh: bool = False) -> None:
        self.detach(fault or "it was replaced", suspects)
        rank = self.pool.widest_rank if self.needs_rank(self.pool.widest_rank) else 0
        self.pool.tell(Replace(self.id, self.process.address if self.process else None, fault, rank, afresh))

    def detach(self, reason: str, suspects: bool = True) -> None:
        self._lose_requests(reason, suspects)
        if self._running:
            self._running.cancel()
        self.backend = self._running = None

    def start(self, attempt: Attempt) -> None:
        assert self.backend
        self.requests.add(attempt)
        self.backend.start(attempt)
        self.served += not attempt.request.internal
        if key := slot_key(attempt.request.adapter):
            self.adapters_used[key] = self.adapters_used.pop(key, None)
            if len(self.adapters_used) > _MOST_ADAPTERS_SHOWN:
                del self.adapters_used[next(iter(self.adapters_used))]

    def cancel(self, attempt: Attempt) -> None:
        assert self.backend
        self.backend.cancel(attempt)

    def forget(self, attempt: Attempt) -> None:
        self.requests.remove(attempt)
        if not self.requests:
            self.changed.set()

    # What its backend tells of it

    def up(self, hello: Hello | None = None) -> None:
        if self.load is None:
            self.hello = hello
            self.load = self.pool.scheduler.add_worker(self.id, self._capacity())
            if hello:
                for adapter, slots in hello.adapters_seen.items():
                    self.pool.scheduler.lifetimes.spend(self.load, str(adapter), slots)
                self.report(hello.report)
            self.pool.worker_started(self)
            if self.process and self.process.address:
                self.pool.tell(Ready(self.id, self.process.address))
        if self.error and not self.process:
            log.info("%s is back", self.id)
            self.error = None
        self.cordon("paused", False)

    def down(self, reason: str, suspects: bool = True) -> None:
        if self.process:
            self.replace(reason, suspects)
        else:
            self._note(reason)
            self._lose_requests(reason, suspects)

    def pause(self, reason: str) -> None:
        self._note(reason)
        self.cordon("paused")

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
                self.load.resize(self._capacity())
                self._announce()

    def _attach(self, address: str) -> None:
        self.backend = self.pool.backend_type(address, self, self.pool.plan, self.pool.catalogue)
        self._running = self.pool.tasks.spawn(self.backend.run())

    def _capacity(self) -> Capacity:
        if limits := self.limits:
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
            max_seq_len=self.max_seq_len,
            reserves_max_tokens=settings.engine == "triton" or told.reserves_max_tokens,
            prefix_cache=told.prefix_cache is not False,
            gpu_slots=adapters.gpu_slots or told.gpu_slots,
            host_slots=adapters.host_slots,
            adapter_lifetime=adapters.lifetime,
        )

    def _lose_requests(self, reason: str, suspects: bool) -> None:
        if self.load is None:
            return
        self.load.open = False
        for attempt in list(self.requests):
            if attempt in self.requests:  # ending one request can cancel the others of its batch
                self.cancel(attempt)
                attempt.lost(reason, suspects)
        self.pool.scheduler.remove_worker(self.id)
        self.load, self.last_report = None, Report()
        self.cordons -= {"warming", "paused"}
        self._announce()

    def _note(self, reason: str) -> None:
        if self.error is None:
            log.warning("%s is out of service: %s", self.id, reason)
        self.error = reason

    def _announce(self) -> None:
        if self.load:
            self.load.open = not self.cordons
        self.changed.set()
        self.pool.workers_changed()

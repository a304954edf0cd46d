"""One model's queue and workers."""

import asyncio
import math
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from router.adapters.adapter import Adapter
from router.adapters.catalogue import Catalogue
from router.backends.base import Backend, TriesAdapters, Watcher
from router.config.schema import Config, Queue
from router.control import ToSupervisor
from router.dispatch.flight import Flight, RetryBudget
from router.dispatch.roster import Roster
from router.dispatch.totals import Totals
from router.dispatch.warmth import Warmth
from router.dispatch.worker import Worker
from router.errors import Code, RequestError, invalid, quote
from router.messages import Hello, Weights
from router.model.encoder import Encoder
from router.plan import ModelPlan
from router.request import Receiver, Request
from router.scheduling.scheduler import TICK_S, Scheduler
from router.scheduling.ticket import Ticket
from router.tasks import Tasks


@dataclass(frozen=True)
class Wiring:
    """What a pool is joined to."""

    connect: Callable[[str, Watcher, "Pool"], Backend]
    tell: Callable[[ToSupervisor], None]
    observe: Callable[[Flight], None]  # called as each request ends


class Pool:
    def __init__(self, plan: ModelPlan, config: Config, catalogue: Catalogue, encoder: Encoder | None, wiring: Wiring):
        self.name = plan.name
        self.plan = plan
        self.config = config
        self.catalogue = catalogue
        self.encoder = encoder  # None for other servers
        self.scheduler = Scheduler(config.latency_targets, plan.settings.policy)
        self.workers: dict[str, Worker] = {}
        self.flights: set[Flight] = set()
        self.hello: Hello | None = None  # from the worker that started last
        self.retries = RetryBudget()
        self.totals = Totals()
        self.tasks = Tasks()
        self.roster = Roster(self)
        self.warmth = Warmth(self)
        self.tell = wiring.tell
        self._wiring = wiring
        self._waiting_bytes = 0
        self._waiting: set[Flight] = set()
        self._next_pass: asyncio.Handle | None = None
        self._tick: asyncio.TimerHandle | None = None
        self._sweep: asyncio.TimerHandle | None = None
        self._unready_since_s: float | None = time.monotonic()

    @property
    def queue(self) -> Queue:
        return self.config.queue

    @property
    def ready(self) -> bool:
        return self._unready_since_s is None

    @property
    def max_seq_len(self) -> int | None:
        """The longest sequence that every worker takes, among those that have said."""
        return min(filter(None, (worker.max_seq_len for worker in self.workers.values())), default=None)

    def backends(self) -> dict[str, Backend]:
        """Those of the workers that are up, the ready ones first."""
        workers = sorted(self.workers.values(), key=lambda worker: bool(worker.holds))
        return {worker.id: worker.backend for worker in workers if worker.load and worker.backend}

    def offering(self, name: str) -> frozenset[str]:
        """The servers that have a model or an adapter of this name."""
        return frozenset(w.id for w in self.workers.values() if name in w.models or name in w.adapters)

    def refusal(self, adapter: Weights) -> str | None:
        """Why no worker can serve the adapter, if none can."""
        reasons = [worker.refusal(adapter) for worker in self.workers.values() if worker.limits]
        return reasons[0] if reasons and all(reasons) else None

    async def try_adapter(self, adapter: Adapter) -> None:
        """Raises if some server refuses it and none takes it. Requests pass over a server that refuses."""
        refusal = None
        for backend in self.backends().values():
            try:
                with suppress(asyncio.TimeoutError):
                    if isinstance(backend, TriesAdapters):
                        if await asyncio.wait_for(backend.try_adapter(adapter), self.plan.settings.prefill_stall_s):
                            return
            except RequestError as error:
                refusal = error
        if refusal:
            raise refusal

    def connect(self, address: str, watcher: Watcher) -> Backend:
        return self._wiring.connect(address, watcher, self)

    def spawn(self, work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        return self.tasks.spawn(work)

    def submit(self, request: Request, receiver: Receiver) -> Flight:
        """The receiver is not called before this returns, nor at all if this raises."""
        self._check(request)
        flight = Flight(self, request, receiver)
        self.flights.add(flight)
        self.retries.earn()
        if adapter := request.adapter:
            self.warmth.hold(adapter)
            self.roster.expect_rank(flight.ticket.rank)
            if self.scheduler.lifetimes.is_new(flight.ticket.adapter):
                self.count_adapters()
        self._enqueue(flight)
        if flight.worker is None:
            if len(self._waiting) > self.queue.max_requests or self._waiting_bytes > self.queue.max_mib * 2**20:
                message = f"the queue for {self.name!r} is full, with {len(self._waiting) - 1} waiting; try again later"
                raise flight.refuse(RequestError(Code.RESOURCE_EXHAUSTED, message))
            self.warmth.prefetch(flight)
        return flight

    def count_adapters(self) -> None:
        self.scheduler.lifetimes.catalogue_size = len(self.catalogue.names())

    def close(self) -> None:
        self.workers.clear()
        self._unready_since_s = -math.inf
        self.tasks.cancel()
        self.catalogue.close()
        if self.encoder:
            self.encoder.close()

    def unavailable(self) -> RequestError:
        states = ", ".join(f"{worker.id} is {worker.state}" for worker in list(self.workers.values())[:8])
        return RequestError(Code.UNAVAILABLE, f"model {self.name!r} has no worker for this request ({states})")

    # What flights and workers tell of themselves

    def retry(self, flight: Flight) -> None:
        self._enqueue(flight)

    def first_token(self, flight: Flight, now: float) -> None:
        if flight.ticket.watched:
            self.scheduler.first_token(flight.ticket, now)
            self._schedule_soon()

    def release(self, flight: Flight, completed: bool) -> None:
        if flight.ticket.worker or flight in self._waiting:
            self._stop_waiting(flight)
            self.scheduler.release(flight.ticket, time.monotonic(), completed)
            self._schedule_soon()

    def land(self, flight: Flight) -> None:
        self.flights.remove(flight)
        if flight.request.adapter:
            self.warmth.release(flight.request.adapter)
        if not flight.request.internal:
            self.totals.add(flight)
            self._wiring.observe(flight)

    def workers_changed(self) -> None:
        if any(load.open for load in self.scheduler.loads.values()):
            self._unready_since_s = None
        elif self._unready_since_s is None or self.roster.renewing:
            self._unready_since_s = time.monotonic()
        self._schedule_soon()
        self._watch_for_stranded()
        self.roster.renew_worn()

    def _check(self, request: Request) -> None:
        if (wanted := request.caller.worker) is not None:
            if wanted not in self.workers:
                raise invalid(f"{self.name!r} has no worker {quote(wanted)}; it has {', '.join(self.workers)}")
            if self.workers[wanted].state != "ready":
                raise self.unavailable()
        if request.caller.deadline_s <= time.monotonic():
            raise RequestError(Code.DEADLINE_EXCEEDED, "the request's deadline passed")
        if request.pinned:
            if request.pinned not in self.scheduler.loads:
                raise self.unavailable()
        elif self._unready_since_s is not None and not self.roster.renewing:
            hopeless = all(worker.state == "failed" for worker in self.workers.values())
            if hopeless or time.monotonic() - self._unready_since_s > self.queue.no_worker_s:
                raise self.unavailable()

    def _enqueue(self, flight: Flight) -> None:
        self._waiting.add(flight)
        self._waiting_bytes += flight.request.size_bytes
        ticket = flight.ticket
        if self.encoder is None and self.scheduler.too_large(ticket):
            # Clearing a server for it would be in vain: the server refuses it, or runs it in parts by itself.
            ticket.prompt_tokens, ticket.sequences, ticket.blocks = 0, 1, ()
        self.scheduler.submit(ticket)
        self._schedule()
        if flight.worker is None:
            flight.wait()
            self._watch_for_stranded()

    def _stop_waiting(self, flight: Flight) -> None:
        if flight in self._waiting:
            self._waiting.remove(flight)
            self._waiting_bytes -= flight.request.size_bytes

    def _schedule(self) -> None:
        moves = self.scheduler.assign(time.monotonic())
        for ticket in moves.paused:
            ticket.owner.pause()
        for ticket in moves.resumed:
            ticket.owner.resume()
        for ticket in moves.started:
            assert ticket.worker
            self._stop_waiting(ticket.owner)
            ticket.owner.lease(self.workers[ticket.worker])
        if moves.cut_short:
            self._schedule_soon()
        elif self._tick is None and self.scheduler.pending:
            self._tick = asyncio.get_running_loop().call_later(TICK_S, self._on_tick)

    def _schedule_soon(self) -> None:
        """One pass serves all that a frame brought."""
        if self._next_pass is None and self.scheduler.pending:
            self._next_pass = asyncio.get_running_loop().call_soon(self._on_next_pass)

    def _on_next_pass(self) -> None:
        self._next_pass = None
        self._schedule()

    def _on_tick(self) -> None:
        self._tick = None
        self._schedule()

    def _watch_for_stranded(self) -> None:
        if self._sweep is None:
            self._sweep = asyncio.get_running_loop().call_later(0.25, self._fail_stranded)

    def _fail_stranded(self) -> None:
        """A request waits only so long for a worker that is out of service, unless we took it out to renew it.

        A renewal can outlast `queue.timeout_s` too, so that starts afresh for as long as it is the only obstacle.
        """
        self._sweep = None
        self.roster.renew_worn()
        now, loads = time.monotonic(), self.scheduler.loads.values()
        all_ready = self.workers and all(worker.state == "ready" for worker in self.workers.values())
        for flight in [] if all_ready else list(self._waiting):
            if self._has_worker(flight.ticket):
                flight.stranded_s = None
                if (
                    self.roster.renewing
                    and flight in self._waiting
                    and not any(load.may_run(flight.ticket) for load in loads)
                ):
                    flight.wait()
            elif flight.ended_s is None and flight.ticket.workers != flight.request.workers:
                self.release(flight, completed=False)  # it was steered to servers that have since gone
                flight.ticket.workers = flight.request.workers
                self._enqueue(flight)
            elif flight.ended_s is None:
                flight.stranded_s = flight.stranded_s or now
                if flight.ticket.pinned or now - flight.stranded_s >= self.queue.no_worker_s:
                    flight.fail(self.unavailable())
        if self._waiting:
            self._watch_for_stranded()

    def _has_worker(self, ticket: Ticket) -> bool:
        loads = self.scheduler.loads
        if ticket.pinned:
            return ticket.pinned in loads
        if ticket.workers is None:
            return self.ready or self.roster.renewing
        return self.roster.renewing or any(name in loads and loads[name].open for name in ticket.workers)

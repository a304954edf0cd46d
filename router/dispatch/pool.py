"""One model's queue and workers."""

import asyncio
import math
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from random import random

from router.adapters.catalogue import Catalogue
from router.backends.base import Backend
from router.config.schema import Config
from router.control import ToSupervisor
from router.core.adapter import Adapter
from router.core.errors import Code, RequestError, invalid, quote
from router.core.messages import Delta, Weights
from router.core.request import Receiver, Request
from router.dispatch.live import LiveRequest, deadline_passed
from router.dispatch.totals import Totals
from router.dispatch.worker import Worker
from router.model.encoder import Encoder
from router.model.language import LanguageModel, no_tokenizer
from router.plan import ModelPlan
from router.scheduling.scheduler import Scheduler
from router.scheduling.ticket import Ticket
from router.scheduling.tuning import TICK_S
from router.tasks import Tasks

# Enough for every request on a few full workers at once, but failing servers cannot multiply the load for long.
_MOST_RETRIES, _RETRIES_EARNED = 10_000.0, 0.5
_MOST_RECENT_ADAPTERS = 16_384
_MOST_LIGHT = 32  # on one server. More take the queue, so that a flood of them cannot crowd out its health probes


class Pool:
    def __init__(
        self,
        plan: ModelPlan,
        config: Config,
        catalogue: Catalogue,
        encoder: Encoder | None,
        backend_type: type[Backend],
        tell: Callable[[ToSupervisor], None],
        observe: Callable[[LiveRequest], None],
    ) -> None:
        """`observe` is called as each request ends."""
        self.name = plan.name
        self.plan = plan
        self.config = config
        self.catalogue = catalogue
        self.encoder = encoder  # None for existing servers
        self.backend_type = backend_type
        self.tell = tell
        self.scheduler = Scheduler(config.targets, plan.settings.policy)
        self.workers: dict[str, Worker] = {}
        self.requests: set[LiveRequest] = set()
        self.totals = Totals()
        self.tasks = Tasks()
        self.recent_adapters: OrderedDict[str, Adapter] = OrderedDict()  # by slot key, the latest last
        self.widest_rank = 0  # among the adapters that requests have asked for
        self.restarting = asyncio.Lock()  # held while a worker is restarted on purpose
        # Set by the code that restarts workers and prefetches adapters
        self.on_change: Callable[[], None] = lambda: None
        self.on_hello: Callable[[Worker], None] = lambda worker: None
        self.on_wait: Callable[[LiveRequest], None] = lambda live: None
        self._observe = observe
        self._language_models: dict[str, LanguageModel] = {}  # the latest, for when no worker is up
        self._retries = _MOST_RETRIES
        self._waiting_bytes = 0
        self._waiting: set[LiveRequest] = set()
        self._next_pass: asyncio.Handle | None = None
        self._tick: asyncio.TimerHandle | None = None
        self._sweep: asyncio.TimerHandle | None = None
        self._unready_since_s: float | None = time.monotonic()

    @property
    def ready(self) -> bool:
        return self._unready_since_s is None

    def backends(self, model: str = "", shuffled: bool = False) -> list[Backend]:
        """Those of the workers that are up, and have the model if one is named. The ready ones come first."""
        workers = sorted(self.workers.values(), key=lambda worker: (bool(worker.cordons), shuffled and random()))
        return [w.backend for w in workers if w.load and w.backend and (not model or w.id in self.offering(model))]

    def offering(self, name: str) -> frozenset[str]:
        """The servers that have a model or an adapter of this name."""
        return frozenset([w.id for w in self.workers.values() if name in w.models or name in w.adapters])

    def refusals(self, adapter: Weights) -> dict[str, str | None]:
        """For each of our own workers, why it cannot serve the adapter."""
        return {worker.id: worker.refusal(adapter) for worker in self.workers.values() if worker.limits}

    def refusal(self, adapter: Weights) -> str | None:
        """Why no worker can serve the adapter, if none can."""
        reasons = list(self.refusals(adapter).values())
        return reasons[0] if reasons and all(reasons) else None

    def adapter_name(self, key: str) -> str:
        return self.recent_adapters[key].name if key in self.recent_adapters else key

    async def language_model(self, model: str = "") -> LanguageModel:
        """What a Generate may ask of the pool. `model` is one of an existing server's."""
        if known := self._language_models.get(model):
            return known
        language = await self._ask_any(self.backends(model), lambda backend: backend.language_model(model))

        async def encode(text: str, add_special_tokens: bool) -> list[int]:
            """Any server with the same tokenizer will do, so they share the work and one may fail."""

            async def on(backend: Backend) -> list[int]:
                if (own := await backend.language_model(model)).fingerprint != language.fingerprint:
                    raise no_tokenizer("they do not all have the same one")
                return await own.encode(text, add_special_tokens)

            return await self._ask_any(self.backends(model, shuffled=True), on)

        return self._language_models.setdefault(
            model, language if language.tokenizer else replace(language, encode=encode)
        )

    async def _ask_any[T](self, backends: list[Backend], ask: Callable[[Backend], Awaitable[T]]) -> T:
        refusal = None
        for backend in backends:
            try:
                return await ask(backend)
            except RequestError as error:
                refusal = refusal or error
        raise refusal or self.unavailable()

    async def try_adapter(self, adapter: Adapter) -> None:
        """Raises if some server refuses it and none takes it. Requests pass over a server that refuses."""
        refusal = None
        for backend in self.backends():
            try:
                with suppress(asyncio.TimeoutError):
                    if await asyncio.wait_for(backend.try_adapter(adapter), self.plan.settings.prefill_stall_s):
                        return
            except RequestError as error:
                refusal = error
        if refusal:
            raise refusal

    def submit(self, request: Request, receiver: Receiver) -> LiveRequest:
        """The receiver is not called before this returns, nor at all if this raises."""
        self._check(request)
        live = LiveRequest(self, request, receiver)
        self.requests.add(live)
        self._retries = min(_MOST_RETRIES, self._retries + _RETRIES_EARNED)
        if request.adapter:
            self._note_adapter(request.adapter, live.ticket)
        self.enqueue(live)
        if live.worker is None:
            queue = self.config.queue
            if len(self._waiting) > queue.max_requests or self._waiting_bytes > queue.max_mib * 2**20:
                message = f"the queue for {self.name!r} is full, with {len(self._waiting) - 1} waiting; try again later"
                raise live.refuse(RequestError(Code.RESOURCE_EXHAUSTED, message))
            self.on_wait(live)
        return live

    async def generate(self, request: Request) -> Delta:
        """Runs one of the router's own requests, an unstreamed Generate."""
        ended = _Ended()
        live = self.submit(request, ended)
        try:
            await ended.wait()
        finally:
            live.cancel()
        if live.error:
            raise live.error
        assert live.held
        return live.held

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

    # What requests and workers tell of themselves

    def enqueue(self, live: LiveRequest) -> None:
        if live.request.light and (worker := self._worker_for_light(live.ticket)):
            return live.lease(worker)
        ticket = live.ticket
        if self.encoder is None and self.scheduler.too_large(ticket):
            # Clearing a server for it would be in vain: the server refuses it, or runs it in parts by itself.
            ticket.prompt_tokens, ticket.sequences, ticket.blocks = 0, 1, ()
        if self.scheduler.start_or_submit(ticket, time.monotonic()):
            return self._lease(ticket)
        self._waiting.add(live)
        self._waiting_bytes += live.request.size_bytes
        self._schedule()
        if live.worker is None:
            live.wait()
            self._watch_for_stranded()

    def spend_retry(self) -> bool:
        allowed = self._retries >= 1
        self._retries -= allowed
        return allowed

    def first_token(self, live: LiveRequest, now: float) -> None:
        if live.ticket.watched:
            self.scheduler.first_token(live.ticket, now)
            self._schedule_soon()

    def release(self, live: LiveRequest, completed: bool) -> None:
        if live.ticket.worker or live in self._waiting:
            self._stop_waiting(live)
            self.scheduler.release(live.ticket, time.monotonic(), completed)
            self._schedule_soon()

    def ended(self, live: LiveRequest) -> None:
        self.requests.remove(live)
        if (adapter := live.request.adapter) and adapter.weights:
            self.catalogue.release(adapter)
        if not live.request.internal:
            self.totals.add(live)
            self._observe(live)

    def worker_started(self, worker: Worker) -> None:
        if worker.load and worker.load.capacity.adapter_lifetime:
            self._count_adapters()
        self._language_models.clear()
        if self.encoder and worker.hello:
            # Each worker may measure a KV cache of its own size, and a request must fit whichever it gets.
            limits = min((w.limits for w in self.workers.values() if w.limits), key=lambda each: each.max_seq_len)
            language = LanguageModel(self.encoder.encode, limits, worker.hello.end_ids, self.encoder.source)
            self._language_models[""] = language
            self.on_hello(worker)

    def workers_changed(self) -> None:
        if any(load.open for load in self.scheduler.loads.values()):
            self._unready_since_s = None
        elif self._unready_since_s is None or self.restarting.locked():
            self._unready_since_s = time.monotonic()
        self._schedule_soon()
        self._watch_for_stranded()
        self.on_change()

    def _check(self, request: Request) -> None:
        if (wanted := request.caller.worker) is not None:
            if wanted not in self.workers:
                raise invalid(f"{self.name!r} has no worker {quote(wanted)}; it has {', '.join(self.workers)}")
            if self.workers[wanted].state != "ready":
                raise self.unavailable()
        if request.caller.deadline_s <= time.monotonic():
            raise deadline_passed()
        if request.pinned:
            if request.pinned not in self.scheduler.loads:
                raise self.unavailable()
        elif self._unready_since_s is not None and not self.restarting.locked():
            all_failed = all(worker.state == "failed" for worker in self.workers.values())
            if all_failed or time.monotonic() - self._unready_since_s > self.config.queue.no_worker_s:
                raise self.unavailable()

    def _worker_for_light(self, ticket: Ticket) -> Worker | None:
        names = [ticket.pinned] if ticket.pinned else self.workers if ticket.workers is None else ticket.workers
        ready = [w for w in self.workers.values() if w.id in names and w.state == "ready"]
        free = [w for w in ready if sum(other.request.light for other in w.requests) < _MOST_LIGHT]
        return min(free, key=lambda worker: len(worker.requests), default=None)

    def _note_adapter(self, adapter: Adapter, ticket: Ticket) -> None:
        recent = self.recent_adapters
        recent[ticket.adapter] = adapter
        recent.move_to_end(ticket.adapter)
        if len(recent) > _MOST_RECENT_ADAPTERS:
            recent.popitem(last=False)
        if adapter.weights:
            self.catalogue.hold(adapter)
        if ticket.rank > self.widest_rank:
            self.widest_rank = ticket.rank
            self.on_change()
        if self.scheduler.lifetimes.is_new(ticket.adapter):
            self._count_adapters()

    def _count_adapters(self) -> None:
        self.scheduler.lifetimes.catalogue_size = len(self.catalogue.names())

    def _stop_waiting(self, live: LiveRequest) -> None:
        if live in self._waiting:
            self._waiting.remove(live)
            self._waiting_bytes -= live.request.size_bytes

    def _schedule(self) -> None:
        moves = self.scheduler.assign(time.monotonic())
        for ticket in moves.paused:
            ticket.owner.pause()
        for ticket in moves.resumed:
            ticket.owner.resume()
        for ticket in moves.started:
            self._stop_waiting(ticket.owner)
            self._lease(ticket)
        if moves.cut_short:
            self._schedule_soon()
        elif self._tick is None and self.scheduler.pending:
            self._tick = asyncio.get_running_loop().call_later(TICK_S, self._on_tick)

    def _lease(self, ticket: Ticket) -> None:
        assert ticket.worker
        ticket.owner.lease(self.workers[ticket.worker])
        if ticket.adapter and self.scheduler.lifetimes.running_out:
            self.on_change()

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
        """A request waits only so long for a worker that is out of service, unless we took it out to restart it.

        A restart can outlast `queue.timeout_s` too, so that starts afresh for as long as it is the only obstacle.
        """
        self._sweep = None
        self.on_change()
        now, loads = time.monotonic(), self.scheduler.loads.values()
        all_ready = self.workers and all(worker.state == "ready" for worker in self.workers.values())
        for live in [] if all_ready else list(self._waiting):
            ticket = live.ticket
            if live not in self._waiting:  # it was started, or ended with another of its call
                continue
            if self._has_worker(ticket):
                live.stranded_s = None
                if self.restarting.locked() and not any(load.may_run(ticket) for load in loads):
                    live.wait()
            elif ticket.workers != live.request.workers:
                self.release(live, completed=False)  # it was steered to servers that have since gone
                ticket.workers = live.request.workers
                self.enqueue(live)
            else:
                live.stranded_s = live.stranded_s or now
                if ticket.pinned or now - live.stranded_s >= self.config.queue.no_worker_s:
                    live.fail(self.unavailable())
        if self._waiting:
            self._watch_for_stranded()

    def _has_worker(self, ticket: Ticket) -> bool:
        loads = self.scheduler.loads
        if ticket.pinned:
            return ticket.pinned in loads
        names = loads if ticket.workers is None else ticket.workers
        return self.restarting.locked() or any(name in loads and loads[name].open for name in names)


class _Ended(asyncio.Event):
    def output(self, item: Delta, worker: str) -> None:
        """The request itself holds the answer."""

    def end(self, error: RequestError | None) -> None:
        self.set()

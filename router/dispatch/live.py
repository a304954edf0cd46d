"""One request, from its admission to its end."""

import asyncio
import itertools
import math
import time
from typing import Any, Protocol

from router.backends.base import Backend
from router.config.schema import Config
from router.core.errors import Code, RequestError
from router.core.messages import Delta
from router.core.request import Generate, Receiver, Request, slot_key
from router.dispatch.worker import Worker
from router.plan import ModelPlan
from router.scheduling.scheduler import Scheduler
from router.scheduling.ticket import Ticket

MOST_ATTEMPTS = 10
# Workers that die together are noticed a moment apart, and a suspect should not be sent from one to the next.
_SUSPECT_PAUSE_S = 0.03

_ids = itertools.count(1)


class Queue(Protocol):
    """What a request needs of its pool."""

    name: str
    plan: ModelPlan
    config: Config
    scheduler: Scheduler
    workers: dict[str, Worker]
    backend_type: type[Backend]

    def enqueue(self, live: LiveRequest) -> None: ...
    def first_token(self, live: LiveRequest, now: float) -> None: ...
    def release(self, live: LiveRequest, completed: bool) -> None: ...
    def spend_retry(self) -> bool: ...
    def ended(self, live: LiveRequest) -> None: ...


class LiveRequest:
    """To a backend, this is an Attempt."""

    __slots__ = (
        *("_delivered", "_pause_over_s", "_progressed", "_receiver", "_strikes", "_timer", "_whole", "_worker_id"),
        *("ended_s", "error", "held", "id", "leased_s", "pause_s", "pauses", "pool", "progress", "request", "resumes"),
        *("stranded_s", "ticket", "worker", "workers"),
    )

    def __init__(self, pool: Queue, request: Request, receiver: Receiver) -> None:
        self.id = next(_ids)
        self.pool = pool
        self.request = request
        self.progress = pool.backend_type.begin(request)
        self._receiver: Receiver | None = receiver
        caller, adapter = request.caller, request.adapter
        self.ticket = Ticket(
            arrived_s=time.monotonic(),
            prompt_tokens=request.prompt_tokens,
            max_tokens=request.max_tokens,
            sequences=request.sequences,
            adapter=slot_key(adapter),
            rank=adapter.weights.rank if adapter and adapter.weights else 0,
            blocks=request.blocks,
            tenant=caller.tenant,
            priority=caller.priority,
            deadline_s=caller.deadline_s,
            watched=request.watched,
            workers=request.workers,
            pinned=request.pinned or caller.worker,
            slice_tokens=request.slice_tokens,
            may_pause=self.progress.can_pause,
            owner=self,
        )
        self.worker: Worker | None = None  # while it holds a lease
        self.workers: list[str] = []  # one for each attempt
        self.leased_s: float | None = None  # the first time
        self.ended_s: float | None = None
        self.stranded_s: float | None = None  # since when no worker that could serve it has been in service
        self.error: RequestError | None = None
        self.held: Delta | None = None  # all of an unstreamed answer so far
        self.resumes = 0  # attempts that went on from tokens already made
        self.pauses = 0
        self.pause_s = 0.0  # the longest
        self._whole = isinstance(request.body, Generate) and not request.body.streamed
        self._delivered = False  # the API has some of the answer, so it cannot start again
        self._progressed = False  # in this attempt
        self._pause_over_s: float | None = None  # a longer wait for its next token is counted as a pause
        self._strikes = 0  # workers in a row that failed with it, before it made a token that was kept
        self._timer: asyncio.TimerHandle | None = None

    def wait(self) -> None:
        """No worker can take it yet. Calling this again starts its time in the queue afresh."""
        limit_s = self.pool.config.queue.timeout_s
        message = f"no worker had room for the request within {limit_s:g} s; try again later"
        self._expire(time.monotonic() + limit_s, RequestError(Code.RESOURCE_EXHAUSTED, message))

    def lease(self, worker: Worker) -> None:
        self.worker, self._worker_id = worker, worker.id
        self.workers.append(worker.id)
        self.resumes += self.ticket.made > 0
        self.leased_s = self.leased_s or time.monotonic()
        self._progressed, self.stranded_s = False, None
        self._expire()
        worker.start(self)

    def pause(self) -> None:
        """It keeps its lease, while another adapter has its slot."""
        assert self.worker
        self.worker.cancel(self)
        self.pauses += 1
        self._pause_over_s = 0.0
        self.id = next(_ids)  # tokens that were already on their way must not be taken for those that follow

    def resume(self) -> None:
        assert self.worker and self.worker.backend
        self._progressed = False
        self.worker.backend.start(self)

    def output(self, item: Any, tokens: int) -> None:
        ticket, now = self.ticket, time.monotonic()
        ticket.made += tokens
        if self._pause_over_s is not None:
            if now - ticket.last_s > self._pause_over_s:
                self.pause_s = max(self.pause_s, now - ticket.last_s)
            self._pause_over_s = None
        if not self._progressed and self.worker:
            self._progressed = True
            self.pool.first_token(self, now)
        ticket.last_s = now
        if ticket.made >= ticket.slice_end:
            self._pause_over_s = self.pool.config.latency_targets.first_token_s  # a prefill may take that long anyway
            self.pool.scheduler.next_slice(ticket, now)
        if item is None or not self._receiver:
            return
        if self._whole:
            if self.held:
                self.held.absorb(item)
            item = self.held = self.held or item
            if not item.finish:
                return
        self._delivered = True
        self._receiver.output(item, self._worker_id)

    def count_prompt(self, tokens: int, cached: int | None = None) -> None:
        ticket = self.ticket
        ticket.prompt_tokens = tokens
        # An answer that was resumed finds its own tokens, and several answers count their prompt in several ways.
        if cached is not None and ticket.worker and ticket.sequences == 1 and not (self.pauses or self.resumes):
            self.pool.scheduler.report_cached(ticket, max(0, min(cached, tokens)))
        if on_count := self.request.on_count:
            self.request.on_count = None
            on_count(tokens)

    def move_on(self) -> bool:
        able, workers = self.request.workers, self.pool.workers
        untried = {name for name in able or workers if name in workers and workers[name].state == "ready"}
        untried.difference_update(self.workers)
        self.ticket.workers = frozenset(untried) or able
        return bool(untried) and not self._obstacle_to_moving() and len(self.workers) < MOST_ATTEMPTS

    def finish(self, error: RequestError | None = None) -> None:
        if self.ended_s is not None:
            return
        self.ended_s, self.error = time.monotonic(), error
        self._release(completed=error is None)
        self.pool.ended(self)
        receiver, self._receiver, self.ticket.owner = self._receiver, None, None  # leaves no cycle to collect
        if receiver:
            receiver.end(error)

    def fail(self, error: RequestError) -> None:
        """End it from our side."""
        if self.worker:
            self.worker.cancel(self)
        self.finish(error)

    def refuse(self, error: RequestError) -> RequestError:
        """End it without a call to its receiver."""
        self._receiver = None
        self.fail(error)
        return error

    def cancel(self) -> None:
        """Its client no longer wants it."""
        if self.ended_s is None:
            self.refuse(RequestError(Code.CANCELLED, "the client cancelled the request"))

    def lost(self, reason: str, suspect: bool = True) -> None:
        starts_again = not (self._delivered or self.progress.can_resume())
        # One that starts again would come to the same point, so its tokens do not clear it.
        self._strikes = 0 if self._progressed and not starts_again else self._strikes + suspect
        if obstacle := self._obstacle_to_moving() or self._obstacle_to_retry():
            message = f"worker {self.workers[-1]} failed ({reason}), and the request was not retried: {obstacle}"
            return self.finish(RequestError(Code.UNAVAILABLE, message))
        if not self.pool.plan.spec:  # a server that failed it can still look ready
            self.move_on()
        self._release(completed=False)
        if starts_again:
            self.progress, self.held = self.pool.backend_type.begin(self.request), None
            self.ticket.made, self.ticket.may_pause = 0, self.progress.can_pause
        self._timer = asyncio.get_running_loop().call_later(_SUSPECT_PAUSE_S * self._strikes, self.pool.enqueue, self)

    def _obstacle_to_moving(self) -> str | None:
        if self.ticket.pinned or not self.request.movable:
            return "no other worker may serve it"
        if self._delivered and not self.progress.can_resume():
            return "it had begun, and cannot be continued exactly"
        return None

    def _obstacle_to_retry(self) -> str | None:
        if self._strikes >= min(3, max(2, len(self.pool.workers) - 1)) or len(self.workers) >= MOST_ATTEMPTS:
            return f"{len(self.workers)} workers have failed with it, so it may be the cause"
        return None if self.pool.spend_retry() else "too many requests are being retried"

    def _release(self, completed: bool) -> None:
        """Whatever ends a wait or a lease comes through here, so no count can leak."""
        if self._timer:
            self._timer.cancel()
        worker, self.worker = self.worker, None
        self.pool.release(self, completed)
        if worker:
            worker.forget(self)

    def _expire(self, when_s: float = math.inf, error: RequestError | None = None) -> None:
        """Fail it at `when_s`, or at its deadline if that comes first."""
        if self._timer:
            self._timer.cancel()
        if self.ticket.deadline_s < when_s:
            when_s, error = self.ticket.deadline_s, deadline_passed()
        if error:
            self._timer = asyncio.get_running_loop().call_later(max(0, when_s - time.monotonic()), self.fail, error)


def deadline_passed() -> RequestError:
    return RequestError(Code.DEADLINE_EXCEEDED, "the request's deadline passed")

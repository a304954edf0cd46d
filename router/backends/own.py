"""Our own workers, over their link."""

import asyncio
from contextlib import suppress
from typing import cast

from router.backends.base import Attempt, Watcher
from router.config.schema import Model
from router.errors import Code, RequestError
from router.link import Link
from router.messages import Cancel, Delta, Event, Hello, Job, Pace, Step, Warm
from router.request import Generation

_CONNECT_S = 0.05
_CHECK_S = 0.25


class OwnBackend:
    """Reaches one process; its replacement gets a new backend."""

    def __init__(self, socket_path: str, watcher: Watcher, settings: Model) -> None:
        self._socket_path = socket_path
        self._watcher = watcher
        self._settings = settings
        self._share_messages = False
        self._link: Link[Event] = Link(Event, self._receive)
        self._attempts: dict[int, tuple[Attempt, Generation]] = {}
        self._prefilling: set[int] = set()
        self._hold_s = 0.0
        # Counted in checks and not by the clock, so that a pause of the router's own is not held against the worker.
        self._silent_s = self._stalled_s = 0.0

    async def run(self) -> None:
        while not self._link.opened.is_set():
            with suppress(OSError):  # it listens once its engine has loaded
                await self._link.connect(self._socket_path)
                break
            await asyncio.sleep(_CONNECT_S)
        watch = asyncio.create_task(self._watch())
        try:
            await self._link.closed.wait()
            self._watcher.down("its process ended")
        finally:
            watch.cancel()
            self._link.close()

    def start(self, attempt: Attempt) -> None:
        request = attempt.request
        body = cast(Generation, request.body)
        if not self._attempts:
            self._stalled_s = 0.0
        self._attempts[attempt.id] = attempt, body
        self._prefilling.add(attempt.id)
        job = Job(
            id=attempt.id,
            prompt=body.prompt.tolist(),
            sampling=body.sampling,
            adapter=request.adapter.weights if request.adapter else None,
            cache_salt=request.caller.cache_scope,
            generated=body.made.tolist(),
            slice_tokens=request.slice_tokens,
        )
        self._link.send(job)

    def cancel(self, attempt: Attempt) -> None:
        self._forget(attempt.id)
        self._link.send(Cancel(attempt.id))

    def warm(self, command: Warm) -> None:
        self._link.send(command)

    def pace(self, hold_s: float, share_messages: bool) -> None:
        self._share_messages = share_messages
        if hold_s != self._hold_s:
            self._hold_s = hold_s
            self._link.send(Pace(hold_s))

    def _forget(self, attempt_id: int) -> None:
        self._attempts.pop(attempt_id, None)
        self._prefilling.discard(attempt_id)

    async def _watch(self) -> None:
        settings = self._settings
        while True:
            await asyncio.sleep(_CHECK_S)
            self._silent_s += _CHECK_S
            self._stalled_s += _CHECK_S
            if self._silent_s > settings.stall_s:
                return self._watcher.down(f"its process was silent for {settings.stall_s:g} s", suspects=False)
            # New requests keep coming to a hung worker, so they must not earn it the longer limit.
            decoding = len(self._attempts) > len(self._prefilling)
            limit_s = settings.stall_s if decoding else settings.prefill_stall_s
            if self._attempts and self._stalled_s > limit_s:
                return self._watcher.down(f"it had work and made no progress for {limit_s:g} s")

    def _receive(self, events: list[Event]) -> None:
        self._silent_s = 0.0
        steps = [event for event in events if isinstance(event, Step)]
        if isinstance(events[0], Hello):
            self._watcher.up(events[0])
        if len(steps) > 1 and self._share_messages:
            steps = [_merged(steps)]
        for step in steps:
            self._stalled_s = 0.0
            self._deliver(step)

    def _deliver(self, step: Step) -> None:
        attempts = self._attempts
        for delta in step.deltas:
            if (entry := attempts.get(delta.id)) is None:
                continue
            attempt, body = entry
            body.made.extend(delta.tokens)
            if self._prefilling:
                self._prefilling.discard(delta.id)
            if delta.finish:
                self._forget(delta.id)
            if body.streamed:
                attempt.output(delta, len(delta.tokens))
            else:
                count = len(delta.tokens)
                if body.held is None:
                    body.held = delta
                else:
                    body.held.absorb(delta)
                attempt.output(body.held if delta.finish else None, count)
            if delta.finish:
                attempt.finish()
        for failure in step.failures:
            if entry := attempts.get(failure.id):
                self._forget(failure.id)
                code = Code.INVALID_ARGUMENT if failure.client_fault else Code.INTERNAL
                entry[0].lost(failure.message) if failure.retry else entry[0].finish(
                    RequestError(code, failure.message)
                )
        if step.report:
            self._watcher.report(step.report)


def _merged(steps: list[Step]) -> Step:
    """The router has fallen behind, and catches up by handling each answer once."""
    deltas: dict[int, Delta] = {}
    for step in steps:
        for delta in step.deltas:
            if (first := deltas.setdefault(delta.id, delta)) is not delta:
                first.absorb(delta)
    report = next((step.report for step in reversed(steps) if step.report), None)
    return Step(list(deltas.values()), [failure for step in steps for failure in step.failures], report)

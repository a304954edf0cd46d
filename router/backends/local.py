"""Our own workers, over their link."""

import asyncio
from contextlib import suppress
from typing import cast

from router.adapters.catalogue import Catalogue
from router.backends.base import Attempt, Backend, Watcher
from router.backends.watchdog import Phase, Watchdog
from router.core.errors import Code, RequestError
from router.core.messages import Cancel, Delta, Event, Hello, Job, Pace, Step, Warm
from router.core.request import Generate
from router.link import Link
from router.plan import ModelPlan

_CONNECT_S = 0.05


class LocalBackend(Backend):
    def __init__(self, address: str, watcher: Watcher, plan: ModelPlan, catalogue: Catalogue) -> None:
        self._socket_path = address
        self._watcher = watcher
        self._watchdog = Watchdog(watcher, plan.settings, self._phases)
        self._link: Link[Event] = Link(Event, self._receive)
        self._attempts: dict[int, Attempt] = {}
        self._prefilling: set[int] = set()
        self._pace = Pace(0.0, share_messages=False)

    async def run(self) -> None:
        while not self._link.opened.is_set():
            with suppress(OSError):  # it listens once its engine has loaded
                await self._link.connect(self._socket_path)
                break
            await asyncio.sleep(_CONNECT_S)
        watch = asyncio.create_task(self._watchdog.watch())
        try:
            await self._link.closed.wait()
            self._watchdog.down("its process ended")
        finally:
            watch.cancel()
            self._link.close()

    def start(self, attempt: Attempt) -> None:
        request = attempt.request
        body = cast(Generate, request.body)
        self._attempts[attempt.id] = attempt
        self._prefilling.add(attempt.id)
        job = Job(
            id=attempt.id,
            prompt=body.prompt.tolist(),
            sampling=body.sampling,
            adapter=request.adapter.weights if request.adapter else None,
            cache_salt=request.caller.cache_scope,
            generated=attempt.progress.ids.tolist(),
            slice_tokens=request.slice_tokens,
        )
        self._link.send(job)

    def cancel(self, attempt: Attempt) -> None:
        self._forget(attempt.id)
        self._link.send(Cancel(attempt.id))

    def advise(self, advice: Warm | Pace) -> None:
        if advice != self._pace:
            self._link.send(advice)
        if isinstance(advice, Pace):
            self._pace = advice

    def _forget(self, attempt_id: int) -> None:
        self._attempts.pop(attempt_id, None)
        self._prefilling.discard(attempt_id)

    def _phases(self) -> list[Phase]:
        return [Phase.PREFILL if number in self._prefilling else Phase.DECODE for number in self._attempts]

    def _receive(self, events: list[Event]) -> None:
        self._watchdog.heard()
        steps = [event for event in events if isinstance(event, Step)]
        if isinstance(events[0], Hello):
            self._watchdog.up(events[0])
        for step in [_merged(steps)] if len(steps) > 1 and self._pace.share_messages else steps:
            self._watchdog.progressed = True
            self._deliver(step)

    def _deliver(self, step: Step) -> None:
        attempts = self._attempts
        for number, cached in step.cached_tokens.items():
            if attempt := attempts.get(number):
                attempt.count_prompt(attempt.request.prompt_tokens, cached)
        for delta in step.deltas:
            if (attempt := attempts.get(delta.id)) is None:
                continue
            attempt.progress.ids.extend(delta.tokens)
            if self._prefilling:
                self._prefilling.discard(delta.id)
            if finished := delta.finish:
                self._forget(delta.id)
            attempt.output(delta, len(delta.tokens))
            if finished:
                attempt.finish()
        for failure in step.failures:
            if attempt := attempts.get(failure.id):
                self._forget(failure.id)
                if failure.retry:
                    attempt.lost(failure.message)
                else:
                    code = Code.INVALID_ARGUMENT if failure.client_fault else Code.INTERNAL
                    attempt.finish(RequestError(code, failure.message))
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
    cached = {number: tokens for step in steps for number, tokens in step.cached_tokens.items()}
    return Step(list(deltas.values()), [failure for step in steps for failure in step.failures], report, cached)

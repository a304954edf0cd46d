"""Judges one server by its probes and by the progress of its streams."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from enum import Enum

from router.backends.base import Watcher
from router.backends.openai.call import COMPLETIONS, Lost
from router.backends.openai.connection import Connection
from router.backends.openai.dialects import Offer, read_offer
from router.backends.openai.loader import Loader
from router.config.schema import Model

_CHECK_S = 0.25
_PROBE_S = 1.0
_PROBES_PER_LISTING = 3
_ERRORS_IN_A_ROW = 5


class Phase(Enum):
    UNSEEN = 0  # unstreamed, or its client is not reading
    PREFILL = 1
    DECODE = 2


class Health:
    def __init__(
        self,
        connection: Connection,
        watcher: Watcher,
        settings: Model,
        loader: Loader,
        phases: Callable[[], list[Phase]],
    ) -> None:
        """`phases` gives those of the running requests, the oldest first."""
        self.offer = Offer()
        self.progressed = False  # since the last check
        self._connection = connection
        self._watcher = watcher
        self._settings = settings
        self._loader = loader
        self._phases = phases
        self._serving = self._has_served = False
        self._doubted = False  # its probe is not enough: it must make a token
        self._errors = 0
        self._probe_now = asyncio.Event()
        self._trial: asyncio.Task[None] | None = None
        # Counted in checks and not by the clock, so that a pause of the router's own is not held against the server.
        self._silent_s = self._stalled_s = self._paused_s = 0.0

    async def run(self) -> None:
        try:
            await asyncio.gather(self._keep_probing(), self._keep_checking())
        finally:
            if self._trial:
                self._trial.cancel()

    def answered(self, status: int) -> None:
        """A client can provoke a 500, so a run of them only makes us try a request of our own."""
        self._errors = self._errors + 1 if status >= 500 else 0
        if self._errors >= _ERRORS_IN_A_ROW:
            self._start_trial()

    def failed(self, reason: str, unreachable: bool) -> None:
        if unreachable:
            self._pause(reason)
        self._probe_now.set()

    async def _keep_probing(self) -> None:
        probes = 0
        while True:
            self._probe_now.clear()
            try:
                # llama.cpp knows adapters by number, and a quick restart may have changed the numbers.
                due = not self._serving or bool(self.offer.numbered) or probes % _PROBES_PER_LISTING == 0
                await asyncio.wait_for(self._probe(due), self._settings.stall_s)
            except asyncio.TimeoutError:
                pass  # the checks judge silence
            except Lost as error:
                self._silent_s = 0.0
                self._pause(str(error))
            probes += 1
            await asyncio.sleep(_CHECK_S)
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._probe_now.wait(), _PROBE_S - _CHECK_S if self._serving else 0)

    async def _probe(self, listing_due: bool) -> None:
        status, _ = await self._connection.fetch("/health")
        self._silent_s = 0.0
        if status >= 500:
            raise Lost(f"it answered /health with {status}")
        if listing_due or status != 200:
            self.offer = await read_offer(self._connection, self._settings.server)
            self._watcher.offers(frozenset(self.offer.models), frozenset(self.offer.adapters))
            await self._loader.tidy(self.offer.loaded)
        if self._doubted:
            self._start_trial()
        elif not self._serving:
            self._serving = self._has_served = True
            self._watcher.up()

    async def _keep_checking(self) -> None:
        stall_s = self._settings.stall_s
        while True:
            await asyncio.sleep(_CHECK_S)
            phases = self._phases()
            limit_s = self._stall_limit_s(phases)
            self._silent_s = 0.0 if self.progressed else self._silent_s + _CHECK_S
            self._stalled_s = 0.0 if self.progressed or not limit_s else self._stalled_s + _CHECK_S
            self._paused_s = 0.0 if self._serving or phases else self._paused_s + _CHECK_S
            self.progressed = False
            if self._silent_s > stall_s:
                self._down(f"it answered nothing for {stall_s:g} s", suspects=False)
            elif limit_s and self._stalled_s > limit_s:
                self._doubted = True
                self._down(f"it had work and made no progress for {limit_s:g} s")
            elif limit_s and self._stalled_s > limit_s / 2:
                self._start_trial()  # a sound server is silent too while it holds back a tool call
            elif self._paused_s > stall_s and self._settings.command:
                self._down(f"it was out of service for {stall_s:g} s")

    def _stall_limit_s(self, phases: list[Phase]) -> float | None:
        if Phase.DECODE in phases:
            return self._settings.stall_s
        # Streams may be queued behind a long unstreamed call.
        return self._settings.prefill_stall_s if phases and phases[0] is Phase.PREFILL else None

    def _start_trial(self) -> None:
        if self._trial is None or self._trial.done():
            self._trial = asyncio.create_task(self._try_a_token())

    async def _try_a_token(self) -> None:
        body = {"model": next(iter(self.offer.models), ""), "prompt": "Hello", "max_tokens": 1}
        with suppress(Lost, asyncio.TimeoutError):
            answer = self._connection.fetch(COMPLETIONS, body)
            status, _ = await asyncio.wait_for(answer, self._settings.prefill_stall_s)
            self._errors, self._doubted = 0, status in (500, 502, 503, 504)
            if self._doubted:
                self._pause(f"it answered a one-token request with {status}")
            else:
                self.progressed = True

    def _pause(self, reason: str) -> None:
        """Its requests go on: a server that is shutting down refuses connections, yet finishes its streams."""
        self._serving = False
        if self._has_served or not self._settings.command or "api_key" in reason:
            self._watcher.pause(reason)

    def _down(self, reason: str, suspects: bool = True) -> None:
        self._serving = False
        self._silent_s = self._stalled_s = self._paused_s = 0.0
        if self._has_served or not self._settings.command:  # one that is starting has `start_timeout_s`
            self._watcher.down(reason, suspects)

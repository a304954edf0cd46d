"""Judges one server by its probes and by the progress of its streams."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from enum import Enum
from typing import Any

from router.backends.base import Watcher
from router.backends.openai.call import COMPLETIONS, Lost
from router.backends.openai.connection import Connection
from router.backends.openai.dialects import EMBEDDINGS, Offer, read_offer
from router.backends.openai.limits import read_limits
from router.backends.openai.loader import Loader
from router.config.schema import Model

_CHECK_S = 0.25
_PROBE_S = 1.0
_PROBES_PER_LISTING = 3
_ERRORS_IN_A_ROW = 5
_LIMITS_S = 5.0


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
        self._limits_due = True
        self._side_checks: dict[object, asyncio.Task[None]] = {}  # by the method that each runs
        # Counted in checks and not by the clock, so that a pause of the router's own is not held against the server.
        self._silent_s = self._stalled_s = self._paused_s = 0.0

    async def run(self) -> None:
        try:
            await asyncio.gather(self._keep_probing(), self._keep_checking())
        finally:
            for task in self._side_checks.values():
                task.cancel()

    def answered(self, status: int) -> None:
        """A client can provoke a 500, so a run of them only makes us try a request of our own."""
        self._errors = self._errors + 1 if status >= 500 else 0
        if self._errors >= _ERRORS_IN_A_ROW:
            self._start(self._try_a_token)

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
                due = bool(self.offer.numbered) or probes % _PROBES_PER_LISTING == 0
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
        # Once SGLang has marked itself unhealthy, only a call to /health clears the mark.
        path = self._passive_path if self._serving else "/health"
        status, _ = await self._connection.fetch(path)
        self._silent_s = 0.0
        if status >= 500:
            raise Lost(f"it answered {path} with {status}")
        if listing_due or status != 200 or not self._serving:
            await self._read_offer()
        if self._doubted:
            self._start(self._try_a_token)
        elif not self._serving:
            self._serving = self._has_served = True
            self._watcher.up()

    @property
    def _passive_path(self) -> str:
        return "/ready" if self.offer.kind == "sglang" else "/health"  # SGLang's /health generates a token

    async def _read_offer(self) -> None:
        before, returning = self.offer, not self._serving
        offer = await read_offer(self._connection, self._settings.server, None if returning else before)
        offer.limits, self.offer = before.limits, offer
        self._watcher.offers(frozenset(offer.models), frozenset(offer.adapters))
        if returning or offer.process != before.process:
            self._limits_due = True
            self._loader.runs(offer.source)
        # vLLM shows its adapter slots only once it has run a request.
        lacks_slots = offer.kind == "vllm" and not offer.limits.gpu_slots and (offer.adapters or offer.loaded)
        if self._limits_due or lacks_slots or offer.max_seq_len != before.max_seq_len:
            with suppress(Lost, asyncio.TimeoutError):  # it can serve meanwhile, and the next listing asks again
                reading = read_limits(self._connection, offer.kind, offer.max_seq_len)
                offer.limits = await asyncio.wait_for(reading, min(_LIMITS_S, self._settings.stall_s / 2))
                self._limits_due = False
                self._watcher.sized(offer.limits)
        await self._loader.tidy(offer.loaded)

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
            if self._silent_s > stall_s / 2:
                self._start(self._ping)
            if self._silent_s > stall_s:
                self._down(f"it answered nothing for {stall_s:g} s", suspects=False)
            elif limit_s and self._stalled_s > limit_s:
                self._doubted = True
                self._down(f"it had work and made no progress for {limit_s:g} s")
            elif limit_s and self._stalled_s > limit_s / 2:
                self._start(self._look_for_progress)  # a sound server is silent too while it holds back a tool call
            elif self._paused_s > stall_s and self._settings.command:
                self._down(f"it was out of service for {stall_s:g} s")

    def _stall_limit_s(self, phases: list[Phase]) -> float | None:
        if Phase.DECODE in phases:
            # llama.cpp's streams all wait while it works through a batch of another request's prompt.
            held_up = self.offer.kind == "llama.cpp" and set(phases) != {Phase.DECODE}
            return self._settings.prefill_stall_s if held_up else self._settings.stall_s
        # Streams may be queued behind a long unstreamed call.
        return self._settings.prefill_stall_s if phases and phases[0] is Phase.PREFILL else None

    def _start(self, check: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Runs it beside the probes, unless it is running already."""

        async def run() -> None:
            with suppress(Lost, asyncio.TimeoutError):
                await asyncio.wait_for(check(), self._settings.prefill_stall_s)

        if check not in self._side_checks or self._side_checks[check].done():
            self._side_checks[check] = asyncio.create_task(run())

    async def _ping(self) -> None:
        """A probe can be held up by a page that waits for the running batch, and that is not silence."""
        await self._connection.fetch(self._passive_path)
        self._silent_s = 0.0

    async def _look_for_progress(self) -> None:
        # llama.cpp answers this between two batches, whereas a request would wait for the whole of a long prompt.
        if self.offer.kind == "llama.cpp" and (await self._connection.fetch("/lora-adapters"))[0] == 200:
            self.progressed = True
        else:
            await self._try_a_token()

    async def _try_a_token(self) -> None:
        status = await self._smallest_request()
        self._errors, self._doubted = 0, status in (500, 502, 503, 504)
        if self._doubted:
            self._pause(f"it answered a one-token request with {status}")
        else:
            self.progressed = True

    async def _smallest_request(self) -> int:
        """Returns the status."""
        offer = self.offer
        if offer.models and not offer.in_memory:
            return 200  # a request would make it load a model, and might choose the one that cannot be loaded
        model = {"model": next(iter(offer.in_memory), "")}
        status, _ = await self._connection.fetch(COMPLETIONS, model | {"prompt": "Hello", "max_tokens": 1})
        if status == 500:  # which is also how a server of embeddings refuses a completion
            embedded, _ = await self._connection.fetch(EMBEDDINGS, model | {"input": "Hello"})
            if embedded == 200 or (embedded == 400 and offer.kind == "llama.cpp"):  # 400: it runs without pooling
                return 200
        return status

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

"""Takes a worker out of service when it is silent, or has work and makes no progress."""

import asyncio
from collections.abc import Callable
from enum import Enum
from typing import Literal

from router.backends.base import Watcher
from router.config.schema import Model
from router.core.messages import Hello

CHECK_S = 0.25


class Phase(Enum):
    UNSEEN = 0  # its progress does not show: it is unstreamed, or its client is not reading
    PREFILL = 1
    DECODE = 2


class Watchdog:
    """A kind of backend may override the last four methods."""

    def __init__(self, watcher: Watcher, settings: Model, phases: Callable[[], list[Phase]]) -> None:
        """`phases` gives those of the running requests, the oldest first."""
        self.state: Literal["starting", "up", "paused", "down"] = "starting"  # as the watcher was last told
        self.returns = 0  # how often it has come into service
        self.progressed = False  # since the last check
        self._watcher = watcher
        self._settings = settings
        self._phases = phases
        # Counted in checks and not by the clock, so that a pause of the router's own is not held against the worker.
        self._silent_s = self._stalled_s = self._paused_s = 0.0

    def heard(self) -> None:
        self._silent_s = 0.0

    def up(self, hello: Hello | None = None) -> None:
        if self.state != "up":
            self.state, self.returns = "up", self.returns + 1
            self._watcher.up(hello)

    def pause(self, reason: str) -> None:
        """Its requests go on: a server that is shutting down refuses connections, yet finishes its streams."""
        if self.state == "up":
            self.state = "paused"
        if not self._loading or "api_key" in reason:
            self._watcher.pause(reason)

    def down(self, reason: str, suspects: bool = True) -> None:
        self._silent_s = self._stalled_s = self._paused_s = 0.0
        if not self._loading:
            self.state = "down"
            self._watcher.down(reason, suspects)

    @property
    def _loading(self) -> bool:
        """A server that the supervisor starts has `start_timeout_s` for that."""
        return self.state == "starting" and bool(self._settings.command)

    async def watch(self) -> None:
        stall_s = self._settings.stall_s
        while True:
            await asyncio.sleep(CHECK_S)
            phases = self._phases()
            limit_s = self._stall_limit_s(phases)
            self._silent_s = 0.0 if self.progressed else self._silent_s + CHECK_S
            self._stalled_s = 0.0 if self.progressed or not limit_s else self._stalled_s + CHECK_S
            self._paused_s = self._paused_s + CHECK_S if self.state == "paused" and not phases else 0.0
            self.progressed = False
            if self._silent_s > stall_s / 2:
                self._on_quiet()
            if self._silent_s > stall_s:
                self.down(f"it was silent for {stall_s:g} s", suspects=False)
            elif limit_s and self._stalled_s > limit_s:
                self._on_stalled(f"it had work and made no progress for {limit_s:g} s")
            elif limit_s and self._stalled_s > limit_s / 2:
                self._on_slow()
            elif self._paused_s > stall_s:
                self.down(f"it was out of service for {stall_s:g} s")

    def _stall_limit_s(self, phases: list[Phase]) -> float | None:
        # New requests keep coming to a hung worker, so they must not earn it the longer limit.
        if Phase.DECODE in phases:
            return self._settings.stall_s
        # Streams may be queued behind a long unstreamed call.
        return self._settings.prefill_stall_s if phases and phases[0] is Phase.PREFILL else None

    def _on_quiet(self) -> None:
        """It has been silent for half the limit: a chance to ask for a sign of life."""

    def _on_slow(self) -> None:
        """It has made no progress for half the limit: a chance to look for progress that does not show."""

    def _on_stalled(self, reason: str) -> None:
        self.down(reason)

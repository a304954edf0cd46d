"""One server that speaks Triton's gRPC protocol: Triton itself, or another router."""

import asyncio
import logging

from router.adapters.catalogue import Catalogue
from router.backends.base import Attempt, Watcher
from router.backends.triton.call import Call
from router.backends.triton.channel import Channel
from router.backends.triton.health import CHECK_S, Health
from router.backends.triton.lora import LoraCache
from router.config.schema import Model
from router.errors import Code, RequestError
from router.tasks import Tasks

log = logging.getLogger(__name__)


class TritonBackend:
    def __init__(self, address: str, watcher: Watcher, settings: Model, catalogue: Catalogue, name: str) -> None:
        self._calls: dict[Attempt, tuple[Call, asyncio.Task[None]]] = {}
        self._tasks = Tasks()
        self._stall_s = settings.stall_s
        self.channel = Channel(address, settings)
        self.health = Health(self.channel, watcher, settings, name, lambda: bool(self._calls), self._abandon)
        self.lora = LoraCache(catalogue, settings.adapters.host_slots if settings.adapters else None)
        self.stalled_s = 0.0  # counted in checks, so that a pause of the router's own is not held against the server

    async def run(self) -> None:
        self._tasks.spawn(self._watch_streams())
        try:
            await self.health.watch()
        finally:
            self._abandon("it was removed", None)
            self._tasks.cancel()
            await self.channel.close()

    def start(self, attempt: Attempt) -> None:
        call = Call(self, attempt)
        self._calls[attempt] = call, self._tasks.spawn(self._run(call))

    def cancel(self, attempt: Attempt) -> None:
        if entry := self._calls.get(attempt):
            self.forget(entry[0])
            entry[1].cancel()

    def forget(self, call: Call) -> bool:
        """False if it was already over."""
        if call.over:
            return False
        call.over = True
        del self._calls[call.attempt]
        return True

    async def _run(self, call: Call) -> None:
        try:
            await call.run()
        except Exception:
            log.exception("a request to a server failed")
            call.finish(RequestError(Code.INTERNAL, "the router failed on this request; its log says why"))
        finally:
            call.lose("its connection was closed", suspect=False)

    def _abandon(self, reason: str, model: str | None) -> None:
        for call, task in list(self._calls.values()):
            if model in (None, call.body.model):
                task.cancel()
                call.lose(reason, suspect=False)

    async def _watch_streams(self) -> None:
        """A first token or a unary answer may take any time. A router watches its own workers."""
        while True:
            await asyncio.sleep(CHECK_S)
            waiting = next((call for call, _ in self._calls.values() if call.producing), None)
            self.stalled_s = self.stalled_s + CHECK_S if waiting and not self.health.is_router else 0.0
            if waiting and self.stalled_s > self._stall_s:
                reason = f"its streams made no progress for {self._stall_s:g} s"
                self.health.model_failed(waiting.body.model, reason, certain=True)

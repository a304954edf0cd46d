"""What the backends of existing servers share: a task for each attempt, and one way to end it."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from router.backends.base import Attempt, Backend, Watcher
from router.backends.watchdog import Phase, Watchdog
from router.config.schema import Model
from router.core.errors import Code, Lost, RequestError, for_client
from router.core.request import Generate
from router.model.language import LanguageModel, no_tokenizer


class Unable(RequestError):
    """This server cannot serve the request, though another might."""


class Exchange(ABC):
    """One attempt on one server."""

    def __init__(self, attempt: Attempt, health: ServerHealth) -> None:
        self.attempt = attempt
        self.phase = Phase.UNSEEN
        self.model = ""  # the server's, where it has several that can fail apart
        self.over = False
        self._running = health.running
        self._running[attempt] = self
        self._task = asyncio.create_task(self._serve())

    @abstractmethod
    async def run(self) -> None:
        """Returns when the answer is whole. Raises Lost, Unable or any other RequestError."""

    def end(self, outcome: Lost | RequestError | None = None) -> None:
        """Only the first call counts."""
        if self._forget():
            if isinstance(outcome, Lost):
                self.attempt.lost(str(outcome), outcome.suspect)
            else:
                self.attempt.finish(outcome and outcome.with_traceback(None))  # which would be a reference cycle

    def cancel(self, lost: Lost | None = None) -> None:
        """Stops the server's work. The attempt is told only of `lost`."""
        self._task.cancel()
        self.end(lost) if lost else self._forget()

    def _forget(self) -> bool:
        if self.over:
            return False
        self.over = True
        del self._running[self.attempt]
        return True

    async def _serve(self) -> None:
        try:
            await self.run()
            self.end()
        except Unable as unable:
            self.end(Lost(unable.message, suspect=False) if self.attempt.move_on() else unable)
        except Lost as lost:
            self.end(lost)
        except Exception as error:  # its lease must end, whatever happened
            self.end(for_client(error))


class ServerHealth(Watchdog):
    """A watchdog for a server, which must be asked how it is."""

    def __init__(self, watcher: Watcher, settings: Model) -> None:
        super().__init__(watcher, settings, lambda: [exchange.phase for exchange in self.running.values()])
        self.running: dict[Attempt, Exchange] = {}
        self._side_checks: dict[object, asyncio.Task[None]] = {}

    async def run(self) -> None:
        try:
            await asyncio.gather(self._keep_probing(), self.watch())
        finally:
            for task in self._side_checks.values():
                task.cancel()

    async def _keep_probing(self) -> None:
        raise NotImplementedError

    def _start(self, check: Callable[..., Coroutine[Any, Any, object]], *arguments: str) -> None:
        """Runs it beside the probes, unless it is running already."""

        async def run() -> None:
            with suppress(Lost, TimeoutError):
                await check(*arguments)

        if (key := (check, arguments)) not in self._side_checks or self._side_checks[key].done():
            self._side_checks[key] = asyncio.create_task(run())


class ServerBackend(Backend):
    health: ServerHealth

    def __init__(self, settings: Model) -> None:
        self._settings = settings
        self._language_models: dict[str, tuple[int, asyncio.Task[LanguageModel]]] = {}

    def cancel(self, attempt: Attempt) -> None:
        if exchange := self.health.running.get(attempt):
            exchange.cancel()

    async def language_model(self, model: str) -> LanguageModel:
        """Asked once, and again after an outage, since the server may come back with another model."""
        returns, task = self._language_models.get(model, (0, None))
        if not task or returns != self.health.returns or (task.done() and task.exception()):
            task = asyncio.create_task(self._read_language_model(model))
            self._language_models[model] = self.health.returns, task
        return await asyncio.shield(task)

    async def language_model_for(self, body: Generate) -> LanguageModel:
        """Raises Unable unless the prompt's ids mean to this server what they meant to the API."""
        try:
            language = await self.language_model(body.model)
        except RequestError as error:
            raise Unable(error.code, error.message) from None
        if language.fingerprint != body.fingerprint:
            raise Unable(Code.UNIMPLEMENTED, no_tokenizer("they do not all have the same one").message)
        return language

    @abstractmethod
    async def _read_language_model(self, model: str) -> LanguageModel:
        """Finds the tokenizer, and checks it against the server."""

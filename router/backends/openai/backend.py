"""One server that speaks OpenAI's protocol."""

from contextlib import suppress
from typing import cast

from router.adapters.catalogue import Catalogue
from router.backends.base import Attempt, Progress, Watcher
from router.backends.openai.counts import Counts
from router.backends.openai.exchange import OpenAiExchange, Server
from router.backends.openai.generate import Completion, GenerateExchange
from router.backends.openai.health import Health
from router.backends.openai.language import read_language_model
from router.backends.openai.loader import Loader
from router.backends.openai.transcript import Transcript
from router.backends.server import ServerBackend
from router.core.adapter import Adapter
from router.core.errors import Lost
from router.core.passthrough import OpenAiCall
from router.core.request import Generate, Request
from router.model.language import LanguageModel
from router.plan import ModelPlan
from router.transport.http_client import Connection


class OpenAiBackend(ServerBackend):
    def __init__(self, address: str, watcher: Watcher, plan: ModelPlan, catalogue: Catalogue) -> None:
        super().__init__(plan.settings)
        connection = Connection(address, plan.settings.api_key)
        loader = Loader(connection)
        self.health: Health = Health(connection, watcher, plan.settings, loader)
        self._server = Server(connection, self.health, loader, Counts(connection))

    @staticmethod
    def begin(request: Request) -> Progress:
        body = request.body
        return Completion(body) if isinstance(body, Generate) else Transcript(cast(OpenAiCall, body))

    async def run(self) -> None:
        try:
            await self.health.run()
        finally:
            self._server.counts.forget()
            self._server.connection.close()

    def start(self, attempt: Attempt) -> None:
        if isinstance(attempt.request.body, Generate):
            GenerateExchange(attempt, self, self._server)
        else:
            OpenAiExchange(attempt, self._server)

    async def try_adapter(self, adapter: Adapter) -> bool:
        if self.health.offer.kind == "vllm" and adapter.is_peft:
            with suppress(Lost):
                await self._server.loader.load(adapter)
                return True
        return False

    async def _read_language_model(self, model: str) -> LanguageModel:
        return await read_language_model(self._server.connection, self.health.offer, self._settings, model)

"""One server that speaks Triton's gRPC protocol: Triton itself, or another router."""

from router.adapters.catalogue import Catalogue
from router.backends.base import Attempt, Progress, Watcher
from router.backends.server import ServerBackend
from router.backends.triton.exchange import TritonExchange
from router.backends.triton.generate import GenerateExchange
from router.backends.triton.health import Health
from router.backends.triton.lora import LoraCache
from router.backends.triton.models import read_language_model
from router.backends.triton.resume import IdsSent
from router.core.request import Generate, Request
from router.model.language import LanguageModel
from router.plan import ModelPlan
from router.transport.grpc_channel import Channel


class TritonBackend(ServerBackend):
    def __init__(self, address: str, watcher: Watcher, plan: ModelPlan, catalogue: Catalogue) -> None:
        super().__init__(settings := plan.settings)
        self.channel = Channel(address, settings)
        self.health: Health = Health(self.channel, watcher, settings, plan.name)
        self.lora = LoraCache(catalogue, settings.adapters.host_slots if settings.adapters else None)

    @staticmethod
    def begin(request: Request) -> Progress:
        return ServerBackend.begin(request) if isinstance(request.body, Generate) else IdsSent(request)

    async def run(self) -> None:
        try:
            await self.health.run()
        finally:
            self.health.abandon("it was removed")
            await self.channel.close()

    def start(self, attempt: Attempt) -> None:
        parts = attempt, self.channel, self.health, self.lora
        if isinstance(attempt.request.body, Generate):
            GenerateExchange(self.language_model_for, *parts)
        else:
            TritonExchange(*parts)

    async def _read_language_model(self, model: str) -> LanguageModel:
        names = [model] if model else self.health.likely_models
        return await read_language_model(self.channel, self.health.models, names, self._settings)

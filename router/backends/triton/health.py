"""Whether a server works, and what it serves.

Triton says that it is ready while a model's process is dead, and that it is not when one model of many failed to
load. So liveness and the repository index admit a server, and after a model fails only an inference does.
"""

import asyncio
import re
import time
from contextlib import suppress
from functools import partial

from tritonclient.grpc import service_pb2 as pb

from router.backends.base import Watcher
from router.backends.server import ServerHealth
from router.backends.triton.models import infer_all, read_limits
from router.backends.watchdog import CHECK_S, Phase
from router.config.schema import TRITON_NAMES, Model
from router.core.errors import Code, Lost
from router.protocols.triton import ServerError
from router.protocols.triton_signature import Signature
from router.transport.grpc_channel import RESTRICTED, Channel

_INDEX_S = 2.0
# The whole text, since other errors quote what a client sent.
DEAD_STUB = re.compile(
    r"(in ensemble '[^']*', )*(Failed to process the request\(s\) for model instance '[^']*', message: )?"
    r"Stub process '[^']*' is not healthy\.\s*"
)


class Health(ServerHealth):
    """To the KServe API, this is a TritonServer."""

    def __init__(self, channel: Channel, watcher: Watcher, settings: Model, name: str) -> None:
        super().__init__(watcher, settings)
        self.ask = partial(channel.ask, timeout_s=min(2.0, settings.stall_s / 2))
        self.is_router = False
        self.index: list[pb.RepositoryIndexResponse.ModelIndex] = []
        self.models: frozenset[str] = frozenset()  # those that are ready
        self.likely_models = list(dict.fromkeys((name, *settings.aliases, *TRITON_NAMES)))
        self._channel = channel
        self._indexed_s = 0.0
        self._broken: set[str] = set()  # models
        self._reconnected = False  # since it last answered

    async def fault(self) -> ServerError | None:
        """Asked after an error that could be the request's or the server's. Takes the server out if it is at fault."""
        try:
            await self._ask_if_open()
        except ServerError as error:
            if error.code is not Code.DEADLINE_EXCEEDED:
                self.pause(error.message)
                return error
        return None

    async def lacks(self, model: str, version: str) -> bool:
        with suppress(ServerError):
            return not (await self.ask("ModelReady", name=model, version=version)).ready
        return False

    def model_failed(self, model: str, reason: str) -> None:
        """Out of service until that model answers again."""
        self.pause(reason)
        self._broken.add(model)
        self._start(self._wait_for_recovery, model, reason)

    def down(self, reason: str, suspects: bool = True) -> None:
        super().down(reason, suspects)
        self.abandon(reason)  # a stop has no lease, so the watcher does not know of it

    def _stall_limit_s(self, phases: list[Phase]) -> float | None:
        return None if self.is_router else super()._stall_limit_s(phases)  # a router watches its own workers

    def _on_quiet(self) -> None:
        self._start(self._takes_inference)

    def _on_stalled(self, reason: str) -> None:
        self.model_failed(next(one.model for one in self.running.values() if one.phase is Phase.DECODE), reason)
        self.down(reason)

    def abandon(self, reason: str, model: str | None = None) -> None:
        for exchange in list(self.running.values()):
            if model in (None, exchange.model):
                exchange.cancel(Lost(reason, suspect=False))

    async def _keep_probing(self) -> None:
        while True:
            try:
                await self._probe()
            except ServerError as error:
                if error.code is not Code.DEADLINE_EXCEEDED:
                    self.heard()
                    self.pause(error.message)
                elif not await self._takes_inference():
                    self.pause("it does not answer")
                    if self.state == "down" and not (self._reconnected or self._broken):
                        self._reconnected = True
                        await self._channel.reopen()
            await asyncio.sleep(2 * CHECK_S if self.state == "up" else CHECK_S)

    async def _probe(self) -> None:
        if self.state != "up":
            self.is_router = (await self.ask("ServerMetadata")).name == "trtllm-router"
        await self._ask_if_open()
        self.heard()
        self._reconnected = False
        if self.state != "up" or time.monotonic() - self._indexed_s > _INDEX_S:
            await self._read_index()
        if not self._broken:
            self.up()

    async def _ask_if_open(self) -> None:
        method, field = ("ServerReady", "ready") if self.is_router else ("ServerLive", "live")
        if not getattr(await self.ask(method), field):
            raise ServerError(Code.RESOURCE_EXHAUSTED, f"it says that it is not {field}")

    async def _takes_inference(self) -> bool:
        """One thread answers Triton's other calls, and loading a model can hold it for minutes. Any refusal will do."""
        try:
            await self.ask("ModelInfer")
        except ServerError as error:
            if error.code in (Code.DEADLINE_EXCEEDED, Code.UNAVAILABLE):
                return False
        self.heard()
        return True

    async def _read_index(self) -> None:
        try:
            index = list((await self.ask("RepositoryIndex")).models)
        except ServerError as error:
            if self.is_router or error.code is Code.DEADLINE_EXCEEDED or not (index := await self._find_models()):
                raise
        models = names = frozenset(entry.name for entry in index if entry.state == "READY")
        if not names:
            raise ServerError(Code.UNAVAILABLE, "it has no model that is ready")
        if self.is_router:  # its index lists adapters too, and its statistics do not
            statistics = await self.ask("ModelStatistics")
            models = names & {*(one.name for one in statistics.model_stats), *TRITON_NAMES}
        if not self.is_router and (self.state != "up" or models != self.models):
            with suppress(ServerError):  # a server that does not tell is served all the same
                self._watcher.sized(await read_limits(self._channel, models))
        self.index, self.models, self._indexed_s = index, models, time.monotonic()
        self._watcher.offers(models, names - models)

    async def _find_models(self) -> list[pb.RepositoryIndexResponse.ModelIndex]:
        """Without the index: statistics list every ready model, and if they are closed too, we ask by name."""
        try:
            statistics = await self.ask("ModelStatistics")
            found = [(one.name, one.version) for one in statistics.model_stats]
        except ServerError:
            found = [(name, "") for name in self.likely_models if (await self.ask("ModelReady", name=name)).ready]
        return [pb.RepositoryIndexResponse.ModelIndex(name=name, version=v, state="READY") for name, v in found]

    async def _wait_for_recovery(self, model: str, reason: str) -> None:
        while error := await self._try_model(model):
            if self._settings.command:
                return self.down(reason)
            if DEAD_STUB.fullmatch(error.message):
                self.abandon(reason, model)  # Triton never ends the streams that the process had
            await asyncio.sleep(4 * CHECK_S)
        self._broken.discard(model)

    async def _try_model(self, model: str) -> ServerError | None:
        """An ordinary error shows life as well as an answer does."""
        try:
            config = (await self.ask("ModelConfig", name=model)).config
            await infer_all(self._channel, Signature(config).smallest_request(model), self._settings.prefill_stall_s)
        except ServerError as error:
            unanswered = error.code in (Code.UNAVAILABLE, Code.DEADLINE_EXCEEDED)
            if (unanswered and not RESTRICTED.match(error.message)) or DEAD_STUB.fullmatch(error.message):
                return error
        return None

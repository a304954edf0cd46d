"""Whether a server works, and what it serves.

Triton says that it is ready while a model's process is dead, and that it is not when one model of many failed to
load. So liveness and the repository index admit a server, and after a model fails only an inference does.
"""

import asyncio
import re
import time
from collections.abc import Callable
from contextlib import aclosing, suppress
from functools import partial

from tritonclient.grpc import service_pb2 as pb

from router.backends.base import Watcher
from router.backends.triton.body import ServerError, error_in
from router.backends.triton.channel import RESTRICTED, Channel
from router.backends.triton.model import Signature
from router.config.schema import TRITON_NAMES, Model
from router.errors import Code
from router.tasks import Tasks

CHECK_S = 0.25
_INDEX_S = 2.0
# The whole text, since other errors quote what a client sent.
DEAD_STUB = re.compile(
    r"(in ensemble '[^']*', )*(Failed to process the request\(s\) for model instance '[^']*', message: )?"
    r"Stub process '[^']*' is not healthy\.\s*"
)


class Health:
    def __init__(
        self,
        channel: Channel,
        watcher: Watcher,
        settings: Model,
        name: str,
        busy: Callable[[], bool],
        abandon: Callable[[str, str | None], None],
    ) -> None:
        """`abandon` gives up the calls to one model, or to all, for a reason."""
        self.is_router = False
        self.index: list[pb.RepositoryIndexResponse.ModelIndex] = []
        self._channel, self._watcher, self._settings = channel, watcher, settings
        self._likely_models = dict.fromkeys((name, *settings.aliases, *TRITON_NAMES))
        self._busy, self._abandon = busy, abandon
        self._timeout_s = min(2.0, settings.stall_s / 2)
        self._state = "down"  # or "up" or "paused", as the watcher was last told
        self._good_s = self._heard_s = time.monotonic()
        self._indexed_s = 0.0
        self._broken: set[str] = set()  # models
        self._tasks = Tasks()

    async def watch(self) -> None:
        try:
            while True:
                await self._check()
                await asyncio.sleep(CHECK_S if self._state != "up" else 2 * CHECK_S)
        finally:
            self._tasks.cancel()

    async def fault(self) -> ServerError | None:
        """Asked after an error that could be the request's or the server's. Takes the server out if it is at fault."""
        try:
            await self._ask_if_open()
        except ServerError as error:
            if error.code is not Code.DEADLINE_EXCEEDED:
                self._pause(error.message)
                return error
        return None

    async def lacks(self, model: str, version: str) -> bool:
        with suppress(ServerError):
            return not (await self._channel.ask("ModelReady", self._timeout_s, name=model, version=version)).ready
        return False

    def model_failed(self, model: str, reason: str, certain: bool) -> None:
        """Out of service until that model answers again."""
        self._pause(reason)
        if certain:
            self._down(reason, suspects=True)
        if model not in self._broken:
            self._broken.add(model)
            self._tasks.spawn(self._wait_for_recovery(model, reason))

    async def _check(self) -> None:
        asked_s = time.monotonic()
        try:
            if self._state != "up":
                self.is_router = (await self._channel.ask("ServerMetadata", self._timeout_s)).name == "trtllm-router"
            await self._ask_if_open()
            if self._state != "up" or asked_s - self._indexed_s > _INDEX_S:
                await self._read_index()
        except ServerError as error:
            return await self._failed(error, asked_s)
        self._good_s = self._heard_s = time.monotonic()
        if self._state != "up" and not self._broken:
            self._state = "up"
            self._watcher.up()

    async def _failed(self, error: ServerError, asked_s: float) -> None:
        stall_s = self._settings.stall_s
        if error.code is not Code.DEADLINE_EXCEEDED:
            # A server that is shutting down or draining still finishes what it has.
            self._heard_s = time.monotonic()
            self._pause(error.message)
            if not self._busy() and asked_s - self._good_s > stall_s:
                self._down(error.message)
        elif await self._takes_inference():
            self._good_s = self._heard_s = time.monotonic()
        else:
            self._pause("it does not answer")
            if time.monotonic() - self._heard_s > stall_s and self._state != "down":
                self._down(f"it did not answer for {stall_s:g} s")
                await self._channel.reopen()

    async def _ask_if_open(self) -> None:
        method, field = ("ServerReady", "ready") if self.is_router else ("ServerLive", "live")
        if not getattr(await self._channel.ask(method, self._timeout_s), field):
            raise ServerError(Code.RESOURCE_EXHAUSTED, f"it says that it is not {field}")

    async def _takes_inference(self) -> bool:
        """One thread answers Triton's other calls, and loading a model can hold it for minutes. Any refusal will do."""
        try:
            await self._channel.ask("ModelInfer", self._timeout_s)
        except ServerError as error:
            return error.code not in (Code.DEADLINE_EXCEEDED, Code.UNAVAILABLE)
        return True

    async def _read_index(self) -> None:
        try:
            index = list((await self._channel.ask("RepositoryIndex", self._timeout_s)).models)
        except ServerError as error:
            if self.is_router or error.code is Code.DEADLINE_EXCEEDED or not (index := await self._find_models()):
                raise
        models = names = frozenset(entry.name for entry in index if entry.state == "READY")
        if not names:
            raise ServerError(Code.UNAVAILABLE, "it has no model that is ready")
        if self.is_router:  # its index lists adapters too, and its statistics do not
            statistics = await self._channel.ask("ModelStatistics", self._timeout_s)
            models = names & {*(one.name for one in statistics.model_stats), *TRITON_NAMES}
        self.index, self._indexed_s = index, time.monotonic()
        self._watcher.offers(models, names - models)

    async def _find_models(self) -> list[pb.RepositoryIndexResponse.ModelIndex]:
        """Without the index: statistics list every ready model, and if they are closed too, we ask by name."""
        try:
            statistics = await self._channel.ask("ModelStatistics", self._timeout_s)
            found = [(one.name, one.version) for one in statistics.model_stats]
        except ServerError:
            ask = partial(self._channel.ask, "ModelReady", self._timeout_s)
            found = [(name, "") for name in self._likely_models if (await ask(name=name)).ready]
        return [pb.RepositoryIndexResponse.ModelIndex(name=name, version=v, state="READY") for name, v in found]

    async def _wait_for_recovery(self, model: str, reason: str) -> None:
        while error := await self._try_model(model):
            if self._settings.command:
                return self._down(reason, suspects=True)
            if DEAD_STUB.fullmatch(error.message):
                self._abandon(reason, model)  # Triton never ends the streams that the process had
            await asyncio.sleep(4 * CHECK_S)
        self._broken.remove(model)

    async def _try_model(self, model: str) -> ServerError | None:
        """An ordinary error shows life as well as an answer does."""
        try:
            config = (await self._channel.ask("ModelConfig", self._timeout_s, name=model)).config
            request = Signature(config).smallest_request(model).SerializeToString()
            async with aclosing(self._channel.infer(request, [], False, self._settings.prefill_stall_s)) as messages:
                async for message in messages:
                    if message.error_message:
                        raise error_in(message)
        except ServerError as error:
            unanswered = error.code in (Code.UNAVAILABLE, Code.DEADLINE_EXCEEDED) and not RESTRICTED.match(
                error.message
            )
            if unanswered or DEAD_STUB.fullmatch(error.message):
                return error
        return None

    def _pause(self, reason: str) -> None:
        if self._state == "up":
            self._state = "paused"
        if self._state == "paused" or not self._settings.command:  # one that we started may be loading
            self._watcher.pause(reason)

    def _down(self, reason: str, suspects: bool = False) -> None:
        if self._state != "down":
            self._state = "down"
            self._watcher.down(reason, suspects)
            self._abandon(reason, None)

"""What a model's Triton servers say of themselves, as if they were one."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, cast
from weakref import WeakKeyDictionary

from google.protobuf.message import Message
from tritonclient.grpc import service_pb2 as pb

from router.api.kserve.sequences import Sequences
from router.core.errors import Code, RequestError
from router.dispatch.pool import Pool
from router.protocols.triton import ServerError, TritonServer
from router.protocols.triton_signature import Signature

_TIMEOUT_S = 5.0
_FRESH_S = 5.0
_UNANSWERED = (Code.UNAVAILABLE, Code.DEADLINE_EXCEEDED, Code.CANCELLED)
_IDENTITY = ("name", "version", "batch_size", "type", "id")  # the fields of statistics that say what is counted


@dataclass
class _Known:
    signature: Signature | None = None
    asked_s: float = 0.0
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)  # also keeps requests in order while the first one asks


_memory: WeakKeyDictionary[Pool, tuple[defaultdict[str, _Known], Sequences]] = WeakKeyDictionary()


class Fleet:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        if pool not in _memory:
            _memory[pool] = defaultdict(_Known), Sequences()
        self._known, self.sequences = _memory[pool]

    def servers(self, model: str = "") -> list[TritonServer]:
        return list(map(_server, self._pool.backends(model)))

    async def ask(self, method: str, model: str, version: str) -> Any:
        """The first answer."""
        refusal = None
        for server in self.servers(model):
            try:
                return await server.ask(method, timeout_s=_TIMEOUT_S, name=model, version=version)
            except ServerError as error:
                refusal = refusal if error.code in _UNANSWERED else error
        raise refusal or self._pool.unavailable()

    async def ask_all(self, method: str, model: str, version: str) -> list[Any]:
        """Every answer; an error only if there is none."""
        asks = (one.ask(method, timeout_s=_TIMEOUT_S, name=model, version=version) for one in self.servers(model))
        results = await asyncio.gather(*asks, return_exceptions=True)
        if answers := [result for result in results if isinstance(result, Message)]:
            return answers
        refusals = (one for one in results if isinstance(one, ServerError) and one.code not in _UNANSWERED)
        raise next(refusals, self._pool.unavailable())

    async def signature(self, model: str, is_adapter: bool) -> Signature:
        """Only a model's first request waits for it. A router's adapters all have the same one."""
        known = self._known["" if is_adapter else model]

        async def read() -> Signature:
            known.asked_s = time.monotonic()
            known.signature = Signature((await self.ask("ModelConfig", model, "")).config)
            return known.signature

        async def refresh() -> None:
            with suppress(RequestError):
                await read()

        async with known.lock:
            if known.signature and time.monotonic() - known.asked_s > _FRESH_S:
                known.asked_s = time.monotonic()
                self._pool.tasks.spawn(refresh())
            return known.signature or await read()

    async def statistics(self, model: str, version: str) -> list[pb.ModelStatistics]:
        total = pb.ModelStatisticsResponse()
        for answer in await self.ask_all("ModelStatistics", model, version):
            _add(total, answer)
        return list(total.model_stats)

    def index(self) -> Iterable[pb.RepositoryIndexResponse.ModelIndex]:
        """A version is ready if it is on any server that is."""
        merged: dict[tuple[str, str], Any] = {}
        for worker in self._pool.workers.values():
            for entry in _server(worker.backend).index if worker.backend else ():
                if entry.state == "READY" and worker.state != "ready":
                    state = {"state": "UNAVAILABLE", "reason": "no server that has it is ready"}
                    entry = pb.RepositoryIndexResponse.ModelIndex(name=entry.name, version=entry.version, **state)
                if entry.state == "READY" or (entry.name, entry.version) not in merged:
                    merged[entry.name, entry.version] = entry
        versioned = {name for name, version in merged if version}
        return (entry for (name, version), entry in merged.items() if version or name not in versioned)


def _server(backend: Any) -> TritonServer:
    return cast(TritonServer, backend.health)


def _add(total: Any, part: Any) -> None:
    for descriptor, value in part.ListFields():
        name, mine = descriptor.name, getattr(total, descriptor.name)
        if name in _IDENTITY:
            setattr(total, name, value)
        elif isinstance(value, int):
            setattr(total, name, max(mine, value) if name == "last_inference" else mine + value)
        elif isinstance(value, Message):
            mine.SetInParent()
            _add(mine, value)
        elif descriptor.message_type.GetOptions().map_entry:
            for key in value:
                _add(mine[key], value[key])
        else:
            entries = {_identity(entry): entry for entry in mine}
            for entry in value:
                _add(entries.get(_identity(entry)) or mine.add(), entry)


def _identity(entry: Any) -> tuple[object, ...]:
    return tuple(getattr(entry, name, None) for name in _IDENTITY)

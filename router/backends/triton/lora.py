"""A server's adapter cache, which it does not report: what it probably holds, and the weights for when it does not."""

import asyncio
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from tritonclient.grpc import service_pb2 as pb

from router.adapters.adapter import Adapter
from router.adapters.catalogue import Catalogue
from router.tensors import DTYPES, Array, add_input

_REMEMBERED = 4096
_KEEP_S = 10.0
_MOST_KEPT = 4
_RETRY_S = 0.5

# By content, so every server of every model can share them.
_encoded: dict[tuple[str, tuple[int, ...]], "asyncio.Task[bytes]"] = {}


class LoraCache:
    def __init__(self, catalogue: Catalogue, slots: int | None) -> None:
        self._catalogue = catalogue
        self._slots = slots or _REMEMBERED
        self._sent: OrderedDict[str, None] = OrderedDict()  # the latest last
        self._in_use: Counter[str] = Counter()
        self._freed = asyncio.Event()
        self._crowded_out = 0

    @property
    def in_use(self) -> bool:
        return bool(self._in_use)

    def note_use(self, adapter: Adapter) -> bool:
        """Whether the server was given it before. It is taken to have it from now, so a burst sends it once."""
        known = adapter.key in self._sent
        self._sent[adapter.key] = self._sent.pop(adapter.key, None)
        if len(self._sent) > self._slots:
            self._sent.popitem(last=False)
        return known

    @contextmanager
    def using(self, adapter: Adapter) -> Iterator[None]:
        self._in_use[adapter.key] += 1
        try:
            yield
        finally:
            self._in_use[adapter.key] -= 1
            if not self._in_use[adapter.key]:
                del self._in_use[adapter.key]

    def ended(self, adapter: Adapter) -> None:
        if adapter.key not in self._in_use:
            self._freed.set()
            self._freed = asyncio.Event()

    async def wait_for_slot(self) -> None:
        self._crowded_out += 1
        try:
            with suppress(asyncio.TimeoutError):  # others may use the server too
                await asyncio.wait_for(self._freed.wait(), _RETRY_S * (10 if self._in_use else 1))
        finally:
            self._crowded_out -= 1

    async def give_way(self) -> None:
        """Or new requests for the adapters that are in the cache could keep another out for ever."""
        while self._crowded_out and self._in_use:
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._freed.wait(), _RETRY_S)

    async def weights(self, adapter: Adapter, batch: tuple[int, ...]) -> bytes:
        """To append to a request, as protobuf merges messages. Kept briefly, since other servers soon need them."""
        key = adapter.key, batch
        if (task := _encoded.get(key)) is None:
            self._catalogue.hold(adapter)
            task = _encoded[key] = asyncio.create_task(self._convert(adapter, batch))

            def done(task: "asyncio.Task[bytes]") -> None:
                self._catalogue.release(adapter)
                failed = task.cancelled() or task.exception()
                task.get_loop().call_later(0 if failed else _KEEP_S, _encoded.pop, key, None)

            task.add_done_callback(done)
            if len(_encoded) > _MOST_KEPT:
                del _encoded[next(iter(_encoded))]
        return await asyncio.shield(task)

    async def _convert(self, adapter: Adapter, batch: tuple[int, ...]) -> bytes:
        return await asyncio.to_thread(_encode, *await self._catalogue.triton_tensors(adapter), batch)


def _encode(weights: Array, config: Array, batch: tuple[int, ...]) -> bytes:
    request = pb.ModelInferRequest()
    for name, values in (("lora_weights", weights), ("lora_config", config.astype("int32"))):
        datatype = next(datatype for datatype, dtype in DTYPES.items() if dtype == values.dtype)
        shape = batch + values.shape
        add_input(request, name, datatype, shape, np.broadcast_to(values, shape).tobytes())
    return bytes(request.SerializeToString())

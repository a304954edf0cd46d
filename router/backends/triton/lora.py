"""A server's adapter cache, which it does not report: what it probably holds, and the weights for when it does not."""

import asyncio
import io
import math
from collections import Counter, OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from google.protobuf.wrappers_pb2 import UInt64Value
from tritonclient.grpc import service_pb2 as pb

from router.adapters.catalogue import Catalogue
from router.core.adapter import Adapter
from router.core.errors import invalid
from router.protocols.tensors import DTYPES, Array, add_input
from router.transport.grpc_channel import MOST_MESSAGE_BYTES

_REMEMBERED = 4096
_KEEP_S = 10.0
_MOST_KEPT = 4
_RETRY_S = 0.5
_RAW_INPUT_TAG = bytes([pb.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER << 3 | 2])  # 2: a length follows

# By content, so every server of every model can share them.
_converted: dict[str, asyncio.Task[tuple[Array, Array]]] = {}


class LoraCache:
    def __init__(self, catalogue: Catalogue, slots: int | None) -> None:
        self._catalogue = catalogue
        self._slots = slots or _REMEMBERED
        self._sent: OrderedDict[str, None] = OrderedDict()  # the latest last
        self.in_use: Counter[str] = Counter()
        self._freed = asyncio.Event()
        self._crowded_out = 0

    def note_use(self, adapter: Adapter) -> bool:
        """Whether the server was given it before. It is taken to have it from now, so a burst sends it once."""
        known = adapter.key in self._sent
        self._sent[adapter.key] = self._sent.pop(adapter.key, None)
        if len(self._sent) > self._slots:
            self._sent.popitem(last=False)
        return known

    @contextmanager
    def using(self, adapter: Adapter) -> Iterator[None]:
        self.in_use[adapter.key] += 1
        try:
            yield
        except asyncio.CancelledError:  # as at a stop string
            asyncio.get_running_loop().call_soon(self.ended, adapter)
            raise
        finally:
            self.in_use[adapter.key] -= 1
            if not self.in_use[adapter.key]:
                del self.in_use[adapter.key]

    def ended(self, adapter: Adapter) -> None:
        if adapter.key not in self.in_use:
            self._freed.set()
            self._freed = asyncio.Event()

    async def wait_for_slot(self) -> None:
        self._crowded_out += 1
        try:
            with suppress(TimeoutError):  # others may use the server too
                await asyncio.wait_for(self._freed.wait(), _RETRY_S * (10 if self.in_use else 1))
        finally:
            self._crowded_out -= 1

    async def give_way(self) -> None:
        """Or new requests for the adapters that are in the cache could keep another out for ever."""
        while self._crowded_out and self.in_use:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._freed.wait(), _RETRY_S)

    async def attach(self, message: bytes, adapter: Adapter, batch: tuple[int, ...]) -> bytes:
        return await asyncio.to_thread(with_weights, message, *await self._tensors(adapter), batch)

    async def _tensors(self, adapter: Adapter) -> tuple[Array, Array]:
        """Kept briefly, since other servers soon need them."""
        if (task := _converted.get(key := adapter.key)) is None:
            self._catalogue.hold(adapter)
            task = _converted[key] = asyncio.create_task(self._catalogue.triton_tensors(adapter))

            def done(task: asyncio.Task[tuple[Array, Array]]) -> None:
                self._catalogue.release(adapter)
                failed = task.cancelled() or task.exception()
                task.get_loop().call_later(0 if failed else _KEEP_S, _converted.pop, key, None)

            task.add_done_callback(done)
            if len(_converted) > _MOST_KEPT:
                del _converted[next(iter(_converted))]
        return await asyncio.shield(task)


def with_weights(message: bytes, weights: Array, config: Array, batch: tuple[int, ...]) -> bytes:
    """Appends them to a request, as protobuf merges messages.

    Protobuf would copy the weights twice with the interpreter locked, and stall every stream. NumPy unlocks it.
    """
    rows, more = math.prod(batch), pb.ModelInferRequest()
    add_input(more, "lora_config", "INT32", batch + config.shape, config.astype("int32").tobytes() * rows)
    datatype = next(datatype for datatype, dtype in DTYPES.items() if dtype == weights.dtype)
    more.inputs.add(name="lora_weights", datatype=datatype, shape=batch + weights.shape)
    size = rows * weights.nbytes
    length = UInt64Value(value=size).SerializeToString()[1:]
    head = message + more.SerializeToString() + _RAW_INPUT_TAG + length
    if len(head) + size > MOST_MESSAGE_BYTES:
        raise invalid(f"with the adapter's weights in each of {rows} rows, the request is over 2 GiB; send fewer rows")
    whole = io.BytesIO(bytes(len(head) + size))  # the one way to fill a `bytes` in place
    whole.write(head)
    np.frombuffer(whole.getbuffer(), "uint8", offset=len(head)).reshape(rows, -1)[:] = weights.ravel().view("uint8")
    return whole.getvalue()

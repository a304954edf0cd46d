"""Which server holds the state of each of Triton's sequences, and the order of their requests."""

import asyncio
import secrets
import time
from collections import OrderedDict
from dataclasses import dataclass, field

from tritonclient.grpc import service_pb2 as pb

from router.config.schema import Queue
from router.core.errors import Code, RequestError, invalid
from router.dispatch.live import LiveRequest

_MOST = 100_000
_MOST_ID_LENGTH = 1024
_LEAST_IDLE_S = 600.0
_ARRIVAL_S = 1.0

Key = tuple[str, str, int | str]  # the tenant, the model and the client's id


@dataclass(slots=True)
class _Sequence:
    upstream_id: int | str
    worker: str | None = None
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)  # first come, first served
    steps: int = 0  # that have not ended
    expires_s: float = 0.0


class Sequences:
    def __init__(self) -> None:
        self.table: OrderedDict[Key, _Sequence] = OrderedDict()
        self.waiting = self.waiting_bytes = 0

    def step(self, tenant: str, model: str, request: pb.ModelInferRequest) -> Step | None:
        if "sequence_id" not in request.parameters:
            return None
        given = request.parameters["sequence_id"]
        if not (client_id := given.int64_param or given.string_param or given.uint64_param):
            return None
        if len(given.string_param) > _MOST_ID_LENGTH:
            raise invalid(f"'sequence_id' is over the limit of {_MOST_ID_LENGTH} characters")
        self._drop_idle()
        if (key := (tenant, model, client_id)) not in self.table:
            if len(self.table) >= _MOST:
                raise RequestError(Code.RESOURCE_EXHAUSTED, f"{_MOST} sequences are open; end some with sequence_end")
            self.table[key] = _Sequence(_private_id(client_id) if tenant else client_id)
        return Step(self, key, request)

    def _drop_idle(self) -> None:
        """Each request looks at two more entries, which is faster than the table can grow."""
        for _ in range(min(2, len(self.table))):
            key, oldest = next(iter(self.table.items()))
            if oldest.steps or oldest.expires_s > time.monotonic():
                self.table.move_to_end(key)
            else:
                del self.table[key]


class Step:
    """One request of a sequence. Separate calls can overtake each other, so it waits until the last has arrived."""

    def __init__(self, sequences: Sequences, key: Key, request: pb.ModelInferRequest) -> None:
        self._sequences, self._key, self._sequence = sequences, key, sequences.table[key]
        self._sequence.steps += 1
        self.client_id, self.upstream_id = key[2], self._sequence.upstream_id
        self.starts, self._ends = (
            name in request.parameters and request.parameters[name].bool_param
            for name in ("sequence_start", "sequence_end")
        )
        self.idle_s = 0.0
        self._size_bytes = request.ByteSize()
        self._live: LiveRequest | None = None
        self._locked = False
        self._timer: asyncio.TimerHandle | None = None

    async def wait(self, queue: Queue) -> str | None:
        """Returns the sequence's worker, if it has one yet."""
        sequences = self._sequences
        if self._sequence.lock.locked() and (
            sequences.waiting >= queue.max_requests or sequences.waiting_bytes > queue.max_mib * 2**20
        ):
            raise RequestError(Code.RESOURCE_EXHAUSTED, "too many requests of sequences are waiting; try again later")
        sequences.waiting += 1
        sequences.waiting_bytes += self._size_bytes
        try:
            self._locked = await self._sequence.lock.acquire()
        finally:
            sequences.waiting -= 1
            sequences.waiting_bytes -= self._size_bytes
        return self._sequence.worker

    def submitted(self, live: LiveRequest, decoupled: bool) -> None:
        self._live = live
        if decoupled:  # it may say nothing until it has more of the sequence
            self._pass_on_in_time()

    def arrived(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._locked:
            self._locked = False
            if self._live and self._live.workers:
                self._sequence.worker = self._live.workers[-1]
            self._sequence.lock.release()

    def end(self) -> None:
        self.arrived()
        sequence = self._sequence
        sequence.steps -= 1
        sequence.expires_s = time.monotonic() + max(_LEAST_IDLE_S, 2 * self.idle_s)
        error = self._live.error if self._live else True
        if not sequence.steps and ((self._ends and not error) or sequence.worker is None):
            del self._sequences.table[self._key]

    def _pass_on_in_time(self) -> None:
        if self._live and self._live.leased_s and time.monotonic() - self._live.leased_s >= _ARRIVAL_S:
            return self.arrived()
        self._timer = asyncio.get_running_loop().call_later(_ARRIVAL_S / 4, self._pass_on_in_time)


def _private_id(client_id: int | str) -> int | str:
    """One tenant must not reach another's state by choosing its id. It fits every type that a model can ask for."""
    return secrets.token_hex(16) if isinstance(client_id, str) else 2**30 + secrets.randbits(30)

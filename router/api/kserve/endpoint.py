"""The KServe API, whatever carries it."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial

from tritonclient.grpc import service_pb2 as pb

from router import __version__
from router.api.access import Client, Gate
from router.api.kserve.base import Inference, Running, unknown_model
from router.api.kserve.generate import GenerateModel
from router.api.kserve.passthrough import PassthroughModel
from router.api.kserve.reply import WORKER, Reply
from router.core.errors import Code, RequestError, for_client, invalid, quote
from router.core.request import Caller
from router.dispatch.pool import Pool
from router.dispatch.service import Target

# Made anew for each call. Its `start` and `stop` either raise, or send the responses to the reply and then end it.
# They may be cancelled until they return, so they wait for nothing after submitting.
KServeModel = GenerateModel | PassthroughModel

SERVER_METADATA = pb.ServerMetadataResponse(
    name="trtllm-router",
    version=__version__,
    extensions=["model_repository", "model_configuration", "binary_tensor_data", "parameters", "statistics"],
)


def not_offered(call: str) -> RequestError:
    message = f"{call} reads or changes one server's own state, so the router does not offer it; call the server itself"
    return RequestError(Code.UNIMPLEMENTED, message)


class Endpoint:
    def __init__(self, gate: Gate) -> None:
        self.gate = gate
        self._by_id: dict[tuple[str, str], dict[Call, None]] = {}  # ids need not be unique; the latest is last

    def model(self, client: Client, name: str) -> tuple[KServeModel, Target]:
        if (target := client.find(name, "triton")) is None:
            # Servers that have never answered may be the ones that have it.
            unheard = (pool for pool in client.pools() if not (pool.encoder or pool.ready))
            raise next((pool.unavailable() for pool in unheard), unknown_model(name))
        return _model(target.pool, client), target

    async def ready(self, client: Client, name: str, version: str) -> bool:
        if client.service.closed or (target := client.find(name, "triton")) is None:
            return False
        return await _model(target.pool, client).ready(name, version)

    async def statistics(self, client: Client, name: str, version: str) -> pb.ModelStatisticsResponse:
        if name and client.find(name, "triton") is None:
            raise invalid(f"requested model {quote(name)} is not available")
        models = [self.model(client, name)[0]] if name else [_model(pool, client) for pool in client.pools()]
        return pb.ModelStatisticsResponse(
            model_stats=[one for m in models for one in await m.statistics(name, version)]
        )

    async def index(self, client: Client, only_ready: bool) -> pb.RepositoryIndexResponse:
        entries = [entry for pool in client.pools() for entry in await _model(pool, client).index()]
        return pb.RepositoryIndexResponse(models=[one for one in entries if one.state == "READY" or not only_ready])

    def call(self, request: pb.ModelInferRequest, reply: Reply, origin: Origin) -> Call:
        """Every outcome goes to the reply. The caller closes the Call when the reply ends or the client leaves."""
        call = Call(origin)
        try:
            client = self.gate.client(origin.headers)
            model, target = self.model(client, request.model_name)
            if _asks_to_stop(request):
                inference = Inference(request, target, client, Caller(tenant=client.tenant), reply)
                stop = partial(_stop, model, inference, self._find(client, request.id, origin))
                call.task = asyncio.create_task(self._start(call, reply, stop))
                return call
            left_s, asked_s = origin.time_left_s(), (_count(request, "timeout") or math.inf) / 1e6
            timeout_s = asked_s if left_s is None else min(left_s, asked_s)
            caller = client.caller(request.id, _count(request, "priority"), timeout_s)
            if WORKER in request.parameters:
                caller.worker = request.parameters[WORKER].string_param
            call.request_id = caller.request_id
            start = partial(model.start, Inference(request, target, client, caller, reply))
            call.task = asyncio.create_task(self._start(call, reply, start))
            if request.id:
                self._register((client.tenant, request.id), call)
        except RequestError as error:
            self.gate.refused(error)
            reply.end(error)
        return call

    async def _start(self, call: Call, reply: Reply, start: Callable[[], Awaitable[Running | None]]) -> None:
        try:
            call.running = await start()
        except Exception as error:
            self.gate.refused(refusal := for_client(error))
            reply.end(refusal)

    def _register(self, key: tuple[str, str], call: Call) -> None:
        def forget() -> None:
            del self._by_id[key][call]
            if not self._by_id[key]:
                del self._by_id[key]

        self._by_id.setdefault(key, {})[call] = None
        call.on_close = forget

    def _find(self, client: Client, request_id: str, origin: Origin) -> Call | None:
        """As on Triton, a stop may come on any connection. But clients often count from 1, so its own comes first."""
        calls = reversed(self._by_id.get((client.tenant, request_id), {}))
        return max(calls, key=lambda call: (call.origin is origin, call.origin.peer == origin.peer), default=None)


async def _stop(model: KServeModel, inference: Inference, victim: Call | None) -> Running | None:
    if victim and victim.task:
        await asyncio.wait([victim.task])
    return await model.stop(inference, victim.running if victim else None)


def _model(pool: Pool, client: Client) -> KServeModel:
    return PassthroughModel(pool, client) if pool.plan.engine == "triton" else GenerateModel(pool, client)


@dataclass(eq=False, slots=True)
class Origin:
    """The HTTP request, gRPC call or gRPC stream that a request came in."""

    headers: Mapping[str, str]
    peer: object  # equal for calls on one connection
    time_left_s: Callable[[], float | None] = lambda: None


class Call:
    __slots__ = ("on_close", "origin", "request_id", "running", "task")

    def __init__(self, origin: Origin) -> None:
        self.origin = origin
        self.request_id = ""
        self.task: asyncio.Task[None] | None = None
        self.running: Running | None = None
        self.on_close: Callable[[], None] | None = None

    def close(self) -> None:
        if self.task and self.task is not asyncio.current_task():
            self.task.cancel()
        if self.running:
            self.running.cancel()
        if self.on_close:
            self.on_close()
        self.running = self.on_close = None


def _asks_to_stop(request: pb.ModelInferRequest) -> bool:
    """Its other inputs are filler, so this is read before any is checked. A server reads only the first value."""
    for index, tensor in enumerate(request.inputs):
        if tensor.name == "stop" and tensor.datatype == "BOOL":
            raws = request.raw_input_contents
            return any((raws[index] if index < len(raws) else tensor.contents.bool_contents)[:1])
    return False


def _count(request: pb.ModelInferRequest, name: str) -> int:
    if name not in request.parameters:
        return 0
    parameter = request.parameters[name]
    if parameter.WhichOneof("parameter_choice") not in ("int64_param", "uint64_param") or parameter.int64_param < 0:
        raise invalid(f"the parameter '{name}' must be a whole number, 0 or above")
    return int(parameter.int64_param or parameter.uint64_param)

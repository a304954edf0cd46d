"""Triton's gRPC service. Each message of a stream is a request of its own, and is routed on its own."""

import asyncio
from functools import partial
from typing import Any

from google.protobuf import any_pb2
from tritonclient.grpc import service_pb2 as pb

from router.api.kserve.endpoint import SERVER_METADATA, Call, Endpoint, Origin, not_offered
from router.api.kserve.order import Line
from router.api.kserve.reply import FINAL, Reply
from router.core.errors import RequestError
from router.protocols.tensors import pack_text
from router.protocols.triton import STATUS_HEADER, ServerError
from router.rpc import server as rpc
from router.transport.outbox import Outbox, Template

_MOST_STARTING_BYTES, _CALL_BYTES = 64 << 20, 8 << 10

SERVICE = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]


class GrpcApi:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint

    def methods(self) -> dict[str, rpc.Handler]:
        return {f"/{SERVICE.full_name}/{method.name}": partial(self._serve, method) for method in SERVICE.methods}

    async def _serve(self, method: Any, context: rpc.Call) -> None:
        origin = Origin(context.metadata, context.peer, context.time_left_s)
        try:
            if method.name == "ModelStreamInfer":
                return await _Stream(self._endpoint, context, origin).run()
            request = await context.request(getattr(pb, method.input_type.name))
            if method.name == "ModelInfer":
                context.send(await self._infer(request, origin))
            else:
                context.send((await self._describe(method.name, request, origin)).SerializeToString())
        except RequestError as error:
            self._endpoint.gate.refused(error)
            raise

    async def _describe(self, method: str, request: Any, origin: Origin) -> Any:
        endpoint = self._endpoint
        match method:
            case "ServerLive":
                return pb.ServerLiveResponse(live=True)
            case "ServerReady":
                return pb.ServerReadyResponse(ready=endpoint.gate.service.ready)
        client = endpoint.gate.client(origin.headers)
        match method:
            case "ServerMetadata":
                return SERVER_METADATA
            case "ModelReady":
                return pb.ModelReadyResponse(ready=await endpoint.ready(client, request.name, request.version))
            case "ModelMetadata":
                return await endpoint.model(client, request.name)[0].metadata(request.name, request.version)
            case "ModelConfig":
                return await endpoint.model(client, request.name)[0].config(request.name, request.version)
            case "ModelStatistics":
                return await endpoint.statistics(client, request.name, request.version)
            case "RepositoryIndex":
                return await endpoint.index(client, request.ready)
        raise not_offered(method)

    async def _infer(self, request: pb.ModelInferRequest, origin: Origin) -> bytes:
        reply = _UnaryReply(Outbox())
        call = self._endpoint.call(request, reply, origin)
        try:
            return await reply.outbox.next() or b""
        finally:
            call.close()


class _Stream:
    def __init__(self, endpoint: Endpoint, context: rpc.Call, origin: Origin) -> None:
        self.outbox = Outbox()
        self.line = Line()
        self._origin = origin
        self._calls: dict[Reply, Call] = {}
        self._endpoint = endpoint
        self._context = context
        self._reading = True
        self._starting: dict[asyncio.Task[None], int] = {}
        self._starting_bytes = 0
        self._errors_end_it = origin.headers.get(STATUS_HEADER) == "true"

    async def run(self) -> None:
        self._endpoint.gate.client(self._origin.headers)
        reader = asyncio.create_task(self._read())
        try:
            while (message := await self.outbox.next()) is not None:
                await self._context.write(message)
        finally:
            reader.cancel()
            for call in list(self._calls.values()):
                call.close()

    async def _read(self) -> None:
        try:
            while (message := await self._context.read()) is not None:
                self._begin(message)
                del message  # or an idle stream would keep its last request in memory
                await self._room_to_start()
                await self.line.room()
                await self.outbox.room()
        except RequestError as error:
            self.outbox.close(error)
        self._reading = False
        self._close_if_done()

    def end(self, reply: "_StreamReply", error: RequestError | None) -> None:
        response = error.response if isinstance(error, ServerError) else None  # as a server's own stream had it
        if error and self._errors_end_it and response is None:
            self.outbox.close(error)
        elif error:
            if response is None:
                response = pb.ModelInferResponse(
                    model_name=reply.model, id=reply.id, parameters={FINAL: {"bool_param": True}}
                )
            self.outbox.put(
                pb.ModelStreamInferResponse(error_message=error.message, infer_response=response).SerializeToString()
            )
        reply.ended = True
        if call := self._calls.pop(reply, None):
            call.close()
        self._close_if_done()

    def _begin(self, message: bytes) -> None:
        try:
            request = rpc.parse(pb.ModelInferRequest, message)
        except RequestError as error:
            self._endpoint.gate.refused(error)
            return self.end(_StreamReply(self, pb.ModelInferRequest()), error)
        reply = _StreamReply(self, request)
        call = self._endpoint.call(request, reply, self._origin)
        if not reply.ended:
            self._calls[reply] = call
        if call.task:
            self._starting[call.task] = len(message) + _CALL_BYTES
            self._starting_bytes += self._starting[call.task]
            call.task.add_done_callback(self._started)

    def _started(self, task: "asyncio.Task[None]") -> None:
        self._starting_bytes -= self._starting.pop(task)

    async def _room_to_start(self) -> None:
        """Requests that are still being tokenised, or wait for an adapter, are in no queue yet."""
        while self._starting_bytes > _MOST_STARTING_BYTES:
            await asyncio.wait(self._starting, return_when=asyncio.FIRST_COMPLETED)

    def _close_if_done(self) -> None:
        if not self._reading and not self._calls:
            self.outbox.close()


class _UnaryReply(Reply):
    route, single = "ModelInfer", True

    def encode(self, response: pb.ModelInferResponse) -> bytes:
        if FINAL in response.parameters:
            del response.parameters[FINAL]
        return bytes(response.SerializeToString())


class _StreamReply(Reply):
    route, single = "ModelStreamInfer", False

    def __init__(self, stream: _Stream, request: pb.ModelInferRequest) -> None:
        super().__init__(stream.outbox)
        self.model, self.id = request.model_name, request.id
        self.line = stream.line
        self.ended = False
        self._stream = stream

    def encode(self, response: pb.ModelInferResponse) -> bytes:
        return bytes(pb.ModelStreamInferResponse(infer_response=response).SerializeToString())

    def encode_streamed(self, message: pb.ModelStreamInferResponse) -> bytes:
        return bytes(message.SerializeToString())

    def template(self, response: pb.ModelInferResponse) -> Template:
        # Bytes and not a message, whose arena would grow with every string that is put in it.
        others = list(response.raw_output_contents[1:])
        del response.raw_output_contents[:]
        head = response.SerializeToString()

        def wrap(text: bytes) -> bytes:
            tail = pb.ModelInferResponse(raw_output_contents=[text, *others]).SerializeToString()
            # Fields may be laid end to end. `Any` has bytes where ModelStreamInferResponse has the response: field 2.
            return any_pb2.Any(value=head + tail).SerializeToString()

        return wrap, pack_text

    def end(self, error: RequestError | None) -> None:
        self._stream.end(self, error)

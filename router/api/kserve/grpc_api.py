"""Triton's gRPC service. Each message of a stream is a request of its own, and is routed on its own."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

import grpc
from google.protobuf import any_pb2
from google.protobuf.message import DecodeError
from tritonclient.grpc import service_pb2 as pb

from router.api.access import Client
from router.api.kserve.endpoint import SERVER_METADATA, Call, Endpoint, Origin, not_offered
from router.api.kserve.order import Line
from router.api.kserve.reply import FINAL, Reply
from router.core.errors import RequestError, invalid
from router.protocols.tensors import pack_text
from router.protocols.triton import STATUS_HEADER, ServerError
from router.transport.outbox import Outbox, Template
from router.transport.web import after_copying

Context = grpc.aio.ServicerContext[Any, Any]

_MOST_STARTING_BYTES, _CALL_BYTES = 64 << 20, 8 << 10

SERVICE = pb.DESCRIPTOR.services_by_name["GRPCInferenceService"]


class GrpcApi:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint

    def handler(self) -> grpc.GenericRpcHandler:
        """Messages pass as bytes, so that one which cannot be parsed fails alone, and a response is encoded once."""
        handlers: dict[str, Any] = {
            method.name: grpc.unary_unary_rpc_method_handler(partial(self._unary, method)) for method in SERVICE.methods
        }
        handlers["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(self._stream)
        return grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)

    async def _unary(self, method: Any, message: bytes, context: Context) -> bytes:
        try:
            request = _parse(getattr(pb, method.input_type.name), await after_copying(message))
            if method.name == "ModelInfer":
                return await self._infer(request, context)
            response = await self._describe(method.name, request, lambda: self._endpoint.gate.client(_headers(context)))
            return bytes(response.SerializeToString())
        except RequestError as error:
            self._endpoint.gate.refused(error)
            await context.abort(grpc.StatusCode[error.code.name], error.message[:2000])

    async def _describe(self, method: str, request: Any, admit: Callable[[], Client]) -> Any:
        endpoint = self._endpoint
        match method:
            case "ServerLive":
                return pb.ServerLiveResponse(live=True)
            case "ServerReady":
                return pb.ServerReadyResponse(ready=endpoint.gate.service.ready)
        client = admit()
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

    async def _infer(self, request: pb.ModelInferRequest, context: Context) -> bytes:
        reply = _UnaryReply(Outbox())
        call = self._endpoint.call(request, reply, _origin(context))
        try:
            return await reply.outbox.next() or b""
        finally:
            call.close()

    async def _stream(self, _: object, context: Context) -> None:
        stream = _Stream(self._endpoint, context)
        reader = asyncio.create_task(stream.read())
        try:
            self._endpoint.gate.client(stream.origin.headers)
            while (message := await stream.outbox.next()) is not None:
                await context.write(message)
        except RequestError as error:
            self._endpoint.gate.refused(error)
            await context.abort(grpc.StatusCode[error.code.name], error.message[:2000])
        finally:
            reader.cancel()
            for call in list(stream.calls.values()):
                call.close()


class _Stream:
    def __init__(self, endpoint: Endpoint, context: Context) -> None:
        self.outbox = Outbox()
        self.line = Line()
        self.origin = _origin(context)
        self.calls: dict[Reply, Call] = {}
        self._endpoint = endpoint
        self._context = context
        self._reading = True
        self._starting: dict[asyncio.Task[None], int] = {}
        self._starting_bytes = 0
        self._errors_end_it = self.origin.headers.get(STATUS_HEADER) == "true"

    async def read(self) -> None:
        try:
            while (message := await self._context.read()) is not grpc.aio.EOF:
                self._begin(await after_copying(message))
                del message  # or an idle stream would keep its last request in memory
                await self._room_to_start()
                await self.line.room()
                await self.outbox.room()
        except RequestError as error:
            self.outbox.close(error)
        self._reading = False
        self._close_if_done()

    def end(self, reply: _StreamReply, error: RequestError | None) -> None:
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
        if call := self.calls.pop(reply, None):
            call.close()
        self._close_if_done()

    def _begin(self, message: bytes) -> None:
        try:
            request = _parse(pb.ModelInferRequest, message)
        except RequestError as error:
            self._endpoint.gate.refused(error)
            return self.end(_StreamReply(self, pb.ModelInferRequest()), error)
        reply = _StreamReply(self, request)
        call = self._endpoint.call(request, reply, self.origin)
        if call.task:  # or it has been refused already
            self.calls[reply] = call
            self._starting[call.task] = len(message) + _CALL_BYTES
            self._starting_bytes += self._starting[call.task]
            call.task.add_done_callback(self._started)

    def _started(self, task: asyncio.Task[None]) -> None:
        self._starting_bytes -= self._starting.pop(task)

    async def _room_to_start(self) -> None:
        """Requests that are still being tokenised, or wait for an adapter, are in no queue yet."""
        while self._starting_bytes > _MOST_STARTING_BYTES:
            await asyncio.wait(self._starting, return_when=asyncio.FIRST_COMPLETED)

    def _close_if_done(self) -> None:
        if not self._reading and not self.calls:
            self.outbox.close()


class _UnaryReply(Reply):
    route, single = "ModelInfer", True

    def encode(self, response: pb.ModelInferResponse) -> bytes:
        response.parameters.pop(FINAL, None)
        return bytes(response.SerializeToString())


class _StreamReply(Reply):
    route, single = "ModelStreamInfer", False

    def __init__(self, stream: _Stream, request: pb.ModelInferRequest) -> None:
        super().__init__(stream.outbox)
        self.model, self.id = request.model_name, request.id
        self.line = stream.line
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


def _parse(kind: Any, message: bytes) -> Any:
    try:
        return kind.FromString(message)
    except DecodeError as error:
        raise invalid(f"the message is not a valid {kind.__name__}") from error


def _headers(context: Context) -> dict[str, Any]:
    return {entry[0]: entry[1] for entry in context.invocation_metadata() or ()}


def _origin(context: Context) -> Origin:
    return Origin(_headers(context), context.peer(), context.time_remaining)

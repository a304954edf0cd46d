"""Triton's HTTP routes: KServe v2 with binary tensors, `generate` and `generate_stream`."""

import re
from abc import abstractmethod

from tritonclient.grpc import service_pb2 as pb

from router.api.access import REQUEST_ID_HEADER, WORKER_HEADER, Client
from router.api.kserve import json_forms
from router.api.kserve.endpoint import SERVER_METADATA, Endpoint, Origin, not_offered
from router.api.kserve.json_forms import BinaryChoice, write_generate, write_message
from router.api.kserve.reply import WORKER, Reply
from router.core.errors import Code, RequestError, invalid, quote
from router.core.json import to_json
from router.transport.http_server import HttpRequest, Response
from router.transport.outbox import Outbox, Template
from router.transport.web import (
    EVENT_STREAM_HEADERS,
    MOST_BODY_BYTES,
    MOST_JSON_BYTES,
    check_method,
    error_response,
    event,
    event_template,
    json_response,
    parse_json,
    read_body,
    stream,
)

_HEADER_LENGTH = "Inference-Header-Content-Length"
_MODEL_PATH = re.compile(
    r"/v2/models/(?P<name>.+?)(/versions/(?P<version>[^/]+))?"
    r"(/(?P<action>generate_stream|generate|infer|ready|config|stats|trace/setting))?"
)
_SERVER_STATE = re.compile(
    r"/v2/(repository/models/.+|(system|cuda)sharedmemory/.+|(models/.+/)?trace/setting|logging)"
)


class HttpApi:
    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint

    async def handle(self, request: HttpRequest) -> Response | None:
        try:
            return await self._route(request)
        except RequestError as error:
            self._endpoint.gate.refused(error)
            return error_response(error)

    async def _route(self, request: HttpRequest) -> Response | None:
        endpoint, path = self._endpoint, request.path.rstrip("/")
        if path in ("/v2/health/live", "/v2/health/ready"):
            return Response(status=200 if path.endswith("live") or endpoint.gate.service.ready else 503)
        client = endpoint.gate.client(request.headers)
        if _SERVER_STATE.fullmatch(path):
            raise not_offered(quote(path))
        if path == "/v2":
            return json_response(write_message(SERVER_METADATA))
        if path == "/v2/repository/index":
            only_ready = parse_json(await read_body(request) or b"{}").get("ready", False)
            entries = map(write_message, (await endpoint.index(client, bool(only_ready))).models)
            return json_response([{key: value for key, value in entry.items() if value} for entry in entries])
        if path == "/v2/models/stats":
            return json_response(write_message(await endpoint.statistics(client, "", "")))
        if not (match := _MODEL_PATH.fullmatch(path)):
            raise RequestError(Code.NOT_FOUND, "Not Found")
        name, version, action = match["name"], match["version"] or "", match["action"]
        infers = action in ("generate_stream", "generate", "infer")
        check_method(request, "POST" if infers else "GET")
        if infers:
            return await self._infer(
                request, client, pb.ModelInferRequest(model_name=name, model_version=version), action
            )
        return await self._describe(client, name, version, action)

    async def _describe(self, client: Client, name: str, version: str, action: str | None) -> Response:
        if action == "ready":
            ready = await self._endpoint.ready(client, name, version)
            return Response() if ready else error_response(invalid("Model version not ready"))
        if action == "stats":
            return json_response(write_message(await self._endpoint.statistics(client, name, version)))
        model, _ = self._endpoint.model(client, name)
        message = (await model.config(name, version)).config if action else await model.metadata(name, version)
        return json_response(write_message(message))

    async def _infer(
        self, http: HttpRequest, client: Client, request: pb.ModelInferRequest, action: str
    ) -> Response | None:
        model, target = self._endpoint.model(client, request.model_name)
        reply: _HttpReply
        if action == "infer":
            reply = _InferReply(
                json_forms.read_infer(request, *await _split_body(http), any_length=target.pool.plan.engine == "triton")
            )
        else:
            types = await model.input_types(request.model_name, request.model_version)
            json_forms.read_generate(request, await read_body(http), types)
            reply = _GenerateReply() if action == "generate" else _EventsReply()
        call = self._endpoint.call(request, reply, Origin(http.headers, http.transport))
        request = None  # it may be large, and the answer long
        reply.headers[REQUEST_ID_HEADER] = call.request_id
        try:
            return await reply.respond(http)
        finally:
            call.close()


class _HttpReply(Reply):
    single = True

    def __init__(self) -> None:
        super().__init__(Outbox())
        self.headers = {"content-type": "application/json"}

    async def respond(self, http: HttpRequest) -> Response | None:
        return Response(await self.outbox.next() or b"", 200, self.headers.items())

    def encode(self, response: pb.ModelInferResponse) -> bytes:
        self.headers[WORKER_HEADER] = response.parameters[WORKER].string_param
        return self._body(response)

    @abstractmethod
    def _body(self, response: pb.ModelInferResponse) -> bytes: ...


class _InferReply(_HttpReply):
    route = "infer"

    def __init__(self, binary: BinaryChoice) -> None:
        super().__init__()
        self._binary = binary

    def _body(self, response: pb.ModelInferResponse) -> bytes:
        header, raws = json_forms.write_infer(response, self._binary)
        if raws:
            self.headers |= {_HEADER_LENGTH: str(len(header)), "content-type": "application/octet-stream"}
        return b"".join([header, *raws])


class _GenerateReply(_HttpReply):
    route = "generate"

    def _body(self, response: pb.ModelInferResponse) -> bytes:
        return to_json(write_generate(response))


class _EventsReply(_HttpReply):
    route, single = "generate_stream", False

    def _body(self, response: pb.ModelInferResponse) -> bytes:
        return event(write_generate(response))

    def template(self, response: pb.ModelInferResponse) -> Template:
        body, name = write_generate(response), response.outputs[0].name
        del body[name]
        return event_template(event(body | {name: ""}))

    async def respond(self, http: HttpRequest) -> Response | None:
        first = await self.outbox.next()
        headers = (self.headers | EVENT_STREAM_HEADERS).items()
        return await stream(http, headers, first, self.outbox, lambda error: event({"error": error.message}))


async def _split_body(http: HttpRequest) -> tuple[bytes, memoryview]:
    """The JSON, and the tensors' bytes after it."""
    length = http.headers.get(_HEADER_LENGTH.lower())
    body = await read_body(http, MOST_JSON_BYTES if length is None else MOST_BODY_BYTES)
    if length is None:
        return body, memoryview(b"")
    if not re.fullmatch("[0-9]{1,10}", length) or not 0 < int(length) <= min(len(body), MOST_JSON_BYTES):
        raise invalid(f"{_HEADER_LENGTH} is {quote(length)}; it must be the length of the JSON that starts the body")
    return body[: int(length)], memoryview(body)[int(length) :]

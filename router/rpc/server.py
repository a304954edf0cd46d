"""The server's end of gRPC. Each call runs its method's handler in a task, which is cancelled if the client leaves."""

import asyncio
import logging
import math
import re
import socket
import string
import time
from base64 import b64decode
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any
from urllib.parse import quote_from_bytes

import ngh2
from google.protobuf.message import DecodeError

from router.core.errors import Code, RequestError, invalid, quote
from router.rpc.connection import CONTENT_HEADERS, Connection, Stream, wake

log = logging.getLogger(__name__)

Handler = Callable[["Call"], Awaitable[None]]  # it raises RequestError to end the call with that status
Methods = Mapping[str, Handler]  # by path: /package.Service/Method

_RESPONSE_HEADERS = (b":status", b"200"), *CONTENT_HEADERS
_MOST_STREAMS = 100_000  # on one connection; it is the router's queue that refuses requests
_MOST_QUEUED_BYTES = 64 << 10
_MOST_ERROR_BYTES = 2000  # escaped, this fits the 8 KiB of headers that clients take by default
_UNESCAPED = " " + string.punctuation.replace("%", "")
_TIMEOUT = re.compile(r"([0-9]{1,9})([HMSmun])")
_UNITS_S = {"H": 3600, "M": 60, "S": 1, "m": 1e-3, "u": 1e-6, "n": 1e-9}


class Server:
    def __init__(self, methods: Methods, most_connections: int) -> None:
        self.methods, self.most_connections = methods, most_connections
        self.connections: set[_ServerConnection] = set()

    def accept(self) -> asyncio.Protocol:
        return _ServerConnection(self)

    async def stop(self, grace_s: float) -> None:
        for connection in self.connections:
            connection.go_away()
        end_s = time.monotonic() + grace_s
        while self.connections and time.monotonic() < end_s:
            await asyncio.sleep(0.01)
        for connection in list(self.connections):
            connection.close()


class Call(Stream):
    _connection: "_ServerConnection"

    def __init__(self, connection: "_ServerConnection", request: ngh2.RequestReceived) -> None:
        super().__init__(connection, request.stream_id)
        self.metadata: Mapping[str, Any] = {}  # text, but bytes where the name ends in -bin
        self.peer = connection.peer
        self._deadline: asyncio.TimerHandle | None = None
        self._answering = False
        self._task: asyncio.Task[None] | None = connection.loop.create_task(self._run(request.headers))
        if request.end_stream:
            self.end_received()

    def time_left_s(self) -> float:
        return self._deadline.when() - self._connection.loop.time() if self._deadline else math.inf

    async def request(self, kind: Any) -> Any:
        """The one message of a call whose client does not stream."""
        if (message := await self.read()) is None:
            raise invalid("the call ended without a request")
        return parse(kind, message)

    @property
    def full(self) -> bool:
        return self._connection.h2.queued_body_size(self._id) > _MOST_QUEUED_BYTES

    def send(self, message: bytes) -> None:
        try:
            if not self._answering:
                self._answering = True
                self._connection.h2.send_response(self._id, _RESPONSE_HEADERS)
            self._send(message)
        except ngh2.NGH2Error:  # the client has left, and the handler is about to be cancelled
            return
        self._connection.flush_soon()

    async def write(self, message: bytes) -> None:
        """Sends it, and waits while the client is behind."""
        self.send(message)
        if self.full:
            room = self._connection.waiting[self] = self._connection.loop.create_future()
            await room

    def cancel(self) -> None:
        if self._task:
            self._task.cancel()
        self._forget()

    async def _run(self, headers: tuple[tuple[bytes, bytes], ...]) -> None:
        try:
            path, timeout_s, self.metadata = _read_headers(headers)
            if timeout_s is not None:
                self._deadline = self._connection.loop.call_later(timeout_s, self._expire)
            if (handler := self._connection.server.methods.get(path)) is None:
                raise RequestError(Code.UNIMPLEMENTED, f"there is no gRPC method {quote(path)}")
            await handler(self)
            self._finish(None)
        except RequestError as error:
            self._finish(error)
        except Exception:
            log.exception("a gRPC call failed")
            self._finish(RequestError(Code.INTERNAL, "the router failed on this request; its log says why"))

    def _expire(self) -> None:
        task = self._task
        self._finish(RequestError(Code.DEADLINE_EXCEEDED, "the call's deadline has passed"))
        if task:
            task.cancel()

    def _finish(self, error: RequestError | None) -> None:
        status, h2 = _status(error) if error else [(b"grpc-status", b"0")], self._connection.h2
        with suppress(ngh2.NGH2Error):  # the client has left
            if self._answering:
                h2.send_trailers(self._id, status)
            else:
                h2.send_response(self._id, [*_RESPONSE_HEADERS, *status], end_stream=True)
        self._connection.flush_soon()
        self._forget()

    def _forget(self) -> None:
        self._task = None
        self._connection.streams.pop(self._id, None)
        self._connection.waiting.pop(self, None)
        if self._deadline:
            self._deadline.cancel()


class _ServerConnection(Connection[Call]):
    def __init__(self, server: Server) -> None:
        super().__init__(ngh2.Role.SERVER, {ngh2.Setting.MAX_CONCURRENT_STREAMS: _MOST_STREAMS})
        self.server = server
        self.peer: object = None
        self.waiting: dict[Call, asyncio.Future[None]] = {}  # for their client to take what is queued

    def connection_made(self, transport: Any) -> None:
        if len(self.server.connections) >= self.server.most_connections:
            transport.close()
            return
        super().connection_made(transport)
        self.peer = transport.get_extra_info("peername")
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.server.connections.add(self)

    def connection_lost(self, error: Exception | None) -> None:
        self.server.connections.discard(self)
        self.close()

    def flush(self) -> None:
        super().flush()
        if self.waiting:
            for call in [call for call in self.waiting if not call.full]:
                wake(self.waiting.pop(call))

    def handle(self, event: ngh2.Event) -> None:
        if isinstance(event, ngh2.RequestReceived):
            self.streams[event.stream_id] = Call(self, event)
        elif isinstance(event, ngh2.StreamClosed) and (call := self.streams.get(event.stream_id)):
            call.cancel()
        elif isinstance(event, ngh2.ConnectionClosed):
            self.close()

    def go_away(self) -> None:
        """Tells the client to start no more calls here. The connection closes when those that it has are over."""
        with suppress(ngh2.NGH2Error):
            self.h2.send_goaway()
        self.flush_soon()

    def close(self, reason: str = "") -> None:
        for call in list(self.streams.values()):
            call.cancel()
        if self.transport:
            self.transport.close()


def parse(kind: Any, message: bytes) -> Any:
    try:
        return kind.FromString(message)
    except DecodeError as error:
        raise invalid(f"the message is not a valid {kind.__name__}") from error


@lru_cache(64)  # a client's calls mostly have the same headers
def _read_headers(headers: tuple[tuple[bytes, bytes], ...]) -> tuple[str, float | None, Mapping[str, Any]]:
    """The path, the timeout and the caller's own metadata."""
    text = {name.decode(): value.decode("latin-1") for name, value in headers}
    timeout_s = None
    if timeout := text.get("grpc-timeout"):
        if not (match := _TIMEOUT.fullmatch(timeout)):
            raise invalid(f"the header grpc-timeout is {quote(timeout)}; it must be like 30S or 500m")
        timeout_s = int(match[1]) * _UNITS_S[match[2]]
    try:
        metadata = {
            name: b64decode(value + "==") if name.endswith("-bin") else value
            for name, value in text.items()
            if not (name.startswith((":", "grpc-")) or name in ("te", "content-type", "user-agent"))
        }
    except ValueError:
        raise invalid("a header whose name ends in -bin must be in base64") from None
    return text.get(":path", ""), timeout_s, metadata


def _status(error: RequestError) -> list[tuple[bytes, bytes]]:
    text = quote_from_bytes(
        error.message.encode(errors="replace")[:_MOST_ERROR_BYTES].decode(errors="ignore").encode(), _UNESCAPED
    )
    text = re.sub("^ | $", "%20", text)  # HTTP/2 forbids a space at either end of a header
    return [(b"grpc-status", b"%d" % error.code.value), (b"grpc-message", text.encode())]

"""The HTTP/1.1 server of the inference port. httptools does the parsing.

aiohttp's server takes more CPU for a request than NGINX's whole relay, and wakes a task for each event of a stream.
"""

import asyncio
import logging
import socket
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from http import HTTPStatus
from typing import Any, NamedTuple
from urllib.parse import unquote

import httptools

from router.core.passthrough import Headers

log = logging.getLogger(__name__)

_MOST_HEAD_BYTES = 64 << 10
_MOST_UNASKED_BYTES = 64 << 10  # of a body that the handler has not asked for, as its client may have no key
_MOST_PIPELINED = 16
_IDLE_S = 3630.0  # longer than any balancer in front keeps a connection, so that it is the one to close it
_LINGER_S = 10.0  # closing with unread input resets the connection, and the client would miss its answer
_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n" for status in HTTPStatus}
_REFUSAL = b"HTTP/1.1 %b\r\nretry-after: 1\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"


class Response(NamedTuple):
    body: bytes = b""
    status: int = 200
    headers: Iterable[tuple[str, str]] = ()


class HttpRequest:
    """A handler gets it as soon as its headers have come."""

    def __init__(self, connection: _Connection, method: str, target: str, headers: dict[str, str]) -> None:
        self.method = method
        path, _, self.query = target.partition("?")  # the query stays as it was sent
        self.path = unquote(path if path[:1] == "/" else "/" + "/".join(path.split("/")[3:]))  # a proxy sends a URL
        self.headers = headers  # by lower-case name; the values of a repeated one are joined by commas
        self.transport = connection.transport
        self.size_bytes = 0  # of its body so far
        self.keep_alive = self.is_http_1_1 = self.complete = self.begun = False
        self.edit_headers: Callable[[Headers], Headers] | None = None  # sees those of its response
        self._connection = connection
        self._chunks: list[bytes] = []
        self._most_bytes = _MOST_UNASKED_BYTES

    async def read(self, most_bytes: int) -> bytes | None:
        """Its body as it was sent, or None if that is longer than `most_bytes`."""
        self._most_bytes = most_bytes
        if not self.complete:
            if float(self.headers.get("content-length", 0)) > most_bytes:  # `int` refuses thousands of leading zeros
                return None
            if self.is_http_1_1 and self.headers.get("expect", "").lower() == "100-continue":
                await self.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            self._connection.regulate()
            while not (self.complete or self.overfull):
                await self._connection.change()
        chunks, self._chunks = self._chunks, []
        return None if self.overfull else b"".join(chunks)

    def add(self, chunk: bytes) -> None:
        if not self.begun:
            self._chunks.append(chunk)
            self.size_bytes += len(chunk)
            if self.overfull:
                self._connection.wake()

    @property
    def overfull(self) -> bool:
        return self.size_bytes > self._most_bytes

    def head(self, status: int, headers: Iterable[tuple[str, str]], length: int | None) -> bytes:
        """The start of its response, which is a stream if there is no `length`."""
        self.begun = True
        # After a 503, a balancer in front should give the retry to another router.
        self.keep_alive &= self.complete and status != 503 and (length is not None or self.is_http_1_1)
        lines = [_STATUS_LINES.get(status) or f"HTTP/1.1 {status} \r\n"]
        lines += map("%s: %s\r\n".__mod__, self.edit_headers(list(headers)) if self.edit_headers else headers)
        if not (self.keep_alive and self.is_http_1_1):
            lines.append("connection: keep-alive\r\n" if self.keep_alive else "connection: close\r\n")
        if length is not None:
            lines.append("\r\n" if status in (204, 304) else f"content-length: {length}\r\n\r\n")
        else:
            lines.append("transfer-encoding: chunked\r\n\r\n" if self.is_http_1_1 else "\r\n")
        return "".join(lines).encode(errors="surrogateescape")

    async def write(self, data: bytes) -> None:
        """Waits while the client is behind."""
        if not self.transport.is_closing():
            self.transport.write(data)
        while self._connection.behind:
            await self._connection.change()


# It is cancelled if its client leaves. One that has written a stream itself returns None.
Handler = Callable[[HttpRequest], Awaitable[Response | None]]


class HttpServer:
    def __init__(self, handler: Handler, most_connections: int) -> None:
        self.handler, self.most_connections = handler, most_connections
        self.connections: set[_Connection] = set()

    def accept(self) -> asyncio.Protocol:
        return _Connection(self) if len(self.connections) < self.most_connections else TurnAway()

    async def close(self, grace_s: float) -> None:
        """Handlers have `grace_s` to write what they still have."""
        if tasks := [connection.task for connection in self.connections if connection.task]:
            await asyncio.wait(tasks, timeout=grace_s)
        for connection in list(self.connections):
            connection.transport.close()


class TurnAway(asyncio.Protocol):
    def connection_made(self, transport: Any) -> None:
        transport.write(_REFUSAL % b"503 Too Many Connections")
        transport.close()


class _Connection(asyncio.Protocol):
    """Answers its requests in order."""

    def __init__(self, server: HttpServer) -> None:
        self.task: asyncio.Task[None] | None = None
        self.behind = False
        self._server = server
        self._loop = asyncio.get_running_loop()
        self._parser: Any = httptools.HttpRequestParser(self)
        self._requests: deque[HttpRequest] = deque()  # the first is being answered
        self._reading: HttpRequest | None = None  # whose body is coming
        self._target = b""
        self._head_bytes = 0  # since the last part of a body, so trailers count too
        self._headers: dict[str, str] = {}
        self._changed: asyncio.Future[None] | None = None
        self._used = True  # since the last check for idleness
        self._paused = False

    def regulate(self) -> None:
        """Reads whenever there is room, since only a connection that is being read shows that its client has left."""
        full = len(self._requests) > _MOST_PIPELINED or bool(self._reading and self._reading.overfull)
        if (paused := full and self._parser is not None) != self._paused:
            self._paused = paused
            self.transport.pause_reading() if paused else self.transport.resume_reading()

    def change(self) -> asyncio.Future[None]:
        self._changed = self._loop.create_future()
        return self._changed

    def wake(self) -> None:
        if self._changed and not self._changed.done():
            self._changed.set_result(None)

    async def _answer(self) -> None:
        while self._requests:
            request = self._requests[0]
            try:
                response = await self._server.handler(request)
            except Exception:
                log.exception("a request failed")
                if request.begun:
                    return self.transport.abort()
                response = Response(b"the router failed on this request; its log says why", 500)
            if response:
                head = request.head(response.status, response.headers, len(response.body))
                await request.write(head if request.method == "HEAD" else head + response.body)
            if not request.keep_alive:
                return self._close(unread=not request.complete)
            self._requests.popleft()
            if self._paused:
                self.regulate()
        self.task, self._used = None, True

    def _close(self, unread: bool) -> None:
        """Tells the client that no more is coming, and waits for it to close its side."""
        self._parser, transport = None, self.transport  # whatever else comes is dropped
        if transport.is_closing() or not (unread or transport.can_write_eof()):  # TLS cannot close one side alone
            return transport.close()
        if transport.can_write_eof():
            transport.write_eof()
        self.regulate()
        self._loop.call_later(_LINGER_S, transport.close)

    def _refuse(self, status: bytes) -> None:
        """The input cannot be read any further. A request that came whole before it is still answered."""
        if whole := [request for request in self._requests if request.complete]:
            self._parser, whole[-1].keep_alive = None, False
            return
        if self.task:
            self.task.cancel()
        if not (self._requests and self._requests[0].begun):
            self.transport.write(_REFUSAL % status)
        self._close(unread=True)

    def _close_if_idle(self) -> None:
        if not (self._used or self.task):
            self.transport.close()
        self._used = False
        self._timer: asyncio.TimerHandle = self._loop.call_later(_IDLE_S, self._close_if_idle)

    # What asyncio and the parser call

    def connection_made(self, transport: Any) -> None:
        self.transport: asyncio.Transport = transport
        with suppress(OSError):  # it is closed already
            transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self._server.connections.add(self)
        # Not in __init__: a connection whose TLS handshake fails is never made, and so never lost.
        self._timer = self._loop.call_later(_IDLE_S, self._close_if_idle)

    def connection_lost(self, error: Exception | None) -> None:
        self._server.connections.discard(self)
        self._timer.cancel()
        if self.task:
            self.task.cancel()
        self._requests.clear()
        self._parser = self._reading = self.task = None  # leaves no cycle to collect

    def pause_writing(self) -> None:
        self.behind = True

    def resume_writing(self) -> None:
        self.behind = False
        self.wake()

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        while data and self._parser:
            try:
                self._parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as upgrade:
                data = self._without_upgrade() + data[upgrade.args[0] :]
            except httptools.HttpParserError:
                self._refuse(b"400 Bad Request")
        if self._head_bytes > _MOST_HEAD_BYTES and self._parser:
            self._refuse(b"431 Request Header Fields Too Large")
        self.regulate()

    def _without_upgrade(self) -> bytes:
        """Java's client offers HTTP/2 with each request. The parser then skips the body, so it gets the head anew."""
        self._headers.pop("upgrade", None)
        headers = "".join(map("%s: %s\r\n".__mod__, self._headers.items())).encode(errors="surrogateescape")
        method = self._parser.get_method().replace(b"CONNECT", b"GET")  # which is an upgrade by itself
        head = b"%b %b HTTP/%b\r\n%b\r\n" % (method, self._target, self._parser.get_http_version().encode(), headers)
        self._parser, self._target, self._headers = httptools.HttpRequestParser(self), b"", {}
        return head

    def on_url(self, part: bytes) -> None:
        self._target += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self._reading:  # or it is a trailer
            key, text, headers = name.decode().lower(), value.decode(errors="surrogateescape").rstrip(), self._headers
            headers[key] = f"{headers[key]}, {text}" if key in headers else text

    def on_headers_complete(self) -> None:
        parser = self._parser
        if parser.should_upgrade():
            return
        target = self._target.decode(errors="surrogateescape")
        request = self._reading = HttpRequest(self, parser.get_method().decode(), target, self._headers)
        request.keep_alive, request.is_http_1_1 = parser.should_keep_alive(), parser.get_http_version() == "1.1"
        self._target, self._headers, self._head_bytes = b"", {}, 0
        self._requests.append(request)
        if self.task is None:
            self.task = self._loop.create_task(self._answer())

    def on_body(self, chunk: bytes) -> None:
        assert self._reading
        self._reading.add(chunk)
        self._head_bytes = 0

    def on_message_complete(self) -> None:
        if self._reading:
            self._reading.complete, self._reading, self._head_bytes = True, None, 0
            self.wake()

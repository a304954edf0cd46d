"""The client's end of gRPC.

A connection carries one call at a time, and is kept for the next. A server's error travels in a header and may quote
the request, and nghttp2 ends a whole connection at a header of over 64 KiB. So calls that shared a connection could
end each other.
"""

import asyncio
import math
import socket
import ssl
import struct
from base64 import b64encode
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any
from urllib.parse import unquote, urlsplit

import hpack
import ngh2

from router.core.errors import Code, RequestError
from router.rpc.connection import CONTENT_HEADERS, Connection, Stream

NOT_CONNECTED = "failed to connect"

_CONNECT_S = 5.0
_IDLE_S = 30.0  # a firewall may forget an idle connection without telling either end
_LAST_HEADERS = (
    b"\x01\x05"  # the type and flags of the frame that has the status; its length comes first, its stream next
)
_CODES = {b"%d" % code.value: code for code in Code}
# What gRPC makes of an answer that has no status of its own, such as a proxy's.
_HTTP_CODES = {b"400": Code.INTERNAL, b"401": Code.UNAUTHENTICATED, b"403": Code.PERMISSION_DENIED}
_HTTP_CODES |= {b"404": Code.UNIMPLEMENTED} | dict.fromkeys((b"429", b"502", b"503", b"504"), Code.UNAVAILABLE)
_RESET_CODES: dict[int, Code] = {ngh2.ErrorCode.REFUSED_STREAM: Code.UNAVAILABLE, ngh2.ErrorCode.CANCEL: Code.CANCELLED}


class Client:
    def __init__(self, address: str, tls: ssl.SSLContext | None) -> None:
        """`address` is host:port."""
        self._url, self._tls = urlsplit(f"//{address}"), tls
        scheme = b"https" if tls else b"http"
        self._headers = (b":method", b"POST"), (b":scheme", scheme), (b":authority", address.encode())
        self._idle: dict[_ClientConnection, float] = {}  # -> since when; the latest is last
        self._closed = False

    def call(
        self, path: str, message: bytes, metadata: Iterable[tuple[str, str | bytes]], timeout_s: float | None
    ) -> "Call":
        """Sends one message. The caller reads the answers, and then releases the call, whether or not it has ended."""
        headers = [*self._headers, (b":path", path.encode()), (b"te", b"trailers"), *CONTENT_HEADERS]
        if timeout_s is not None:
            headers.append((b"grpc-timeout", b"%dm" % min(math.ceil(timeout_s * 1000), 10**8 - 1)))
        headers += [(name.encode(), b64encode(v) if isinstance(v, bytes) else v.encode()) for name, v in metadata]
        connection = self._reuse() or _ClientConnection(self._url.hostname or "", self._url.port or 443, self._tls)
        return Call(connection, headers, message, timeout_s)

    def release(self, call: "Call") -> None:
        connection = call.detach()
        if connection.reusable and not self._closed:
            self._idle[connection] = connection.loop.time()
        else:
            connection.close()  # which cancels the call

    def close(self) -> None:
        """Calls that are running go on."""
        self._closed = True
        self.close_idle()

    def close_idle(self) -> None:
        while self._idle:
            self._idle.popitem()[0].close()

    def _reuse(self) -> "_ClientConnection | None":
        idle = self._idle
        while idle and idle[oldest := next(iter(idle))] < oldest.loop.time() - _IDLE_S:
            del idle[oldest]
            oldest.close()
        while idle:
            if (connection := idle.popitem()[0]).reusable:
                return connection
            connection.close()
        return None


class Call(Stream):
    _connection: "_ClientConnection"

    def __init__(
        self,
        connection: "_ClientConnection",
        headers: list[tuple[bytes, bytes]],
        message: bytes,
        timeout_s: float | None,
    ) -> None:
        super().__init__(connection, connection.h2.send_request(headers))
        connection.streams[self._id] = self
        self._send(message, last=True)
        connection.flush()
        self._deadline = None if timeout_s is None else connection.loop.call_later(timeout_s, self._expire)

    def detach(self) -> "_ClientConnection":
        if self._deadline:
            self._deadline.cancel()
        return self._connection

    def headers_received(self, headers: dict[bytes, bytes], last: bool) -> None:
        if (status := headers.get(b"grpc-status")) == b"0":
            self.end_received()
        elif status is not None:
            code = _CODES.get(status, Code.UNKNOWN)
            self.end_received(RequestError(code, unquote(headers.get(b"grpc-message", b"")) or code.name))
        elif last or headers[b":status"] != b"200":
            http = headers.get(b":status", b"200")
            problem = f"the server's answer has the HTTP status {http.decode()}, and no gRPC status"
            self.end_received(RequestError(_HTTP_CODES.get(http, Code.UNKNOWN), problem))

    def _expire(self) -> None:
        self.end_received(RequestError(Code.DEADLINE_EXCEEDED, "the server did not answer in time"))


class _ClientConnection(Connection[Call]):
    def __init__(self, host: str, port: int, tls: ssl.SSLContext | None) -> None:
        super().__init__(ngh2.Role.CLIENT, {ngh2.Setting.ENABLE_PUSH: 0, ngh2.Setting.HEADER_TABLE_SIZE: 0})
        self._last_reads: deque[bytes] = deque(maxlen=2)
        self._greeted = self._closed = False
        self._opening: asyncio.Task[None] | None = self.loop.create_task(self._open(host, port, tls))
        self._too_late = self.loop.call_later(_CONNECT_S, self.close, f"no answer in {_CONNECT_S:g} s")

    @property
    def reusable(self) -> bool:
        return not (self._closed or self.streams) and self.h2.can_send_request

    def data_received(self, data: bytes) -> None:
        self._last_reads.append(data)
        super().data_received(data)

    def handle(self, event: ngh2.Event) -> None:
        if isinstance(event, (ngh2.ResponseReceived, ngh2.TrailersReceived)):
            if call := self.streams.get(event.stream_id):
                call.headers_received(dict(event.headers), getattr(event, "end_stream", True))
        elif isinstance(event, ngh2.StreamClosed):
            if call := self.streams.pop(event.stream_id, None):
                if not call.ended and event.error_code == ngh2.ErrorCode.PROTOCOL_ERROR:
                    self._read_refused_status(call, event.stream_id)
                if not call.ended:
                    problem = f"the call was reset, with HTTP/2's error {event.error_code}"
                    call.end_received(RequestError(_RESET_CODES.get(event.error_code, Code.INTERNAL), problem))
            self._last_reads.clear()
        elif isinstance(event, ngh2.SettingsReceived):
            self._greeted = True
        elif isinstance(event, ngh2.ConnectionClosed):
            if event.error_code == ngh2.ErrorCode.COMPRESSION_ERROR:
                return self.close(
                    "the server's error could not be read; its text is probably over 64 KiB", Code.INTERNAL
                )
            self.close(f"the connection ended with HTTP/2's error {event.error_code}")

    def _read_refused_status(self, call: Call, stream_id: int) -> None:
        """nghttp2 refuses a header that ends in a space, as Triton's error for a wrong shape does.

        So the frame is decoded here. The connection has no header table, which lets one frame be decoded alone.
        """
        before, found, after = b"".join(self._last_reads).rpartition(_LAST_HEADERS + stream_id.to_bytes(4, "big"))
        if found:
            with suppress(hpack.HPACKError):
                headers = hpack.Decoder().decode(after[: int.from_bytes(before[-3:], "big")], raw=True)
                call.headers_received(dict(headers), last=True)

    def close(self, reason: str = "the call was cancelled", code: Code = Code.UNAVAILABLE) -> None:
        self._closed = True
        if self._opening:
            self._opening.cancel()
            self._opening = None  # or its traceback makes a reference cycle
        self._too_late.cancel()
        while self.streams:
            problem = reason if self._greeted else f"{NOT_CONNECTED}: {reason}"
            self.streams.popitem()[1].end_received(RequestError(code, problem))
        if self.transport:
            self.transport.abort()

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._too_late.cancel()  # a busy server may take any time to accept what its kernel has connected
        # Closing then sends a reset. Otherwise each cancelled call would hold a local port for a minute.
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    async def _open(self, host: str, port: int, tls: ssl.SSLContext | None) -> None:
        try:
            await self.loop.create_connection(lambda: self, host, port, ssl=tls)
        except (OSError, ValueError) as error:
            self.close(getattr(error, "reason", None) or type(error).__name__)  # clients see this, so it has no address

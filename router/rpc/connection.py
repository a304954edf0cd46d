"""What both ends of a gRPC call share: an HTTP/2 connection, and a stream of messages on it.

The wire format is that of https://github.com/grpc/grpc/blob/master/doc/PROTOCOL-HTTP2.md.
"""

import asyncio
import struct
import zlib
from contextlib import suppress
from typing import Any, Generic, TypeVar

import ngh2

from router.core.errors import Code, RequestError

MOST_MESSAGE_BYTES = 2**31 - 1  # protobuf's own limit
CONTENT_HEADERS = (b"content-type", b"application/grpc"), (b"grpc-accept-encoding", b"identity,deflate,gzip")

_PREFIX = struct.Struct(">?I")  # before each message: whether it is compressed, and its length
_PREFIX_BYTES = _PREFIX.size
_WINDOW_BYTES = 1 << 20  # how far a stream's sender may be ahead of its reader
_WRITE_BYTES = 256 << 10  # a large message is written in pieces, so that other streams get a turn
_MOST_READS_IN_A_ROW = 16  # likewise for many small messages

# nghttp2 hangs up on a peer that cancels 33 calls a second. One connection from a proxy may well carry more.
_UNLIMITED = 2**32, 2**32
_CONFIGURATION = ngh2.Configuration(stream_reset_rate_limit=_UNLIMITED, glitch_rate_limit=_UNLIMITED)


class Stream:
    """One call. One task at a time reads it."""

    def __init__(self, connection: "Connection[Any]", stream_id: int) -> None:
        self._connection, self._id = connection, stream_id
        self._unread = bytearray()
        self._wanted_bytes = _PREFIX_BYTES  # how much must be unread for the reader to go on
        self.ended = False
        self._error: RequestError | None = None
        self._window_closed = False
        self._reads_in_a_row = 0
        self._arrival: asyncio.Future[None] | None = None

    async def read(self) -> bytes | None:
        """The next message, or None at the end. An error is raised after the messages that came before it."""
        self._reads_in_a_row += 1
        if self._reads_in_a_row % _MOST_READS_IN_A_ROW == 0:
            await asyncio.sleep(0)
        unread = self._unread
        while True:
            if len(unread) >= _PREFIX_BYTES:
                compressed, size = _PREFIX.unpack_from(unread)
                if size > MOST_MESSAGE_BYTES:
                    raise RequestError(
                        Code.RESOURCE_EXHAUSTED, f"a message of {size:,} bytes is over the limit of 2 GiB"
                    )
                end = self._wanted_bytes = _PREFIX_BYTES + size
                if len(unread) >= end:
                    break
            if self.ended:
                if self._error:
                    raise RequestError(self._error.code, self._error.message)  # a copy, or its traceback makes a cycle
                if unread:
                    raise RequestError(Code.INTERNAL, "the gRPC stream ended in the middle of a message")
                return None
            if self._window_closed:
                self._close_window(False)
            self._reads_in_a_row, self._arrival = 0, self._connection.loop.create_future()
            await self._arrival
        message, self._wanted_bytes = bytes(memoryview(unread)[_PREFIX_BYTES:end]), _PREFIX_BYTES
        del unread[:end]
        if size > _WINDOW_BYTES:  # the reader will copy it again, so other streams get a turn first
            await asyncio.sleep(0.001)
        return await asyncio.to_thread(_decompress, message) if compressed else message

    def data_received(self, data: bytes) -> None:
        self._unread += data
        if len(self._unread) >= self._wanted_bytes:
            wake(self._arrival)
            if len(self._unread) > _WINDOW_BYTES and not self._window_closed:
                self._close_window(True)

    def end_received(self, error: RequestError | None = None) -> None:
        if not self.ended:
            self.ended, self._error = True, error
            wake(self._arrival)

    def _send(self, message: bytes, last: bool = False) -> None:
        h2 = self._connection.h2
        h2.send_data(self._id, _PREFIX.pack(False, len(message)))
        h2.send_data(self._id, message, end_stream=last)

    def _close_window(self, closed: bool) -> None:
        """While the window is closed the peer gets no more credit for this stream, and its other streams go on."""
        self._window_closed = closed
        with suppress(ngh2.NGH2Error):  # the stream is over
            self._connection.h2.set_local_window_size(0 if closed else _WINDOW_BYTES, stream_id=self._id)
        self._connection.flush_soon()


S = TypeVar("S", bound=Stream)


class Connection(asyncio.Protocol, Generic[S]):
    def __init__(self, role: ngh2.Role, settings: dict[int, int]) -> None:
        self.loop = asyncio.get_running_loop()
        self.streams: dict[int, S] = {}
        self.h2 = ngh2.Connection(role, _CONFIGURATION)
        self.h2.initiate_connection({ngh2.Setting.INITIAL_WINDOW_SIZE: _WINDOW_BYTES, **settings})
        self.h2.set_local_window_size(2**31 - 1)  # only each stream's own window holds a sender back
        self.transport: asyncio.Transport | None = None
        self._writable = self._flush_due = False

    def connection_made(self, transport: Any) -> None:
        self.transport = transport
        self.resume_writing()

    def connection_lost(self, error: Exception | None) -> None:
        self.close("the connection was closed")

    def pause_writing(self) -> None:
        self._writable = False

    def resume_writing(self) -> None:
        self._writable = True
        self.flush_soon()

    def data_received(self, data: bytes) -> None:
        try:
            self.h2.receive_data(data)
        except ngh2.NGH2Error as error:
            return self.close(str(error))
        self._handle_events()
        if self.h2.want_write:
            self.flush()

    def flush_soon(self) -> None:
        """Whatever is sent in one pass of the loop shares a write."""
        if not self._flush_due:
            self._flush_due = True
            self.loop.call_soon(self.flush)

    def flush(self) -> None:
        self._flush_due = False
        if self.transport and self._writable and not self.transport.is_closing():
            if data := self.h2.data_to_send(_WRITE_BYTES):
                self.transport.write(data)
            if len(data) == _WRITE_BYTES:
                self.flush_soon()
            self._handle_events()

    def close(self, reason: str) -> None:
        raise NotImplementedError

    def handle(self, event: ngh2.Event) -> None:
        """For every event but data."""
        raise NotImplementedError

    def _handle_events(self) -> None:
        for event in self.h2.events():
            if not isinstance(event, ngh2.DataReceived):
                self.handle(event)
            elif stream := self.streams.get(event.stream_id):
                stream.data_received(event.data)
                if event.end_stream:
                    stream.end_received()


def wake(waiter: "asyncio.Future[None] | None") -> None:
    if waiter and not waiter.done():
        waiter.set_result(None)


def _decompress(message: bytes) -> bytes:
    reader = zlib.decompressobj(zlib.MAX_WBITS | 32)  # 32 takes gzip's header or deflate's
    with suppress(zlib.error):
        plain = reader.decompress(message, MOST_MESSAGE_BYTES)
        if reader.eof:
            return plain
    raise RequestError(
        Code.INTERNAL, "a compressed gRPC message must be whole, gzip or deflate, and expand to under 2 GiB"
    )

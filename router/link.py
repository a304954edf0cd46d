"""Typed messages over a Unix socket: each is a four-byte length, then msgpack."""

import asyncio
import struct
from collections.abc import Callable
from typing import Any, Generic, TypeVar, cast

import msgspec

Incoming = TypeVar("Incoming")

_LENGTH = struct.Struct("<I")
_encode = msgspec.msgpack.Encoder().encode


class Link(asyncio.Protocol, Generic[Incoming]):
    """Calls `receive` with all the messages of one read, so that a reader who fell behind can see that it did."""

    def __init__(self, kind: Any, receive: Callable[[list[Incoming]], None]) -> None:
        self._decode = msgspec.msgpack.Decoder(kind).decode
        self._receive = receive
        self._buffer = bytearray()
        self._transport: asyncio.Transport
        self.opened = asyncio.Event()
        self.closed = asyncio.Event()

    async def connect(self, path: str) -> None:
        await asyncio.get_running_loop().create_unix_connection(lambda: self, path)

    def send(self, message: object) -> None:
        if not self._transport.is_closing():
            body = _encode(message)
            self._transport.write(_LENGTH.pack(len(body)) + body)

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.opened.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()

    def data_received(self, data: bytes) -> None:
        buffer, start, messages = self._buffer, 0, []
        buffer += data
        while (body := start + _LENGTH.size) <= len(buffer):
            end = body + _LENGTH.unpack_from(buffer, start)[0]
            if end > len(buffer):
                break
            messages.append(self._decode(buffer[body:end]))
            start = end
        del buffer[:start]
        if messages:
            self._receive(messages)

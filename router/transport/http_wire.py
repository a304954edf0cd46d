"""One connection to a server, which carries one HTTP/1.1 exchange at a time.

aiohttp's client takes several times as long for a request, and wakes a task for each event. httptools does the parsing.
"""

import asyncio
from collections.abc import Callable
from typing import Any

import httptools

from router.core.errors import Lost
from router.core.passthrough import Headers

Feed = Callable[[bytes], bool]  # takes some of a body, and returns whether to stop reading

_MOST_HEADERS = 256


class Wire(asyncio.Protocol):
    __slots__ = (
        *("_changed", "_chunks", "_error", "_feed", "_keeps_alive", "_parser", "_transport"),
        *("closed", "ended", "headers", "on_body", "status"),
    )

    def __init__(self) -> None:
        self.status = 0
        self.headers: Headers = []  # names are in lower case
        self.ended = False  # the whole answer has come
        self.closed = False
        self._keeps_alive = False
        self._chunks: list[bytes] = []
        self._feed: Feed | None = None
        self._error: Exception | None = None  # that `_feed` raised
        self._changed: asyncio.Future[None] | None = None
        self.on_body = self._chunks.append
        self._parser = httptools.HttpResponseParser(self)

    @property
    def reusable(self) -> bool:
        return self.ended and self._keeps_alive and not self.closed

    def header(self, name: str) -> str:
        return dict(self.headers).get(name, "")

    async def ask(self, request: bytes) -> bool:
        """Wait for the status and headers. False if the connection closed first."""
        self.status, self.headers, self.ended = 0, [], False
        self._chunks.clear()
        if not self.closed:  # a proxy whose server is down accepts, and closes at once
            self._transport.write(request)
        try:
            while not (self.status or self.closed):
                await self._change()
        except asyncio.CancelledError:
            self.close()
            raise
        return bool(self.status)

    async def read(self) -> bytes:
        while not self.ended:
            if self.closed:
                raise Lost("its answer was cut")
            await self._change()
        return self._take()

    async def stream(self, feed: Feed) -> bool:
        """Feed the body straight from the socket. True if `feed` stopped it, and False if no more will come."""
        if self._chunks and feed(self._take()):
            return True
        self._feed = feed
        try:
            while self._feed is not None and not (self.ended or self.closed):
                await self._change()
            if self._error:
                raise self._error
            return self._feed is None
        finally:
            self._feed = self._error = None

    def hold(self, held: bool) -> None:
        """Make the server wait, or let it go on."""
        if not self.closed:
            self._transport.pause_reading() if held else self._transport.resume_reading()

    def close(self) -> None:
        """Nothing is fed after this."""
        self.closed, self._feed = True, None
        self._transport.abort()

    # What asyncio and the parser call

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport

    def data_received(self, data: bytes) -> None:
        if self.ended:  # nobody asked for it, and it must not pass for the next request's answer
            return self.close()
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError, httptools.HttpParserUpgrade:
            self.closed = True
            self._transport.abort()
        if (feed := self._feed) and (chunks := self._chunks):
            try:
                if not feed(chunks.pop() if len(chunks) == 1 else self._take()):
                    return
            except Exception as error:
                self._error = error
            self._feed = None
            self._wake()

    def connection_lost(self, error: Exception | None) -> None:
        framed = self.header("content-length") or self.header("transfer-encoding")
        if self.status and not (framed or error or self.closed):
            self.ended = True
        self.closed = True
        del self._parser  # leaves no cycle to collect
        self._wake()

    def on_header(self, name: bytes, value: bytes) -> None:
        if self.ended or len(headers := self.headers) >= _MOST_HEADERS:
            raise ValueError("a second answer, or too many headers")
        headers.append((name.decode().lower(), value.decode(errors="surrogateescape")))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.status, self._keeps_alive = status, self._parser.should_keep_alive()
            self._wake()
        else:
            self.headers = []

    def on_message_complete(self) -> None:
        if self.status:
            self.ended = True
            self._wake()

    def _take(self) -> bytes:
        data = b"".join(self._chunks)
        self._chunks.clear()
        return data

    def _change(self) -> asyncio.Future[None]:
        self._changed = asyncio.get_running_loop().create_future()
        return self._changed

    def _wake(self) -> None:
        if self._changed and not self._changed.done():
            self._changed.set_result(None)

"""The messages that wait for one client's connection."""

import asyncio
from collections import deque
from collections.abc import Callable

from router.core.errors import Code, RequestError

Make = Callable[[], bytes]
Template = tuple[Callable[[bytes], bytes], Callable[[str], bytes]]  # a text's message is first(second(text))

_MOST_BYTES = 1 << 20
_MOST_MESSAGES = 16_384
SLOW_READER_S = 60.0


class Outbox:
    """A message may be offered unmade, so that tokens which come while it waits can still join it."""

    __slots__ = ("_bytes", "_closed", "_error", "_room", "_waiting", "_wake", "direct", "socket")

    def __init__(self) -> None:
        # Writing from a worker's frame, without waking the reader's task, halves the cost of a token.
        self.socket: asyncio.WriteTransport | None = None  # of a chunked HTTP response whose headers have gone
        self.direct: asyncio.WriteTransport | None = None  # the same, while the reader has nothing to write
        self._waiting: deque[Make | bytes] = deque()
        self._bytes = 0
        self._wake: asyncio.Future[None] | None = None
        self._room: asyncio.Future[None] | None = None
        self._closed = False
        self._error: RequestError | None = None

    def put(self, message: Make | bytes) -> None:
        if self._closed:
            return
        if isinstance(message, bytes):
            if (socket := self.direct) and message and not (socket.get_write_buffer_size() or socket.is_closing()):
                return socket.write(b"%x\r\n%b\r\n" % (len(message), message))
            self._bytes += len(message)
        self._waiting.append(message)
        self._wake_reader()

    def close(self, error: RequestError | None = None) -> None:
        """The reader gets what is waiting, and then the end or the error."""
        if not self._closed:
            self._closed, self._error = True, error
            self._wake_reader()

    @property
    def full(self) -> bool:
        return self._bytes > _MOST_BYTES or len(self._waiting) > _MOST_MESSAGES

    async def room(self) -> None:
        """For whoever could otherwise fill it without bound. Raises if the client reads nothing for too long."""
        while self.full:
            self._room = self._room or asyncio.get_running_loop().create_future()
            done, _ = await asyncio.wait([self._room], timeout=SLOW_READER_S)  # `timeout` would cancel it for others
            if not done:
                raise RequestError(Code.CANCELLED, f"the client read nothing for {SLOW_READER_S:g} s")

    async def next(self) -> bytes | None:
        """None is the end."""
        while not self._waiting:
            if self._error:
                raise self._error
            if self._closed:
                return None
            self._wake = asyncio.get_running_loop().create_future()
            self.direct = self.socket
            try:
                await self._wake
            finally:
                self.direct = None
        message = self._waiting.popleft()
        if self._room:
            self._room.set_result(None)
            self._room = None
        if isinstance(message, bytes):
            self._bytes -= len(message)
            return message
        return message()

    def _wake_reader(self) -> None:
        self.direct = None
        if self._wake and not self._wake.done():
            self._wake.set_result(None)

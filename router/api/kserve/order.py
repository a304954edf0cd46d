"""On one stream, Triton answers requests to models that are not decoupled in the order in which they came."""

import asyncio
from collections import deque
from collections.abc import Callable

_MOST_BYTES = 16 << 20
_MOST_PLACES = 16_384


class Line:
    def __init__(self) -> None:
        self._places: deque[Place] = deque()
        self._bytes = 0
        self._moved = asyncio.Event()

    def join(self) -> Place:
        self._places.append(place := Place(self))
        return place

    async def room(self) -> None:
        """Answers that wait behind a slow one take memory, so past a limit the stream is not read."""
        while self._bytes > _MOST_BYTES or len(self._places) > _MOST_PLACES:
            self._moved.clear()
            await self._moved.wait()

    def advance(self, added_bytes: int) -> None:
        self._bytes += added_bytes
        while self._places and (answer := self._places[0].answer):
            self._bytes -= self._places.popleft().size_bytes
            answer()
            self._moved.set()


class Place:
    def __init__(self, line: Line) -> None:
        self._line = line
        self.answer: Callable[[], None] | None = None
        self.size_bytes = 0

    def fill(self, answer: Callable[[], None] = lambda: None, size_bytes: int = 0) -> None:
        """`answer` is called when those before it have been. With none, the place is given up."""
        if self.answer is None:
            self.answer, self.size_bytes = answer, size_bytes
            self._line.advance(size_bytes)

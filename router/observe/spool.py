"""Hands items to a thread in batches, so that a slow disk or collector never holds up a stream."""

import logging
import threading
from collections import deque
from collections.abc import Callable

log = logging.getLogger(__name__)


_MOST_WAITING = 20_000
_BATCH = 200
_PAUSE_S = 0.2
_CLOSE_S = 3.0


class Spool[Item]:
    def __init__(self, name: str, write: Callable[[list[Item]], None]) -> None:
        self._name = name
        self._write = write
        self._waiting: deque[Item] = deque()
        self._losing = False
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._thread.start()

    def put(self, item: Item) -> None:
        if len(self._waiting) < _MOST_WAITING:
            self._waiting.append(item)
        else:
            self._lose("it cannot keep up")

    def close(self) -> None:
        """Blocks until what waits is written, or for a few seconds."""
        self._closing.set()
        self._thread.join(_CLOSE_S)

    def _run(self) -> None:
        last = False
        while not last:
            last = self._closing.wait(_PAUSE_S)
            while count := min(len(self._waiting), _BATCH):
                try:
                    self._write([self._waiting.popleft() for _ in range(count)])
                    self._losing = self._losing and bool(self._waiting)
                except Exception as error:
                    self._lose(str(error))

    def _lose(self, why: str) -> None:
        if not self._losing:
            self._losing = True
            log.warning("%s is losing requests: %s", self._name, why)

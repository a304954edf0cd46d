"""Makes calls about one name or id take effect in the order in which they were made."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from router.adapters.store import Key


class KeyedLock:
    def __init__(self) -> None:
        self._last: dict[Key, asyncio.Task[Any]] = {}
        self._tasks: set[asyncio.Task[Any]] = set()

    def __contains__(self, key: object) -> bool:
        return key in self._last

    def start[T](self, key: Key, work: Callable[[], Awaitable[T]]) -> asyncio.Task[T]:
        """The work has a task of its own, so it can outlive a caller who gives up."""
        before = self._last.get(key)

        async def run() -> T:
            try:
                if before:
                    await asyncio.wait([before])
                return await work()
            finally:
                if self._last.get(key) is asyncio.current_task():
                    del self._last[key]

        task = self._last[key] = asyncio.create_task(run())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

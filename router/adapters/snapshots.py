"""Validated, unchanging copies of adapters for workers to read: making them, and deleting them when it is safe."""

import asyncio
import logging
import shutil
from collections import Counter, OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from router.adapters import peft_format, triton_format
from router.adapters.base import Base
from router.adapters.folders import PEFT, TRITON, Incomplete
from router.adapters.store import Store, size_of
from router.core.adapter import Adapter
from router.core.errors import Code, RequestError, SetupError, invalid
from router.core.messages import Weights

log = logging.getLogger(__name__)
Fill = Callable[[Path], None]  # puts an adapter's files into an empty folder


class Version(NamedTuple):
    adapter: Adapter
    rank: int
    size: int


class Snapshots:
    """A snapshot stays while it is held. Otherwise it stays while some name or id owns it and there is room."""

    def __init__(self, store: Store) -> None:
        self.base = Base(None, None, [], enabled=False)
        self._store = store
        self._sizes: OrderedDict[str, int] = OrderedDict()  # the longest idle first
        self._size = 0
        self._holds: Counter[str] = Counter()
        self._owners: Counter[str] = Counter()
        self._readers = ThreadPoolExecutor(2, "adapter-read")
        # One thread, so that a snapshot's deletion cannot overtake its being made again.
        self._mover = ThreadPoolExecutor(1, "adapter-move")
        self._closed = False

    def close(self) -> None:
        self._closed = True
        self._readers.shutdown(wait=False, cancel_futures=True)
        self._mover.shutdown()

    def __contains__(self, key: str) -> bool:
        return key in self._sizes

    async def run[T](self, work: Callable[[], T], *, in_order: bool = False) -> T:
        """Does disk work off the event loop."""
        try:
            return await asyncio.wrap_future((self._mover if in_order else self._readers).submit(work))
        except SetupError as error:
            raise RequestError(Code.UNAVAILABLE, str(error)) from error
        except OSError as error:
            log.warning("the adapter store %s failed: %s", self._store.folder, error)
            raise RequestError(
                Code.RESOURCE_EXHAUSTED,
                f"the adapter store failed ({error.strerror}); free some disk space, or move `adapters.store`",
            ) from error

    def later(self, work: Callable[[], object]) -> None:
        """Tidying that nobody waits for."""
        if not self._closed:
            self._mover.submit(work).add_done_callback(_report)

    async def stage[T](self, fill: Callable[[Path], T]) -> tuple[Path, T]:
        if not self.base.enabled:
            raise invalid("adapters are off for this model; give it an `adapters` section (--adapter-dir)")

        def work() -> tuple[Path, T]:
            staged = self._store.stage()
            try:
                return staged, fill(staged)
            except BaseException:
                shutil.rmtree(staged, ignore_errors=True)
                raise

        return await self.run(work)

    async def take(self, name: str, fill: Fill) -> Version:
        """The version comes back held."""

        def check(staged: Path) -> Version:
            fill(staged)
            if (staged / TRITON.weights).exists():
                digest, rank = triton_format.check(staged, self.base)
            elif (staged / PEFT.weights).exists():
                digest, rank = peft_format.check(staged, self.base)
            else:
                raise Incomplete("its weights are gone from the store")
            key, is_peft = digest[:32], (staged / PEFT.weights).exists()
            parts = peft_format.parts(staged) if is_peft else ()
            if is_peft and self.base.every_layer:
                peft_format.fill_layers(staged, self.base)
            weights = Weights(int(digest[:16], 16) >> 1, str(self._store.snapshot(key)), rank, parts)
            return Version(Adapter(name, key, weights, is_peft), rank, size_of(staged))

        staged, version = await self.stage(check)
        key = version.adapter.key
        self.hold(key)
        try:
            await self.run(lambda: self._store.publish(staged, key), in_order=True)
        except BaseException:
            self.release(key)
            self.later(lambda: shutil.rmtree(staged, ignore_errors=True))
            raise
        if key not in self._sizes:
            self._sizes[key] = version.size
            self._size += version.size
        return version

    def hold(self, key: str) -> None:
        self._holds[key] += 1

    def is_held(self, key: str) -> bool:
        return key in self._holds

    def release(self, key: str) -> None:
        self._lower(self._holds, key)

    def own(self, key: str) -> None:
        self._owners[key] += 1

    def disown(self, key: str) -> None:
        self._lower(self._owners, key)

    def touch(self, key: str) -> None:
        self._sizes.move_to_end(key)

    def trim(self, room: int) -> None:
        if self._size > room:
            for key in list(self._sizes)[:-1]:  # the latest stays, or one larger than the room would never be reused
                if self._size > room and key not in self._holds:
                    self._delete(key)

    def _lower(self, counts: Counter[str], key: str) -> None:
        counts[key] -= 1
        if counts[key] <= 0:
            del counts[key]
            if key in self._sizes and key not in self._holds and key not in self._owners:
                self._delete(key)

    def _delete(self, key: str) -> None:
        self._size -= self._sizes.pop(key)
        self.later(lambda: self._store.delete(self._store.snapshot(key)))


def _report(done: Future[object]) -> None:
    if error := done.exception():
        log.warning("could not tidy the adapter store: %s", error)

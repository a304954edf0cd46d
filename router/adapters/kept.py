"""Inline and added adapters: those of which the store has the only copy."""

import shutil
import time
from collections.abc import Awaitable, Callable, Container
from functools import partial
from pathlib import Path

from router.adapters.entry import Entry, label
from router.adapters.snapshots import Fill, Snapshots
from router.adapters.store import Key, Record, Store, hollow, link_files, mark_used, size_of
from router.core.adapter import Adapter, Source
from router.core.errors import Code, RequestError

Trial = Callable[[Adapter], Awaitable[None]]  # raises if the adapter must not be kept


class Kept:
    def __init__(self, store: Store, snapshots: Snapshots, limit: int) -> None:
        self.entries: dict[Key, Entry] = {}
        self.size = 0
        self._store, self._snapshots, self._limit = store, snapshots, limit
        self._used: set[Entry] = set()  # those whose last use the store has yet to hear of

    def enter(self, record: Record, folder: Path, size: int, used_s: float) -> Entry:
        source: Source = "added" if isinstance(record.key, str) else "inline"
        entry = self.entries[record.key] = Entry(record.key, source, folder, record.origin, size=size, used_s=used_s)
        self.size += size
        return entry

    async def put(self, record: Record, fill: Fill, trial: Trial | None = None) -> Adapter:
        """Comes back held. Nothing that was accepted is touched until the new adapter is valid and safe on disk."""

        def measured(staged: Path) -> int:
            fill(staged)
            return size_of(staged)

        snapshots, version = self._snapshots, None
        staged, size = await snapshots.stage(measured)
        try:
            self.check_room(record.key, size)
            version = await snapshots.take(label(record.key), partial(link_files, staged))
            if trial:
                await trial(version.adapter)
            folder = await snapshots.run(partial(self._store.keep, staged, record))
        except BaseException:
            snapshots.later(partial(shutil.rmtree, staged, ignore_errors=True))
            if version:
                snapshots.release(version.adapter.key)
            raise
        if old := self.entries.get(record.key):
            self._drop(old)
        self.enter(record, folder, size, time.time()).become(snapshots, version)
        return version.adapter

    async def remove(self, entry: Entry) -> None:
        await self._snapshots.run(partial(self._store.delete, entry.folder), in_order=True)
        self._forget(entry)

    def check_room(self, key: Key, size: int) -> None:
        added = sum(entry.size for entry in self.entries.values() if entry.source == "added" and entry.key != key)
        if added + size > self._limit:
            raise RequestError(
                Code.RESOURCE_EXHAUSTED,
                f"it has {size} bytes, and the adapter store has room for {max(self._limit - added, 0)}; "
                "raise `adapters.store_limit_gib`, or remove an added adapter",
            )

    def trim(self, busy: Container[Key], means_another: Callable[[str], bool]) -> None:
        """Drops inline adapters, the longest idle first, until the rest are within the limit."""

        def idleness(entry: Entry) -> tuple[bool, float]:
            return bool(entry.version and self._snapshots.is_held(entry.version.adapter.key)), entry.used_s

        if self.size <= self._limit:
            return
        inline = [e for e in self.entries.values() if e.source == "inline" and e.size and e.key not in busy]
        for entry in sorted(inline, key=idleness):
            if self.size <= self._limit:
                break
            if means_another(str(entry.key[1])):  # such as a folder that is named by its number, so keep the id taken
                self._forget(entry)
                self.enter(Record(entry.key), entry.folder, 0, 0)
                self._snapshots.later(partial(hollow, entry.folder))
            else:
                self._drop(entry)

    def note_use(self, entry: Entry) -> None:
        entry.used_s = time.time()
        self._used.add(entry)

    def save_uses(self) -> None:
        if self._used:
            self._snapshots.later(partial(mark_used, [(entry.folder, entry.used_s) for entry in self._used]))
            self._used.clear()

    def _drop(self, entry: Entry) -> None:
        self._forget(entry)
        self._snapshots.later(partial(self._store.delete, entry.folder))

    def _forget(self, entry: Entry) -> None:
        del self.entries[entry.key]
        self.size -= entry.size
        entry.become(self._snapshots, None)

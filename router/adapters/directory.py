"""The adapters in `adapters.dir`. Only those that have been asked for are looked into, copied and watched."""

import asyncio
import logging
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from router.adapters import folders
from router.adapters.entry import Entry, label
from router.adapters.folders import Incomplete, Stamp
from router.adapters.keyed_lock import KeyedLock
from router.adapters.snapshots import Fill, Snapshots
from router.adapters.store import Key
from router.core.adapter import Adapter
from router.core.errors import Code, RequestError, SetupError, invalid, quote

log = logging.getLogger(__name__)
STALLED_S = 30.0  # how long an old version serves beside a replacement that is incomplete and not growing
RELIST_S = 5.0  # the most time between listings; a change to the root's own ctime brings one sooner


@dataclass(slots=True)
class Watch:
    read: Stamp  # the files that the entry's version came from, or else its error
    seen: Stamp  # the files at the last look
    seen_s: float = 0  # since when they have been like that
    incomplete: bool = False  # we have tried them

    def is_due(self, files: Stamp, now_s: float) -> bool:
        """Notes how the folder looks now, and says whether it has changed and come to rest."""
        if files != self.seen:
            self.seen, self.seen_s, self.incomplete = files, now_s, False
        wait_s = STALLED_S if self.incomplete else folders.settle_s(self.read, files)
        return files != self.read and now_s - self.seen_s >= wait_s


class Directory:
    def __init__(self, root: Path, snapshots: Snapshots, locks: KeyedLock, limit: int) -> None:
        self.entries: dict[Key, Entry] = {}
        self._root, self._snapshots, self._locks, self._limit = root, snapshots, locks, limit
        self._watches: dict[Entry, Watch] = {}
        self._listed_ctime, self._listed_s = 0.0, 0.0

    async def open(self) -> None:
        try:
            self._enter(await asyncio.to_thread(folders.list_names, self._root))
        except OSError as error:
            raise SetupError(f"adapters.dir: {self._root} cannot be listed: {error.strerror}") from error

    async def look_for(self, name: str) -> None:
        """Finds a new folder ahead of the next scan."""
        if folders.is_name(name) and await asyncio.to_thread(os.path.isdir, self._root / name):
            self._enter([name])

    async def load(self, entry: Entry) -> Adapter:
        """For an entry with no snapshot. Comes back held."""
        files = await asyncio.to_thread(folders.stamp, entry.folder)
        watch = self._watches.get(entry)
        if files and watch and watch.read == files and entry.error and not entry.version:
            raise invalid(entry.error)
        await asyncio.sleep(folders.unsettled_s(files))
        try:
            adapter = await entry.load(self._snapshots, self._copier(entry, files))
        except RequestError as error:
            if error.code is Code.INVALID_ARGUMENT:
                self._watches[entry] = Watch(files, files)
            raise
        self._watches[entry] = Watch(files, files)
        return adapter

    async def scan(self) -> None:
        known = set(self.entries)  # taken first, since `look_for` may find more than the listing does
        names = await asyncio.to_thread(self._list)
        if names is not None:
            gone = [name for name in known - names if name not in self._locks]
            new = [name for name in names if name not in self.entries]
            for name in gone:
                self._watches.pop(entry := self.entries.pop(name), None)
                entry.become(self._snapshots, None)
            self._enter(new)
        watches = self._watches.copy()
        stamps = await asyncio.to_thread(lambda: [folders.stamp(entry.folder) for entry in watches])
        for entry, files in zip(watches, stamps, strict=True):
            watch = watches[entry]
            if self._watches[entry] is not watch or entry.key in self._locks:
                continue  # a request has read it since
            if watch.is_due(files, time.monotonic()):
                self._locks.start(entry.key, partial(self._refresh, entry, watch))
            elif files == watch.read and entry.version:
                entry.error = None

    def _list(self) -> set[str] | None:
        """None if there is nothing new to tell."""
        try:
            ctime, now_s = self._root.stat().st_ctime, time.monotonic()
            if ctime == self._listed_ctime and now_s - self._listed_s < RELIST_S:
                return None
            self._listed_ctime, self._listed_s = ctime, now_s
            return folders.list_names(self._root)
        except FileNotFoundError:
            return set()
        except OSError as error:
            log.warning("adapters.dir cannot be listed: %s", error)
            return None

    def _enter(self, names: Iterable[str]) -> None:
        for name in names:
            self.entries.setdefault(name, Entry(name, "folder", self._root / name))

    def _copier(self, entry: Entry, files: Stamp) -> Fill:
        return partial(folders.copy, entry.folder, limit_bytes=self._limit, root=self._root, expected=files)

    async def _refresh(self, entry: Entry, watch: Watch) -> None:
        old = entry.version
        try:
            version = await self._snapshots.take(label(entry.key), self._copier(entry, watch.seen))
        except RequestError as error:
            log.warning("the new files of adapter %s cannot be used: %s", quote(entry.key), error)
            if isinstance(error, Incomplete) and old and not watch.incomplete:
                entry.error, watch.incomplete = error.message, True
                return
            entry.become(self._snapshots, None, error.message)
            # After a fault of the store's, these files have not been judged, so they are tried again.
            watch.read = watch.seen if error.code is Code.INVALID_ARGUMENT else {}
            watch.incomplete = True
        else:
            entry.become(self._snapshots, version)
            watch.read = watch.seen
            self._snapshots.release(version.adapter.key)

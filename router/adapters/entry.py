"""What the catalogue knows of one name or task id."""

from dataclasses import dataclass
from pathlib import Path

from router.adapters.adapter import AdapterInfo, Source
from router.adapters.folders import Stamp, settle_s
from router.adapters.snapshots import Version
from router.adapters.store import Key


@dataclass(slots=True, eq=False)
class Entry:
    key: Key
    source: Source
    folder: Path  # what its snapshots are made from
    origin: str = ""
    version: Version | None = None  # the latest that was good; its snapshot may have been deleted for room
    error: str | None = None

    # Of those kept in the store
    size: int = 0
    used_s: float = 0

    # Of those in `adapters.dir`
    read: Stamp | None = None  # the files that `version` came from, or else `error`
    seen: Stamp | None = None  # the files at the last look
    seen_s: float = 0  # since when they have been like that

    def is_due(self, files: Stamp, now_s: float) -> bool:
        """Notes how its folder looks now, and says whether it has changed and come to rest."""
        if files != self.seen:
            self.seen, self.seen_s = files, now_s
        return self.read is not None and files != self.read and now_s - self.seen_s >= settle_s(self.read, files)

    def info(self) -> AdapterInfo:
        version = self.version
        return AdapterInfo(
            name=label(self.key),
            source=self.source,
            origin=str(self.folder) if self.source == "folder" else self.origin,
            tenant=None if isinstance(self.key, str) else self.key[0],
            version=version.adapter.key if version else None,
            rank=version.rank if version else None,
            bytes=self.size or (version.size if version else None),
            error=self.error,
        )


def label(key: Key) -> str:
    return key if isinstance(key, str) else f"task-{key[1]}"

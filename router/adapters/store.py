"""The store's folder. Every method blocks, so the catalogue calls them from threads.

format            this layout's version
lock              held by the router that uses the store
kept/<number>/    inline or added weights as they came, with record.json; a higher number replaces a lower one
snapshots/<key>/  what workers read; made again after a restart, so never synced
staging/          folders being written or deleted; they enter and leave the others by one rename
"""

import fcntl
import itertools
import logging
import os
import shutil
import tempfile
import threading
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec

from router.core.errors import SetupError

log = logging.getLogger(__name__)
FORMAT = 1
RECORD = "record.json"

Key = str | tuple[str, int]  # a name, or a tenant and a task id


class Record(msgspec.Struct):
    key: Key
    origin: str = ""


class Stored(NamedTuple):
    record: Record
    folder: Path
    size: int
    used_s: float


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder.absolute()
        self.leftovers: list[Path] = []
        self._lock: BinaryIO | None = None
        self._claiming = threading.Lock()
        self._numbers = itertools.count()

    def claim(self) -> None:
        """Makes the store if there is none, and takes it for this process."""
        with self._claiming:
            if self._lock:
                return
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._check_format()
            lock = (self.folder / "lock").open("ab")
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # the kernel drops it however we end
                self._prepare()
            except OSError as error:
                lock.close()
                if isinstance(error, BlockingIOError):
                    raise SetupError(
                        f"another router is using the adapter store {self.folder}; give each its own `adapters.store`"
                    ) from None
                raise
            self._lock = lock

    def close(self) -> None:
        if self._lock:
            self._lock.close()

    def _check_format(self) -> None:
        if not (marker := self.folder / "format").exists():
            if set(os.listdir(self.folder)) - {"lock", "format.new", "lost+found"}:
                raise SetupError(f"{self.folder} holds other files; set `adapters.store` to a new or empty folder")
        elif (found := marker.read_text(errors="replace").strip()) != str(FORMAT):
            raise SetupError(
                f"the adapter store {self.folder} has format {found[:20]!r}, and this release reads format {FORMAT}. "
                "Upgrade trtllm-router, or set `adapters.store` to another folder"
            )

    def _prepare(self) -> None:
        self.folder.chmod(0o700)
        if not (self.folder / "format").exists():
            (draft := self.folder / "format.new").write_text(f"{FORMAT}\n")
            _sync(draft)
            draft.rename(self.folder / "format")
            _sync(self.folder, self.folder.parent)
        for part in ("kept", "snapshots", "staging"):
            (self.folder / part).mkdir(exist_ok=True)
        _sync(self.folder)
        for snapshot in (self.folder / "snapshots").iterdir():
            self._retire(snapshot)
        self.leftovers = list((self.folder / "staging").iterdir())
        self._numbers = itertools.count(max((int(folder.name) for folder in self._kept()), default=0) + 1)

    def _kept(self) -> list[Path]:
        folders = [folder for folder in (self.folder / "kept").iterdir() if folder.name.isdecimal()]
        return sorted(folders, key=lambda folder: int(folder.name))

    def read(self) -> list[Stored]:
        self.claim()
        found: dict[Key, Stored] = {}
        for folder in self._kept():
            try:
                record = msgspec.json.decode((folder / RECORD).read_bytes(), type=Record)
                kept = Stored(record, folder, size_of(folder), (folder / RECORD).stat().st_mtime)
            except (OSError, msgspec.DecodeError) as error:
                log.warning("skipping the stored adapter %s: %s", folder, error)
                continue
            if record.key in found:  # we stopped between storing one version and deleting the last
                self.delete(found[record.key].folder)
            found[record.key] = kept
        return list(found.values())

    def stage(self) -> Path:
        self.claim()
        return Path(tempfile.mkdtemp(dir=self.folder / "staging"))

    def keep(self, staged: Path, record: Record) -> Path:
        """Once this returns, the adapter survives a crash or a power cut."""
        (staged / RECORD).write_bytes(msgspec.json.encode(record))
        _sync(*staged.iterdir(), staged)
        folder = staged.rename(self.folder / "kept" / str(next(self._numbers)))
        try:
            _sync(folder.parent)
        except OSError:
            folder.rename(staged)  # its sender is told of a failure, so it must not turn up after a restart
            raise
        return folder

    def snapshot(self, key: str) -> Path:
        return self.folder / "snapshots" / key

    def publish(self, staged: Path, key: str) -> None:
        if self.snapshot(key).exists():
            shutil.rmtree(staged)
        else:
            staged.rename(self.snapshot(key))

    def delete(self, folder: Path) -> None:
        retired = self._retire(folder)
        if folder.parent.name == "kept":
            _sync(folder.parent)
        shutil.rmtree(retired)

    def _retire(self, folder: Path) -> Path:
        return folder.rename(self.folder / "staging" / os.urandom(8).hex())


def hollow(folder: Path) -> None:
    """Deletes a kept adapter's weights, and leaves the record that its id was taken."""
    for file in folder.iterdir():
        if file.name != RECORD:
            file.unlink()


def mark_used(times: list[tuple[Path, float]]) -> None:
    for folder, used_s in times:
        with suppress(OSError):  # it may have been dropped since
            os.utime(folder / RECORD, (used_s, used_s))


def link_files(folder: Path, target: Path) -> None:
    for file in folder.iterdir():
        if file.name != RECORD:
            try:
                os.link(file, target / file.name)
            except OSError:  # some network file systems have no hard links
                shutil.copyfile(file, target / file.name)


def size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.iterdir() if file.name != RECORD)


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

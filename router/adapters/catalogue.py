"""One model's adapters, from every source: which version each name and task id stands for now.

Work on one name or id goes through `Turns`. Work that returns an adapter returns it held, and `_in_turn` releases it
once the caller has had the chance to take a hold of its own.
"""

import asyncio
import logging
import os
import shutil
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from router.adapters import folders, triton_format
from router.adapters.adapter import Adapter, AdapterInfo
from router.adapters.base import Array, read_base
from router.adapters.entry import Entry, label
from router.adapters.folders import Incomplete, Stamp
from router.adapters.snapshots import Fill, Snapshots, Version
from router.adapters.store import Key, Record, Store, hollow, link_files, mark_used, size_of
from router.adapters.turns import Turns
from router.config.schema import Adapters
from router.errors import Code, RequestError, SetupError, invalid, quote
from router.model.files import fetch
from router.plan import EngineSpec

log = logging.getLogger(__name__)
SCAN_S = 1.0
STALLED_S = 30.0  # how long an old version serves beside a replacement that is incomplete and not growing
NOT_CACHED = "LoRA task {} not found in cache. Please send LoRA weights with request"  # clients match on this
NAME_RULE = "an adapter's name has 1 to 255 printable characters, no slash, and no dot at the start"


class Catalogue:
    def __init__(
        self,
        settings: Adapters,
        store_folder: Path,
        spec: EngineSpec | None,
        on_change: Callable[[], None] = lambda: None,
    ) -> None:
        self._settings, self._spec, self._on_change = settings, spec, on_change
        self._root = Path(settings.dir).absolute() if settings.dir else None
        self._limit = int(settings.store_limit_gib * 2**30)
        self._store = Store(store_folder)
        self._snapshots = Snapshots(self._store)
        self._turns = Turns()
        # Where two of these have one name, the earlier wins.
        self._hub: dict[Key, Entry] = {}
        self._kept: dict[Key, Entry] = {}
        self._folders: dict[Key, Entry] = {}
        self._kept_size = 0
        self._used: set[Entry] = set()  # inline adapters whose last use the store has yet to hear of

    async def open(self) -> None:
        self._snapshots.base = await asyncio.to_thread(read_base, self._settings, self._spec)
        try:
            if self._settings.store or os.path.exists(self._store.folder):
                for record, folder, size, used_s in await asyncio.to_thread(self._store.read):
                    self._set_kept(record, folder, size).used_s = used_s
        except OSError as error:
            raise SetupError(f"the adapter store cannot be opened ({error}); set `adapters.store`") from error
        for leftover in self._store.leftovers:
            self._snapshots.later(partial(shutil.rmtree, leftover))
        if self._root:
            try:
                self._add_folders(await asyncio.to_thread(folders.list_names, self._root))
            except OSError as error:
                raise SetupError(f"adapters.dir: {self._root} cannot be listed: {error.strerror}") from error
        for name, source in self._settings.hub.items():
            if not folders.is_name(name):
                raise SetupError(f"adapters.hub: {quote(name)} will not do; {NAME_RULE}")
            folder = await asyncio.to_thread(_download, source, f"adapters.hub.{name}")
            self._hub[name] = Entry(name, "hub", folder, source)
            try:
                await self.by_name(name)
            except RequestError as error:
                raise SetupError(f"adapters.hub: {error}") from error

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(SCAN_S)
            await self._scan()
            self._trim()
            self._save_idleness()

    def close(self) -> None:
        self._turns.close()
        self._save_idleness()
        self._snapshots.close()
        self._store.close()

    def __contains__(self, name: str) -> bool:
        return self._find(name) is not None

    def names(self) -> list[str]:
        return sorted(key for key in {*self._hub, *self._kept, *self._folders} if isinstance(key, str))

    def describe(self) -> list[AdapterInfo]:
        entries = (self._folders | self._kept | self._hub).values()
        found = [entry.info() for entry in entries if entry.source != "inline" or entry.size]
        return sorted(found, key=lambda info: (info.source == "inline", info.name))

    async def by_name(self, name: str) -> Adapter:
        return self._ready(name) or await self._in_turn(name, partial(self._load_named, name))

    async def by_task_id(self, tenant: str, task_id: int) -> Adapter:
        key, name = (tenant, task_id), str(task_id)
        ready = self._ready(key if key in self._kept or key in self._turns else name)
        return ready or await self._in_turn(key, partial(self._load_task, key))

    async def put_inline(self, tenant: str, task_id: int, weights: Array, config: Array) -> Adapter:
        key = (tenant, task_id)
        with _about(key):
            triton_format.check_types(weights, config)
        # Begun before its turn, so that many requests which resend the same weights are hashed side by side.
        hashing = asyncio.get_running_loop().run_in_executor(None, triton_format.content_hash, weights, config)

        async def work() -> Adapter:
            digest = await hashing
            if (adapter := self._use(self._kept.get(key))) and digest.startswith(adapter.key):
                return self._held(adapter)
            self._check_room(key, weights.nbytes)
            return await self._keep(Record(key), lambda staged: triton_format.save(staged, weights, config))

        return await self._in_turn(key, work)

    async def add(self, name: str, source: str) -> Adapter:
        if not folders.is_name(name):
            raise invalid(f"{quote(name)} will not do; {NAME_RULE}")

        async def work() -> Adapter:
            if (entry := self._find(name)) and entry.source != "added":
                raise RequestError(Code.ALREADY_EXISTS, f"{_configured(entry)}; choose another name")
            try:
                folder = await asyncio.to_thread(_download, source, "source")
            except (SetupError, OSError) as error:
                raise invalid(str(error)) from error
            return await self._keep(Record(name, source), lambda staged: folders.copy(folder, staged, self._limit))

        return await self._in_turn(name, work)

    async def remove(self, name: str) -> None:
        async def work() -> None:
            if not (entry := self._kept.get(name)):
                other = self._find(name)
                raise invalid(f"{_configured(other)}; remove it there") if other else _unknown(name)
            await self._snapshots.run(partial(self._store.delete, entry.folder), in_order=True)
            self._forget(self._kept, name)
            self._on_change()

        await asyncio.shield(self._turns.start(name, work))

    def hold(self, adapter: Adapter) -> None:
        self._snapshots.hold(adapter.key)

    def release(self, adapter: Adapter) -> None:
        self._snapshots.release(adapter.key)

    async def triton_tensors(self, adapter: Adapter) -> tuple[Array, Array]:
        """The adapter must be held."""
        if adapter.weights is None:
            raise _unknown(adapter.name)
        with _about(adapter.name):
            return await self._snapshots.run(partial(triton_format.tensors, Path(adapter.weights.folder)))

    # Looking up

    def _find(self, key: Key) -> Entry | None:
        return self._hub.get(key) or self._kept.get(key) or self._folders.get(key)

    def _ready(self, key: Key) -> Adapter | None:
        return None if key in self._turns else self._use(self._find(key))

    def _use(self, entry: Entry | None) -> Adapter | None:
        if not entry or not entry.version or entry.version.adapter.key not in self._snapshots:
            return None
        self._snapshots.touch(entry.version.adapter.key)
        if entry.source == "inline":
            entry.used_s = time.time()
            self._used.add(entry)
        return entry.version.adapter

    def _held(self, adapter: Adapter) -> Adapter:
        self.hold(adapter)
        return adapter

    async def _in_turn(self, key: Key, work: Callable[[], Awaitable[Adapter]]) -> Adapter:
        task = self._turns.start(key, work)
        try:
            return await asyncio.shield(task)
        finally:
            task.add_done_callback(self._let_go)  # runs in a later turn of the loop, even if the task is done

    def _let_go(self, task: asyncio.Task[Adapter]) -> None:
        if not task.cancelled() and not task.exception():
            self.release(task.result())

    async def _load_named(self, name: str) -> Adapter:
        may_be_new = name not in self and folders.is_name(name)
        if may_be_new and self._root and await asyncio.to_thread(os.path.isdir, self._root / name):
            self._add_folders({name})
            self._on_change()
        if not (entry := self._find(name)):
            raise _unknown(name)
        return await self._load(entry)

    async def _load_task(self, key: tuple[str, int]) -> Adapter:
        try:
            if entry := self._kept.get(key):
                return await self._load(entry)
            return self._held(await self.by_name(str(key[1])))
        except RequestError as error:
            if error.code is not (Code.INVALID_ARGUMENT if entry else Code.NOT_FOUND):
                raise
            cause = f" (the stored {error})" if entry and entry.size else ""
            raise RequestError(Code.NOT_FOUND, NOT_CACHED.format(key[1]) + cause) from None

    async def _load(self, entry: Entry) -> Adapter:
        if adapter := self._use(entry):
            return self._held(adapter)
        fill: Fill = partial(link_files, entry.folder)
        with _about(entry.key):
            files = None
            if entry.source == "folder":
                files = await asyncio.to_thread(folders.stamp, entry.folder)
                if files and files == entry.read and entry.error and not entry.version:
                    raise invalid(entry.error)
                await asyncio.sleep(folders.unsettled_s(files))
            if entry.source in ("folder", "hub"):
                fill = self._copier(entry, files)
            try:
                version = await self._snapshots.take(label(entry.key), fill)
            except RequestError as error:
                if error.code is Code.INVALID_ARGUMENT:
                    self._settle(entry, None, error.message, files)
                raise
        self._settle(entry, version, None, files)
        return version.adapter

    def _copier(self, entry: Entry, files: Stamp | None) -> Fill:
        root = self._root if entry.source == "folder" else None
        return partial(folders.copy, entry.folder, limit_bytes=self._limit, root=root, expected=files)

    def _settle(self, entry: Entry, version: Version | None, error: str | None, files: Stamp | None = None) -> None:
        old = entry.version
        was_known = old or entry.error
        entry.version, entry.error, entry.read = version, error, files
        if version:
            self._snapshots.own(version.adapter.key)
            self._use(entry)
        if old:
            self._snapshots.disown(old.adapter.key)
        self._trim()
        if was_known and version != old and entry.source != "inline":
            self._on_change()

    def _forget(self, table: dict[Key, Entry], key: Key) -> None:
        entry = table.pop(key)
        self._kept_size -= entry.size
        if entry.version:
            self._snapshots.disown(entry.version.adapter.key)

    # Inline and added adapters

    async def _keep(self, record: Record, fill: Fill) -> Adapter:
        """Nothing that was accepted is touched until the new adapter is valid and safe on disk."""

        def measured(staged: Path) -> int:
            fill(staged)
            return size_of(staged)

        with _about(record.key):
            staged, size = await self._snapshots.stage(measured)
            version = None
            try:
                self._check_room(record.key, size)
                version = await self._snapshots.take(label(record.key), partial(link_files, staged))
                folder = await self._snapshots.run(partial(self._store.keep, staged, record))
            except BaseException:
                self._snapshots.later(partial(shutil.rmtree, staged, ignore_errors=True))
                if version:
                    self.release(version.adapter)
                raise
        if old := self._kept.get(record.key):
            self._drop(old)
        self._settle(self._set_kept(record, folder, size), version, None)
        if isinstance(record.key, str):
            self._on_change()
        return version.adapter

    def _set_kept(self, record: Record, folder: Path, size: int) -> Entry:
        entry = Entry(record.key, "added" if isinstance(record.key, str) else "inline", folder, record.origin)
        self._kept[record.key], entry.size = entry, size
        self._kept_size += size
        return entry

    def _drop(self, entry: Entry) -> None:
        self._forget(self._kept, entry.key)
        self._snapshots.later(partial(self._store.delete, entry.folder))

    def _check_room(self, key: Key, size: int) -> None:
        added = sum(entry.size for entry in self._kept.values() if entry.source == "added" and entry.key != key)
        if added + size > self._limit:
            raise RequestError(
                Code.RESOURCE_EXHAUSTED,
                f"{quote(label(key))} has {size} bytes, and the adapter store has room for "
                f"{max(self._limit - added, 0)}; raise `adapters.store_limit_gib`, or remove an added adapter",
            )

    def _trim(self) -> None:
        def idleness(entry: Entry) -> tuple[bool, float]:
            return bool(entry.version and self._snapshots.is_held(entry.version.adapter.key)), entry.used_s

        if self._kept_size > self._limit:
            inline = [e for e in self._kept.values() if e.source == "inline" and e.size and e.key not in self._turns]
            for entry in sorted(inline, key=idleness):
                if self._kept_size <= self._limit:
                    break
                if str(entry.key[1]) in self:  # the id must not come to mean the adapter that is named by its number
                    self._forget(self._kept, entry.key)
                    self._set_kept(Record(entry.key), entry.folder, 0)
                    self._snapshots.later(partial(hollow, entry.folder))
                else:
                    self._drop(entry)
        self._snapshots.trim(max(self._limit - self._kept_size, self._limit // 4))

    def _save_idleness(self) -> None:
        if self._used:
            self._snapshots.later(partial(mark_used, [(entry.folder, entry.used_s) for entry in self._used]))
            self._used.clear()

    # `adapters.dir`

    def _add_folders(self, names: set[str]) -> None:
        assert self._root
        for name in names:
            self._folders.setdefault(name, Entry(name, "folder", self._root / name))

    async def _scan(self) -> None:
        """Lists the folder, but looks inside only those adapters that have been asked for."""
        if not (root := self._root):
            return
        known = set(self._folders)
        watched = [entry for entry in self._folders.values() if entry.read is not None]
        try:
            names = await asyncio.to_thread(lambda: folders.list_names(root) if root.exists() else set())
        except OSError as error:
            log.warning("adapters.dir cannot be listed: %s", error)
            return
        stamps = await asyncio.to_thread(lambda: [folders.stamp(entry.folder) for entry in watched])
        gone = [name for name in known - names if name not in self._turns]
        for name in gone:
            self._forget(self._folders, name)
        self._add_folders(new := {name for name in names if name not in self._folders})
        for entry, files in zip(watched, stamps, strict=True):
            if entry.is_due(files, time.monotonic()) and entry.key in self._folders and entry.key not in self._turns:
                self._turns.start(entry.key, partial(self._refresh, entry, files))
        if gone or new:
            self._on_change()

    async def _refresh(self, entry: Entry, files: Stamp) -> None:
        try:
            version = await self._snapshots.take(label(entry.key), self._copier(entry, files))
        except RequestError as error:
            if error.message != entry.error:
                log.warning("the new files of adapter %s cannot be used: %s", quote(entry.key), error)
            if isinstance(error, Incomplete) and entry.version and time.monotonic() - entry.seen_s < STALLED_S:
                entry.error = error.message
            elif error.code is Code.INVALID_ARGUMENT:
                self._settle(entry, None, error.message, files)
            else:  # the fault is the store's, so the next request tries again
                self._settle(entry, None, error.message)
        else:
            self._settle(entry, version, None, files)
            self.release(version.adapter)


@contextmanager
def _about(key: Key) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise RequestError(error.code, f"adapter {quote(label(key))} cannot be used: {error}") from error


def _unknown(name: str) -> RequestError:
    return RequestError(Code.NOT_FOUND, f"there is no adapter {quote(name)}; see `trtllm-router adapters list`")


def _configured(entry: Entry) -> str:
    return f"adapter {quote(entry.key)} comes from `adapters.{'hub' if entry.source == 'hub' else 'dir'}`"


def _download(source: str, setting: str) -> Path:
    """Looks before it fetches weights, since a model's name given by mistake would bring many gigabytes."""
    folder = fetch(source, setting, weights=False)
    return fetch(source, setting, weights=True) if (folder / folders.PEFT.config).exists() else folder

"""One model's adapters, from every source: which version each name and task id stands for now.

Work on one name or id goes through `KeyedLock`. Work that returns an adapter returns it held, and `_locked` releases it
once the caller has had the chance to take a hold of its own.
"""

import asyncio
import os
import shutil
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

from router.adapters import folders, triton_format
from router.adapters.base import Array, read_base
from router.adapters.directory import Directory
from router.adapters.entry import Entry, about
from router.adapters.kept import Kept, Trial
from router.adapters.keyed_lock import KeyedLock
from router.adapters.snapshots import Snapshots
from router.adapters.store import Key, Record, Store, link_files
from router.config.schema import Adapters
from router.core.adapter import Adapter, AdapterInfo
from router.core.errors import Code, RequestError, SetupError, invalid, quote
from router.core.messages import Weights
from router.model.files import fetch
from router.plan import EngineSpec

SCAN_S = 1.0
NOT_CACHED = "LoRA task {} not found in cache. Please send LoRA weights with request"  # clients match on this
NAME_RULE = "an adapter's name has 1 to 255 printable characters, no slash, and no dot at the start"


class Catalogue:
    def __init__(self, settings: Adapters, store_folder: Path, spec: EngineSpec | None) -> None:
        self._settings, self._spec = settings, spec
        self._limit = int(settings.store_limit_gib * 2**30)
        self._store = Store(store_folder)
        self._snapshots = Snapshots(self._store)
        self._locks = KeyedLock()
        # Where two of these have one name, the earlier wins.
        self._hub: dict[Key, Entry] = {}
        self._kept = Kept(self._store, self._snapshots, self._limit)
        self._dir = Directory(Path(settings.dir or "").absolute(), self._snapshots, self._locks, self._limit)

    async def open(self) -> None:
        self._snapshots.base = await asyncio.to_thread(read_base, self._settings, self._spec)
        try:
            if self._settings.store or os.path.exists(self._store.folder):
                for stored in await asyncio.to_thread(self._store.read):
                    self._kept.enter(*stored)
        except OSError as error:
            raise SetupError(f"the adapter store cannot be opened ({error}); set `adapters.store`") from error
        for leftover in self._store.leftovers:
            self._snapshots.later(partial(shutil.rmtree, leftover))
        if self._settings.dir:
            await self._dir.open()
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
            start_s = time.monotonic()
            if self._settings.dir:
                await self._dir.scan()
            self._trim()
            self._kept.save_uses()
            # Slow scans come less often, but a change must still take effect within 10 s.
            await asyncio.sleep(min(SCAN_S + 10 * (time.monotonic() - start_s), 2 * SCAN_S))

    def close(self) -> None:
        self._locks.close()
        self._kept.save_uses()
        self._snapshots.close()
        self._store.close()

    def __contains__(self, name: str) -> bool:
        return self._find(name) is not None

    def names(self) -> list[str]:
        return sorted(key for key in self._entries() if isinstance(key, str))

    def describe(self, refusal: Callable[[Weights], str | None] = lambda _: None) -> list[AdapterInfo]:
        found = [entry.info(refusal) for entry in self._entries().values() if entry.source != "inline" or entry.size]
        return sorted(found, key=lambda info: (info.source == "inline", info.name))

    async def by_name(self, name: str) -> Adapter:
        return self._ready(name) or await self._locked(name, partial(self._load_named, name))

    async def by_task_id(self, tenant: str, task_id: int) -> Adapter:
        key, name = (tenant, task_id), str(task_id)
        ready = self._ready(key if key in self._kept.entries or key in self._locks else name)
        return ready or await self._locked(key, partial(self._load_task, key))

    def has_seen(self, tenant: str, task_id: int) -> bool:
        return (tenant, task_id) in self._kept.entries

    async def put_inline(self, tenant: str, task_id: int, weights: Array, config: Array) -> Adapter:
        key = (tenant, task_id)
        with about(key):
            triton_format.check_types(weights, config)
        # Begun before it takes the lock, so that many requests which resend the same weights are hashed side by side.
        hashing = asyncio.get_running_loop().run_in_executor(None, triton_format.content_hash, weights, config)

        async def work() -> Adapter:
            digest = await hashing
            if (adapter := self._use(self._kept.entries.get(key))) and digest.startswith(adapter.key):
                return self._held(adapter)
            with about(key):
                self._kept.check_room(key, weights.nbytes)
                return await self._kept.put(Record(key), partial(triton_format.save, weights=weights, config=config))

        return await self._locked(key, work)

    async def add(self, name: str, source: str, trial: Trial | None = None) -> Adapter:
        if not folders.is_name(name):
            raise invalid(f"{quote(name)} will not do; {NAME_RULE}")

        async def work() -> Adapter:
            if (entry := self._find(name)) and entry.source != "added":
                raise RequestError(Code.ALREADY_EXISTS, f"{_configured(entry)}; choose another name")
            try:
                folder = await asyncio.to_thread(_download, source, "source")
            except (SetupError, OSError) as error:
                raise invalid(str(error)) from error
            with about(name):
                return await self._kept.put(
                    Record(name, source), partial(folders.copy, folder, limit_bytes=self._limit), trial
                )

        return await self._locked(name, work)

    async def remove(self, name: str) -> None:
        async def work() -> None:
            if not (entry := self._kept.entries.get(name)):
                other = self._find(name)
                raise invalid(f"{_configured(other)}; remove it there") if other else _unknown(name)
            await self._kept.remove(entry)

        await asyncio.shield(self._locks.start(name, work))

    def hold(self, adapter: Adapter) -> None:
        self._snapshots.hold(adapter.key)

    def release(self, adapter: Adapter) -> None:
        self._snapshots.release(adapter.key)

    async def triton_tensors(self, adapter: Adapter) -> tuple[Array, Array]:
        """The adapter must be held."""
        if adapter.weights is None:
            raise _unknown(adapter.name)
        with about(adapter.name):
            return await self._snapshots.run(partial(triton_format.tensors, Path(adapter.weights.folder)))

    def _entries(self) -> dict[Key, Entry]:
        return self._dir.entries | self._kept.entries | self._hub

    def _find(self, key: Key) -> Entry | None:
        return self._hub.get(key) or self._kept.entries.get(key) or self._dir.entries.get(key)

    def _ready(self, key: Key) -> Adapter | None:
        return None if key in self._locks else self._use(self._find(key))

    def _use(self, entry: Entry | None) -> Adapter | None:
        if not entry or not entry.version or entry.version.adapter.key not in self._snapshots:
            return None
        self._snapshots.touch(entry.version.adapter.key)
        if entry.source == "inline":
            self._kept.note_use(entry)
        return entry.version.adapter

    def _held(self, adapter: Adapter) -> Adapter:
        self.hold(adapter)
        return adapter

    async def _locked(self, key: Key, work: Callable[[], Awaitable[Adapter]]) -> Adapter:
        async def trimming() -> Adapter:
            adapter = await work()
            self._trim()
            return adapter

        task = self._locks.start(key, trimming)
        try:
            return await asyncio.shield(task)
        finally:
            task.add_done_callback(self._let_go)  # runs in a later turn of the loop, even if the task is done

    def _let_go(self, task: asyncio.Task[Adapter]) -> None:
        if not task.cancelled() and not task.exception():
            self.release(task.result())

    async def _load_named(self, name: str) -> Adapter:
        if self._settings.dir and name not in self:
            await self._dir.look_for(name)
        if not (entry := self._find(name)):
            raise _unknown(name)
        return await self._load(entry)

    async def _load_task(self, key: tuple[str, int]) -> Adapter:
        try:
            if entry := self._kept.entries.get(key):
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
        with about(entry.key):
            if entry.source == "folder":
                return await self._dir.load(entry)
            if entry.source == "hub":
                return await entry.load(self._snapshots, partial(folders.copy, entry.folder, limit_bytes=self._limit))
            self._kept.note_use(entry)
            return await entry.load(self._snapshots, partial(link_files, entry.folder))

    def _trim(self) -> None:
        # Existing servers may hold other weights under a dropped id, from before the router came.
        self._kept.trim(self._locks, self.__contains__ if self._spec else lambda _: True)
        self._snapshots.trim(max(self._limit - self._kept.size, self._limit // 4))


def _unknown(name: str) -> RequestError:
    return RequestError(Code.NOT_FOUND, f"there is no adapter {quote(name)}; see `trtllm-router adapters list`")


def _configured(entry: Entry) -> str:
    return f"adapter {quote(entry.key)} comes from `adapters.{'hub' if entry.source == 'hub' else 'dir'}`"


def _download(source: str, setting: str) -> Path:
    """Looks before it fetches weights, since a model's name given by mistake would bring many gigabytes."""
    folder = fetch(source, setting, weights=False)
    if (folder / folders.PEFT.config).exists() and not os.path.isdir(source):
        folder = fetch(source, setting, weights=True)
        if not (folder / folders.PEFT.weights).exists():
            raise SetupError(f"{setting}: {quote(source)} has no {folders.PEFT.weights}. {folders.NO_PICKLE}")
    return folder

"""Where an engine keeps its adapters: it drops the one that has been idle longest, from the GPU and from the host."""

from collections.abc import Iterable
from enum import IntEnum


class Tier(IntEnum):
    GPU = 0
    HOST = 1
    DISK = 2


class Residency:
    def __init__(self, gpu_slots: int, host_slots: int) -> None:
        self.gpu_slots = gpu_slots
        self.host_slots = max(host_slots, gpu_slots)
        self.running: dict[str, int] = {}  # adapter -> its requests
        self.gpu: dict[str, None] = {}  # this and the next: least recently used first
        self.host: dict[str, None] = {}
        self.pinned: set[str] = set()

    @property
    def free_slots(self) -> int:
        return self.gpu_slots - len(self.running)

    def admits(self, adapter: str) -> bool:
        return adapter in self.running or len(self.running) < self.gpu_slots

    def tier(self, adapter: str) -> Tier:
        return Tier.GPU if adapter in self.gpu else Tier.HOST if adapter in self.host else Tier.DISK

    def acquire(self, adapter: str) -> None:
        self.running[adapter] = self.running.get(adapter, 0) + 1
        self._touch(adapter, self.gpu, self.gpu_slots, ())
        self.warm(adapter)

    def warm(self, adapter: str) -> None:
        if dropped := self._touch(adapter, self.host, self.host_slots, self.pinned):
            self.gpu.pop(dropped, None)

    def release(self, adapter: str) -> None:
        self.running[adapter] -= 1
        if not self.running[adapter]:
            del self.running[adapter]

    def correct(self, gpu: Iterable[str], host: Iterable[str]) -> None:
        """Take the engine's own word. What we have just sent to it will be there by the time that it matters."""
        idle = [adapter for adapter in gpu if adapter not in self.running]
        self.gpu = dict.fromkeys([*idle, *self.running][-self.gpu_slots :])
        self.host = dict.fromkeys([*host, *self.running])

    def _touch(self, adapter: str, cache: dict[str, None], slots: int, kept: Iterable[str]) -> str | None:
        cache.pop(adapter, None)
        cache[adapter] = None
        if len(cache) > slots:
            for idle in cache:
                if idle not in self.running and idle not in kept:
                    del cache[idle]
                    return idle
        return None

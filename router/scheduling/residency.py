"""Where an engine keeps its adapters: it drops the one that has been idle longest, from the GPU and from the host."""

from collections.abc import Container, Iterable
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
        self.free_slots = gpu_slots  # below 0 in the scheduler, while an engine holds a job back until it fits
        self._wide: dict[str, int] = {}  # adapter -> its slots, where that is more than one

    def resize(self, gpu_slots: int, host_slots: int) -> None:
        self.free_slots += gpu_slots - self.gpu_slots
        self.gpu_slots, self.host_slots = gpu_slots, max(host_slots, gpu_slots)

    @property
    def used_slots(self) -> int:
        return self.gpu_slots - max(0, self.free_slots)

    def admits(self, adapter: str, slots: int = 1) -> bool:
        """One that is wider than all the slots together runs alone."""
        return adapter in self.running or slots <= self.free_slots or 0 < self.free_slots == self.gpu_slots

    def tier(self, adapter: str) -> Tier:
        return Tier.GPU if adapter in self.gpu else Tier.HOST if adapter in self.host else Tier.DISK

    def acquire(self, adapter: str, slots: int = 1) -> None:
        sharers = self.running.get(adapter, 0)
        self.running[adapter] = sharers + 1
        self.warm(adapter, slots)
        self._touch(adapter, self.gpu, self.gpu_slots, ())
        if not sharers:
            self.free_slots -= slots

    def warm(self, adapter: str, slots: int = 1) -> None:
        if slots > 1:
            self._wide[adapter] = slots
        for dropped in self._touch(adapter, self.host, self.host_slots, self.pinned):
            self.gpu.pop(dropped, None)
            self._wide.pop(dropped, None)

    def release(self, adapter: str) -> None:
        self.running[adapter] -= 1
        if not self.running[adapter]:
            del self.running[adapter]
            self.free_slots += self._wide.get(adapter, 1)

    def correct(self, gpu: Iterable[str], host: Iterable[str]) -> None:
        """Take the engine's own word. What we have just sent to it will be there by the time that it matters."""
        idle = [adapter for adapter in gpu if adapter not in self.running]
        self.gpu = dict.fromkeys([*idle, *self.running])
        self.host = dict.fromkeys([*host, *self.running])
        self._wide = {adapter: slots for adapter, slots in self._wide.items() if adapter in self.host}
        self._evict(self.gpu, self.gpu_slots, ())

    def _touch(self, adapter: str, cache: dict[str, None], slots: int, kept: Container[str]) -> list[str]:
        cache.pop(adapter, None)
        cache[adapter] = None
        return self._evict(cache, slots, kept)

    def _evict(self, cache: dict[str, None], slots: int, kept: Container[str]) -> list[str]:
        excess = len(cache) - slots + sum([width - 1 for adapter, width in self._wide.items() if adapter in cache])
        dropped = []
        for adapter in cache:
            if excess <= 0:
                break
            if adapter not in self.running and adapter not in kept:
                dropped.append(adapter)
                excess -= self._wide.get(adapter, 1)
        for adapter in dropped:
            del cache[adapter]
        return dropped

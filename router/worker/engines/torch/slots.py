"""Keeps host memory and the model holding the adapters that `Residency` says they hold."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor

from router.core.messages import Limits, Warm, Weights
from router.scheduling.residency import Residency
from router.worker.engines.torch.lora import Lora, Updates


def name_of(adapter: Weights | None) -> str | None:
    return str(adapter.id) if adapter else None


class AdapterSlots:
    def __init__(self, lora: Lora, limits: Limits, step_thread: Executor, on_read: Callable[[], None]) -> None:
        self.residency = Residency(limits.gpu_slots, limits.host_slots)
        self.in_model: set[str] = set()
        self._lora = lora
        self._limits = limits
        self._step_thread = step_thread
        self._reader = ThreadPoolExecutor(1, "adapter-reader")
        self._reads: dict[str, Future[Updates]] = {}
        self._on_read = on_read

    def admits(self, adapter: Weights) -> bool:
        return self.residency.admits(str(adapter.id), self._limits.slots(adapter))

    def acquire(self, adapter: Weights) -> None:
        self.residency.acquire(str(adapter.id), self._limits.slots(adapter))
        self._read(adapter)

    def warm(self, command: Warm) -> None:
        name, pinned = str(command.adapter.id), self.residency.pinned
        (pinned.add if command.pin else pinned.discard)(name)
        self.residency.warm(name, self._limits.slots(command.adapter))
        self._read(command.adapter)

    async def settle(self) -> dict[str, str]:
        """Between steps: evict, and fill slots whose files have been read. Returns why any adapter is unusable."""
        loop, errors = asyncio.get_running_loop(), {}
        for name in self.in_model - self.residency.gpu.keys():
            self.in_model.remove(name)
            await loop.run_in_executor(self._step_thread, self._lora.remove, name)
        for name, read in list(self._reads.items()):
            if not read.done() or read is not self._reads.get(name):
                continue
            try:
                adapter = read.result()
                if name in self.residency.gpu and name not in self.in_model:
                    await loop.run_in_executor(self._step_thread, self._lora.add, name, adapter)
                    self.in_model.add(name)
            except Exception as error:
                errors[name] = f"the adapter cannot be loaded: {error}"
                for tier in (self._reads, self.residency.gpu, self.residency.host):
                    tier.pop(name, None)
        return errors

    def held(self) -> tuple[list[int], list[int]]:
        """The adapters in the model, and those in host memory."""
        gpu = [name for name in self.residency.gpu if name in self.in_model]
        read = {name for name, read in self._reads.items() if read.done() and not read.exception()}
        return list(map(int, gpu)), [int(name) for name in self.residency.host if name in read]

    def _read(self, adapter: Weights) -> None:
        for dropped in self._reads.keys() - self.residency.host.keys():
            self._reads.pop(dropped).cancel()
        if (name := str(adapter.id)) in self.residency.host and name not in self._reads:
            self._reads[name] = self._reader.submit(self._lora.read, adapter.folder)
            loop = asyncio.get_running_loop()
            self._reads[name].add_done_callback(lambda _: loop.call_soon_threadsafe(self._on_read))

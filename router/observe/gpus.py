"""How busy the GPUs are. NVML is asked on demand and in a thread, since a sick driver can block for minutes."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from router.plan import Gpu

Reading = dict[str, Any]

_FRESH_S = 1.0
_PATIENCE_S = 2.0


class GpuMeter:
    def __init__(self) -> None:
        self.gpus: list[Gpu] = []
        self._reading: asyncio.Future[list[Reading]] | None = None
        self._asked_s = -math.inf
        self._started = False

    async def read(self) -> list[Reading]:
        """A figure that the driver withholds is left out."""
        if not self.gpus:
            return []
        now = time.monotonic()
        if self._reading is None or (self._reading.done() and now - self._asked_s > _FRESH_S):
            self._reading, self._asked_s = asyncio.ensure_future(asyncio.to_thread(self._read_all)), now
        reading = self._reading
        if not reading.done():
            await asyncio.wait([reading], timeout=max(0, self._asked_s + _PATIENCE_S - now))
        return reading.result() if reading.done() else [_identity(gpu) for gpu in self.gpus]

    def _read_all(self) -> list[Reading]:
        import pynvml

        readings = [_identity(gpu) for gpu in self.gpus]
        with suppress(pynvml.NVMLError):
            if not self._started:
                pynvml.nvmlInit()
                self._started = True
        figures: dict[str, Callable[[object], float]] = {
            "utilization": lambda device: pynvml.nvmlDeviceGetUtilizationRates(device).gpu / 100,
            "memory_used_bytes": lambda device: pynvml.nvmlDeviceGetMemoryInfo(device).used,
            "memory_total_bytes": lambda device: pynvml.nvmlDeviceGetMemoryInfo(device).total,
            "power_watts": lambda device: pynvml.nvmlDeviceGetPowerUsage(device) / 1000,
            "power_limit_watts": lambda device: pynvml.nvmlDeviceGetPowerManagementLimit(device) / 1000,
            "energy_joules": lambda device: pynvml.nvmlDeviceGetTotalEnergyConsumption(device) / 1000,
        }
        for reading in readings:
            with suppress(pynvml.NVMLError):
                device = pynvml.nvmlDeviceGetHandleByUUID(reading["uuid"])
                for name, figure in figures.items():
                    with suppress(pynvml.NVMLError):
                        reading[name] = figure(device)
        return readings


def _identity(gpu: Gpu) -> Reading:
    return {"index": gpu.index, "label": gpu.label, "uuid": gpu.uuid, "name": gpu.name}

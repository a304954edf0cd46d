"""Holds back jobs that the library would accept, and then starve or die of."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from router.core.messages import Job, Limits
from router.scheduling.residency import Residency


class Gate:
    """Lets in one beam width at a time, and no more than the slots and the KV cache hold, in order of arrival.

    The library's second cache manager would take more than fits, and with no host tier it then deadlocks.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._waiting: dict[asyncio.Event, Job] = {}
        self._inside = 0
        self._width = 0
        self._free_kv_tokens = limits.kv_cache_tokens or math.inf
        self._adapters = Residency(limits.gpu_slots, limits.host_slots)

    @asynccontextmanager
    async def enter(self, job: Job) -> AsyncIterator[None]:
        turn = asyncio.Event()
        self._waiting[turn] = job
        self._admit()
        try:
            await turn.wait()
            yield
        finally:
            if not self._waiting.pop(turn, None):
                self._inside -= 1
                self._free_kv_tokens += _kv_tokens(job)
                if job.adapter:
                    self._adapters.release(str(job.adapter.id))
            self._admit()

    def _admit(self) -> None:
        slot_wanted = False  # then later jobs must not keep the slots busy
        for turn, job in list(self._waiting.items()):
            if self._inside and (job.sampling.beam_width != self._width or _kv_tokens(job) > self._free_kv_tokens):
                return
            if job.adapter:
                adapter, slots = str(job.adapter.id), self._limits.slots(job.adapter)
                slot_wanted |= not self._adapters.admits(adapter, slots)
                if slot_wanted:
                    continue
                self._adapters.acquire(adapter, slots)
            self._inside += 1
            self._free_kv_tokens -= _kv_tokens(job)
            self._width = job.sampling.beam_width
            del self._waiting[turn]
            turn.set()


def _kv_tokens(job: Job) -> int:
    return job.sampling.beam_width * (len(job.prompt) + job.sampling.max_tokens)

"""Holds back jobs that the library would accept, and then starve or die of."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from router.messages import Job


class Gate:
    """Lets in one beam width at a time, and no more adapters than there are slots, in order of arrival."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._waiting: dict[asyncio.Event, Job] = {}
        self._inside = 0
        self._width = 0
        self._adapters: Counter[int] = Counter()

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
                if job.adapter:
                    self._adapters -= Counter([job.adapter.id])
            self._admit()

    def _admit(self) -> None:
        slot_wanted = False  # then later jobs must not keep the slots busy
        for turn, job in list(self._waiting.items()):
            if self._inside and job.sampling.beam_width != self._width:
                return
            if job.adapter:
                slot_wanted |= job.adapter.id not in self._adapters and len(self._adapters) >= self._slots
                if slot_wanted:
                    continue
                self._adapters[job.adapter.id] += 1
            self._inside += 1
            self._width = job.sampling.beam_width
            del self._waiting[turn]
            turn.set()

"""Continuous batching. Jobs join and leave on the event loop; only the model runs in the step thread."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch

from router.core.messages import Failure, Job, Limits, Report, Warm
from router.model.answer import Tokens
from router.sizing.linears import Linears
from router.worker.engines.base import Fault
from router.worker.engines.torch.attention import Cells, Piece
from router.worker.engines.torch.group import Group
from router.worker.engines.torch.model import Model
from router.worker.engines.torch.sampling import sample
from router.worker.engines.torch.slots import AdapterSlots, name_of

PREFILL_TOKENS = {"cpu": 256, "cuda": 1024}  # in one step, beside a token for each decoding job


@dataclass(slots=True)
class _Sequence:
    job: Job
    adapter: str | None
    tokens: list[int]  # the prompt and the answer so far
    cells: Cells
    cached: int = 0

    @property
    def unread(self) -> int:
        return len(self.tokens) - self.cached


class TorchEngine:
    def __init__(self, model: Model, group: Group, limits: Limits) -> None:
        self.limits = limits
        self._model = model
        self._group = group
        self._thread = ThreadPoolExecutor(1, "step")
        self._work = asyncio.Event()
        self._slots = AdapterSlots(model.lora, limits, self._thread, self._work.set)
        self._waiting: dict[int, Job] = {}
        self._running: dict[int, _Sequence] = {}
        self._cells = np.arange(model.cache.size)  # a stack, of which the first `_free` are unused
        self._free = model.cache.size
        self._step_tokens: int | None = None  # a limit, from running out of memory until the engine is next idle

    def linears(self) -> Linears:
        return self._model.lora.linears()

    def known_cause(self, fault: Fault) -> str | None:
        return None

    def start(self, job: Job) -> None:
        self._waiting[job.id] = job
        self._work.set()

    def cancel(self, job_id: int) -> None:
        self._waiting.pop(job_id, None)
        if sequence := self._running.pop(job_id, None):
            self._cells[self._free : self._free + len(sequence.cells)] = sequence.cells
            self._free += len(sequence.cells)
            if sequence.adapter:
                self._slots.residency.release(sequence.adapter)
        self._work.set()

    def warm(self, command: Warm) -> None:
        if self.limits.gpu_slots:
            self._slots.warm(command)
            self._work.set()

    def report(self) -> Report:
        gpu, host = self._slots.held()
        return Report(kv_used_tokens=len(self._cells) - self._free, gpu_adapters=gpu, host_adapters=host)

    async def step(self) -> list[Tokens | Failure]:
        await self._work.wait()
        self._work.clear()
        outputs: list[Tokens | Failure] = [*self._admit()]
        errors = await self._slots.settle()
        outputs += [Failure(s.job.id, errors[s.adapter]) for s in self._running.values() if s.adapter in errors]
        if batch := self._choose():
            outputs += await self._advance(batch)
            self._work.set()
        for output in outputs:
            if isinstance(output, Failure) or output.finished:
                self.cancel(output.id)
        if not self._running:
            self._step_tokens = None
        return outputs

    def _admit(self) -> list[Failure]:
        """First come, first served. Only the base model's jobs pass one that waits for a slot, so slots drain."""
        failures, slot_awaited = [], False
        for job in list(self._waiting.values()):
            adapter, size = name_of(job.adapter), len(job.prompt) + job.sampling.max_tokens
            if adapter and not self.limits.gpu_slots:
                failures.append(Failure(job.id, "this worker has no adapter slots", True))
            elif job.adapter and (slot_awaited or not self._slots.admits(job.adapter)):
                slot_awaited = True
            elif size > self._free or len(self._running) == self.limits.max_batch_size:
                break
            else:
                del self._waiting[job.id]
                self._free -= size
                cells = self._cells[self._free : self._free + size].copy()
                self._running[job.id] = _Sequence(job, adapter, job.prompt + job.generated, cells)
                if job.adapter:
                    self._slots.acquire(job.adapter)
        return failures

    def _choose(self) -> list[tuple[_Sequence, Piece]]:
        """A token for each decoding job, then as much of the oldest prompts as fits."""
        ready = [s for s in self._running.values() if not s.adapter or s.adapter in self._slots.in_model]
        room = self._step_tokens or sum(s.unread == 1 for s in ready) + PREFILL_TOKENS[self._model.device.type]
        batch = []
        for sequence in sorted(ready, key=lambda sequence: sequence.unread > 1):
            if tokens := sequence.tokens[sequence.cached : sequence.cached + room]:
                room -= len(tokens)
                cells = sequence.cells[: sequence.cached + len(tokens)]
                batch.append((sequence, Piece(tokens, cells, sequence.adapter)))
        return sorted(batch, key=lambda pair: pair[0].adapter or "")

    async def _advance(self, batch: list[tuple[_Sequence, Piece]]) -> list[Tokens | Failure]:
        try:
            outputs = await asyncio.get_running_loop().run_in_executor(self._thread, self._run, batch)
        except torch.OutOfMemoryError:
            if self._group.size > 1:
                raise  # the ranks are out of step
            self._step_tokens = sum(len(piece.tokens) for _, piece in batch) // 2 or None
            return [] if self._step_tokens else [Failure(batch[0][0].job.id, "the worker ran out of GPU memory")]
        for sequence, piece in batch:
            sequence.cached = len(piece.cells)
        for output in outputs:
            if isinstance(output, Tokens) and output.id in self._running:
                self._running[output.id].tokens += output.ids
        return outputs

    def _run(self, batch: list[tuple[_Sequence, Piece]]) -> list[Tokens | Failure]:
        pieces = [piece for _, piece in batch]
        self._group.lead(pieces)
        logits = self._model.forward(pieces)
        due = {row: (s.job, s.tokens) for row, (s, piece) in enumerate(batch) if len(piece.tokens) == s.unread}
        return sample(logits[list(due)], list(due.values())) if due else []

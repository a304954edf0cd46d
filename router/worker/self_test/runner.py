"""Runs the self-test's jobs on an engine that serves nobody yet."""

import asyncio
import itertools
import random
from collections.abc import Iterable
from dataclasses import dataclass, field

from router.core.messages import Failure, Job, Sampling, Weights
from router.worker.engines.base import Engine

_SILENCE_S = 120.0  # long enough for a first use to compile its kernels


class JobFailed(Exception):
    """The engine refused or failed one job, and goes on."""


@dataclass
class Run:
    job: Job
    tokens: list[int] = field(default_factory=list)
    cached_tokens: int | None = None
    finished: bool = False


class Runner:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._runs: dict[int, Run] = {}
        self._ids = itertools.count(-2, -1)  # no client's job, nor an engine's own trial, can get their late output
        self._random = random.Random(0)

    def prompt(self, length: int) -> list[int]:
        """Of tokens that are ordinary text: special ones lie at either end of a vocabulary."""
        size = self.engine.limits.vocab_size
        return self._random.choices(range(size // 8, size // 2 + 1), k=length)

    def start(
        self, prompt: list[int], count: int, adapter: Weights | None = None, made: Iterable[int] = (), salt: str = ""
    ) -> Run:
        """Asks for `count` tokens after `made`. With no salt, it shares no cache with any other job."""
        number, made = next(self._ids), list(made)
        sampling = Sampling(max_tokens=len(made) + count, beam_width=min(self.engine.limits.beam_widths))
        salt = f"self-test {salt or number}"
        job = Job(id=number, prompt=prompt, sampling=sampling, adapter=adapter, generated=made, cache_salt=salt)
        run = self._runs[number] = Run(job)
        self.engine.start(job)
        return run

    def cancel(self, run: Run) -> None:
        if self._runs.pop(run.job.id, None):
            self.engine.cancel(run.job.id)

    async def finish(self, *runs: Run) -> list[list[int]]:
        while not all(run.finished for run in runs):
            await self.step()
        return [run.tokens for run in runs]

    async def step(self) -> None:
        try:
            outputs = await asyncio.wait_for(self.engine.step(), _SILENCE_S)
        except asyncio.TimeoutError:
            raise RuntimeError(f"it made no progress for {_SILENCE_S:g} s") from None
        for output in outputs:
            if (run := self._runs.get(output.id)) is None:
                continue
            if isinstance(output, Failure):
                for other in list(self._runs.values()):
                    self.cancel(other)
                raise JobFailed(output.message)
            if not run.tokens:
                run.cached_tokens = output.cached_tokens
            run.tokens += output.ids
            if output.finished:
                run.finished = True
                del self._runs[output.id]

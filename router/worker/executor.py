"""Joins an engine to the router: commands in, and one frame out for each of the engine's steps."""

import asyncio
from dataclasses import dataclass, field

from msgspec.structs import replace

from router.core.messages import (
    PROBE_IDS,
    Cancel,
    Command,
    Failure,
    Heartbeat,
    Hello,
    Job,
    Pace,
    Report,
    Step,
    Warm,
    Weights,
)
from router.link import Link
from router.model.answer import Answer, Tokens
from router.model.tokenizer import Tokenizer
from router.scheduling.slices import slice_end
from router.worker.engines.base import Engine

HEARTBEAT_S = 0.5


@dataclass(slots=True)
class _Running:
    job: Job  # as the router sent it
    answer: Answer
    slice_end: int = 0
    begun: bool = False
    held: list[int] = field(default_factory=list)  # tokens that wait to share a message


class Executor:
    def __init__(self, engine: Engine, tokenizer: Tokenizer, end_ids: list[int]) -> None:
        self._engine = engine
        self._tokenizer = tokenizer
        self._end_ids = end_ids
        self._routers: asyncio.Queue[Link[Command]] = asyncio.Queue()
        self._link: Link[Command] | None = None
        # A new router numbers its requests anew, so the engine gets numbers of our own.
        self._last_number = 0
        self._numbers: dict[int, int] = {}
        self._running: dict[int, _Running] = {}
        self._adapters_seen: dict[int, int] = {}  # -> its slots
        self._reported: Report | None = None
        self._hold_s = 0.0
        self._release: asyncio.TimerHandle | None = None

    async def serve(self, socket_path: str) -> None:
        await asyncio.get_running_loop().create_unix_server(self._accept, socket_path)
        await asyncio.gather(self._run_engine(), self._follow_routers(), self._beat())

    def _accept(self) -> Link[Command]:
        link: Link[Command] = Link(Command, self._obey)
        self._routers.put_nowait(link)
        return link

    async def _follow_routers(self) -> None:
        """Serve one router at a time; each waits for our Hello."""
        while True:
            link = await self._routers.get()
            await link.opened.wait()
            self._link, self._reported = link, self._engine.report()
            link.send(
                Hello(
                    limits=self._engine.limits,
                    end_ids=self._end_ids,
                    adapters_seen=self._adapters_seen,
                    report=_without_probes(self._reported),
                )
            )
            await link.closed.wait()
            self._link = None
            self._obey([Pace(0), *map(Cancel, self._numbers)])  # nobody is left to read them

    def _obey(self, commands: list[Command]) -> None:
        for command in commands:
            match command:
                case Job() if failure := self._refuse(command):
                    self._send_step(Step([], [failure]))
                case Job():
                    self._start(command)
                case Cancel(request) if request in self._numbers:
                    self._engine.cancel(self._numbers[request])
                    self._forget(self._numbers[request])
                case Warm(adapter) if not self._refusal(adapter):
                    self._engine.warm(command)
                case Pace(hold_s):
                    self._hold_s = hold_s

    def _refuse(self, job: Job) -> Failure | None:
        """The router sends no such job. If it did, the answer would be wrong or the GPU would run out of memory."""
        limits, adapter, seen = self._engine.limits, job.adapter, self._adapters_seen
        if adapter is None:
            return None
        if reason := self._refusal(adapter):
            return Failure(job.id, f"the adapter cannot be served: {reason}", client_fault=True)
        lifetime = limits.adapter_lifetime
        if lifetime and adapter.id not in seen and sum(seen.values()) + limits.lifetime_slots(adapter) > lifetime:
            return Failure(job.id, f"this worker's memory for adapters is used up (`adapters.lifetime`: {lifetime})")
        return None

    def _refusal(self, adapter: Weights) -> str | None:
        limits = self._engine.limits
        if limits.outranked_by(adapter.rank):
            return f"its rank is {adapter.rank}, and this engine takes {limits.max_rank} at most"
        return limits.refusal(adapter)

    def _start(self, job: Job) -> None:
        if job.adapter:
            self._adapters_seen[job.adapter.id] = self._engine.limits.lifetime_slots(job.adapter)
        self._start_slice(_Running(job, Answer(job, self._tokenizer)))

    def _start_slice(self, running: _Running) -> None:
        """The engine takes each slice for a job of its own, while the answer keeps the true limits."""
        job, made = running.job, list(running.answer.tokens)
        cached = self._engine.limits.answer_cache
        end = slice_end(len(job.prompt), len(made), job.sampling.max_tokens, job.slice_tokens, cached)
        sampling = replace(job.sampling, max_tokens=end, min_tokens=min(job.sampling.min_tokens, end))
        number = self._last_number = self._last_number + 1
        self._numbers[job.id], self._running[number], running.slice_end = number, running, end
        self._engine.start(replace(job, id=number, sampling=sampling, generated=made))

    def _forget(self, number: int) -> None:
        del self._numbers[self._running.pop(number).job.id]

    async def _run_engine(self) -> None:
        while True:
            outputs = await self._engine.step()
            step, holding = Step([], []), self._hold_s > 0
            for output in outputs:
                if (running := self._running.get(output.id)) is None:
                    continue
                if isinstance(output, Failure):
                    self._forget(output.id)
                    output.id = running.job.id
                    step.failures.append(output)
                elif holding and running.begun and not output.finished and output.logprobs is None:
                    running.held += output.ids
                else:
                    self._add(step, running, output)
            if holding and self._release is None:
                self._release = asyncio.get_running_loop().call_later(self._hold_s, self._release_held)
            if not holding or step.deltas or step.failures:
                self._send_step(step)

    def _release_held(self) -> None:
        self._release, step = None, Step([], [])
        for number, running in list(self._running.items()):
            if running.held:
                self._add(step, running, Tokens(number, []))
        self._send_step(step)

    def _add(self, step: Step, running: _Running, tokens: Tokens) -> None:
        if running.held:
            tokens.ids, running.held = running.held + tokens.ids, []
        if tokens.cached_tokens is not None and not running.answer.tokens:
            step.cached_tokens[running.job.id] = tokens.cached_tokens
        released, made = tokens.finished, len(running.answer.tokens) + len(tokens.ids)
        if running.slice_end <= made < running.job.sampling.max_tokens:
            tokens.finished = False  # only the slice has ended
        delta = running.answer.add(tokens)
        delta.id, running.begun = running.job.id, running.begun or bool(delta.text)
        step.deltas.append(delta)
        if delta.finish:
            self._forget(tokens.id)
            if not released:
                self._engine.cancel(tokens.id)
        elif released:
            self._start_slice(self._running.pop(tokens.id))

    def _send_step(self, step: Step) -> None:
        if (report := self._engine.report()) != self._reported:
            self._reported, step.report = report, _without_probes(report)
        if self._link:
            self._link.send(step)

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            if self._link:
                self._link.send(Heartbeat())


def _without_probes(report: Report) -> Report:
    """The engine holds the self-test's adapters until it needs their room."""
    gpu, host = (
        ids and [adapter for adapter in ids if adapter < PROBE_IDS.start]
        for ids in (report.gpu_adapters, report.host_adapters)
    )
    return Report(kv_used_tokens=report.kv_used_tokens, gpu_adapters=gpu, host_adapters=host)

"""Joins an engine to the router: commands in, and one frame out for each of the engine's steps."""

import asyncio
import os

from router.link import Link
from router.messages import Cancel, Command, Failure, Heartbeat, Hello, Job, Step
from router.model.tokenizer import Tokenizer
from router.worker.answer import Answer
from router.worker.engines.base import Engine

HEARTBEAT_S = 0.5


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
        self._answers: dict[int, tuple[int, Answer]] = {}
        self._adapters_seen: set[int] = set()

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
            self._link = link
            seen, engine = list(self._adapters_seen), self._engine
            link.send(
                Hello(
                    pid=os.getpid(),
                    limits=engine.limits,
                    end_ids=self._end_ids,
                    adapters_seen=seen,
                    report=engine.report(),
                )
            )
            await link.closed.wait()
            self._link = None
            self._obey([Cancel(request) for request in self._numbers])  # nobody is left to read them

    def _obey(self, commands: list[Command]) -> None:
        for command in commands:
            if isinstance(command, Job):
                self._start(command)
            elif isinstance(command, Cancel):
                if (number := self._numbers.get(command.id)) is not None:
                    self._forget(number)
                    self._engine.cancel(number)
            else:
                self._engine.warm(command)

    def _start(self, job: Job) -> None:
        self._last_number += 1
        request, job.id = job.id, self._last_number
        self._numbers[request] = job.id
        self._answers[job.id] = request, Answer(job, self._tokenizer)
        if job.adapter:
            self._adapters_seen.add(job.adapter.id)
        self._engine.start(job)

    def _forget(self, number: int) -> None:
        del self._numbers[self._answers.pop(number)[0]]

    async def _run_engine(self) -> None:
        reported = None
        while True:
            step = Step([], [])
            for output in await self._engine.step():
                if (entry := self._answers.get(output.id)) is None:
                    continue
                request, answer = entry
                if isinstance(output, Failure):
                    self._forget(output.id)
                    step.failures.append(Failure(request, output.message, output.client_fault))
                    continue
                delta = answer.add(output)
                delta.id = request
                step.deltas.append(delta)
                if delta.finish:
                    self._forget(output.id)
                    if not output.finished:
                        self._engine.cancel(output.id)
            if (report := self._engine.report()) != reported:
                step.report = reported = report
            self._send(step)

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_S)
            self._send(Heartbeat())

    def _send(self, event: Step | Heartbeat) -> None:
        if self._link:
            self._link.send(event)

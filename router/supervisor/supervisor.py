"""The parent of the router and of every worker. It starts them, restarts them, and does little else."""

import asyncio
import logging
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

from router.config.schema import Config
from router.control import (
    Changed,
    Drained,
    Listening,
    Ready,
    Refused,
    Reload,
    Reloaded,
    Replace,
    Setup,
    ToSupervisor,
)
from router.core.errors import SetupError
from router.link import Link
from router.plan import Plan
from router.supervisor.launch import python_env, share_package
from router.supervisor.member import Backoff, Member
from router.supervisor.reloading import plan_reload
from router.supervisor.tree import Command, Tree
from router.tasks import Tasks

log = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, plan: Plan, read_config: Callable[[], Config], run_folder: Path, admin_token: str) -> None:
        self.plan = plan
        self.members: dict[str, Member] = {}
        self._read_config = read_config
        self._run_folder = run_folder
        self._admin_token = admin_token
        self._drained = Drained()
        self._router: Tree | None = None
        self._link: Link[ToSupervisor] | None = None
        self._answer: asyncio.Future[str | None] | None = None  # to the last Setup: None, or why it was refused
        self._lives: dict[Member, asyncio.Task[None]] = {}
        self._changed = asyncio.Event()
        self._stopping = asyncio.Event()
        self._reloading = asyncio.Lock()
        self._tasks = Tasks()

    async def run(self, on_started: Callable[[], None]) -> None:
        """Returns after SIGTERM or SIGINT, once running requests have had their grace time."""
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, self._on_stop_signal)
        loop.add_signal_handler(signal.SIGTERM, self._on_stop_signal)
        loop.add_signal_handler(signal.SIGHUP, lambda: self._tasks.spawn(self._reload(asked_by=None)))
        share_package(self._run_folder)
        await loop.create_unix_server(self._accept, self._run_folder / "control")
        self._answer = loop.create_future()
        router, starting = self._tasks.spawn(self._keep_router()), asyncio.create_task(self._start(on_started))
        stopping = asyncio.create_task(self._stopping.wait())
        try:
            await asyncio.wait([starting, stopping], return_when=asyncio.FIRST_COMPLETED)
            if starting.done():
                starting.result()
            await stopping
        finally:
            starting.cancel()
            await self._stop(router)

    async def _start(self, on_started: Callable[[], None]) -> None:
        assert self._answer
        if refusal := await self._answer:
            raise SetupError(refusal)
        self._enrol()
        while any(member.process.state in ("starting", "backoff") for member in self.members.values()):
            self._changed.clear()
            await self._changed.wait()
        processes = [member.process for member in self.members.values()]
        if sum(p.state == "failed" for p in processes) == sum(len(model.workers) for model in self.plan.models):
            raise SetupError(f"no worker could start. {processes[0].worker} failed, {processes[0].error}")
        on_started()

    async def _stop(self, router: asyncio.Task[None]) -> None:
        self._stopping.set()
        if self._router and self._router.pid:
            with suppress(ProcessLookupError):
                os.kill(self._router.pid, signal.SIGTERM)
        await asyncio.wait([router], timeout=self.plan.config.shutdown_grace_s + 5)
        if self._router:
            self._router.stop()
        for member in self.members.values():
            member.process.leaving = True
            member.replace()
        await asyncio.gather(router, *self._lives.values())

    def _on_stop_signal(self) -> None:
        if not self._stopping.is_set():
            log.info("stopping when running requests end; signal again to stop now")
        elif self._router:
            self._router.stop()
        self._stopping.set()

    async def _keep_router(self) -> None:
        argv = [sys.executable, "-m", "router.cli.router_process", str(self._run_folder / "control")]
        command, backoff = Command(argv, python_env(self._run_folder)), Backoff()
        while not self._stopping.is_set():
            started_s = time.monotonic()
            self._router = await Tree.start(command, self._run_folder, partial(print, file=sys.stderr, flush=True))
            if self._stopping.is_set():
                self._router.stop()
            ending = await self._router.wait()
            self._router = None
            self._settle(f"the router {ending}")
            if not self._stopping.is_set():
                delay_s = min(1.0, backoff.after(time.monotonic() - started_s))
                log.error("the router %s; starting another in %g s", ending, delay_s)
                await asyncio.sleep(delay_s)

    def _accept(self) -> Link[ToSupervisor]:
        link: Link[ToSupervisor] = Link(ToSupervisor, self._receive)
        self._tasks.spawn(self._greet(link))
        return link

    async def _greet(self, link: Link[ToSupervisor]) -> None:
        await link.opened.wait()
        self._link = link
        self._send_setup(self.plan)

    def _send_setup(self, plan: Plan) -> None:
        processes, folder = [member.process for member in self.members.values()], str(self._run_folder)
        self._send(
            Setup(
                plan=plan, processes=processes, drained=self._drained, run_folder=folder, admin_token=self._admin_token
            )
        )

    def _send(self, message: Setup | Changed | Reloaded) -> None:
        if self._link:
            self._link.send(message)

    def _receive(self, messages: list[ToSupervisor]) -> None:
        for message in messages:
            match message:
                case Listening():
                    self._settle(None)
                case Refused(reason):
                    self._settle(reason)
                case Ready(worker, address) if worker in self.members:
                    self.members[worker].ready(address)
                case Replace(worker, address, fault, rank, afresh) if worker in self.members:
                    if self.members[worker].process.address == address:
                        self.members[worker].replace(fault, rank, afresh)
                case Drained():
                    self._drained = message
                case Reload():
                    self._tasks.spawn(self._reload(asked_by=self._link))

    def _settle(self, refusal: str | None) -> None:
        if self._answer and not self._answer.done():
            self._answer.set_result(refusal)

    async def _reload(self, asked_by: Link[ToSupervisor] | None) -> None:
        async with self._reloading:
            try:
                plan = await asyncio.to_thread(lambda: plan_reload(self._read_config(), self.plan))
                await self._make_way(plan)
                if (self._answer and not self._answer.done()) or not self._link or self._link.closed.is_set():
                    raise SetupError("the router is still starting")
                self._answer = asyncio.get_running_loop().create_future()
                self._send_setup(plan)
                if refusal := await self._answer:
                    raise SetupError(refusal)
                self.plan, error = plan, None
                self._enrol()
                log.info("reloaded the config")
            except Exception as refused:  # whoever asked waits for an answer
                error, unforeseen = str(refused), not isinstance(refused, SetupError)
                log.error("the new config was refused, and the old one stays: %s", error, exc_info=unforeseen)
            if asked_by:
                asked_by.send(Reloaded(error))

    async def _make_way(self, plan: Plan) -> None:
        """A worker's name is free again only when its last process has ended."""
        names = {worker.id for model in plan.models for worker in model.workers}
        leaving = [member for member in self._lives if member.process.leaving and member.plan.id in names]
        if draining := [member.plan.id for member in leaving if not member.ending]:
            raise SetupError(f"{draining[0]} is still draining after the last reload; reload again when it ends")
        await asyncio.gather(*(self._lives[member] for member in leaving))

    def _enrol(self) -> None:
        """Follow the plan. A member that has left it goes when the router has drained it."""
        wanted = {w.id: (model, w) for model in self.plan.models for w in model.workers if not w.url}
        for name, member in self.members.items():
            if name in wanted:
                member.follow(*wanted.pop(name))
            else:
                member.leave()
        for name, (model, plan) in wanted.items():
            member = self.members[name] = Member(model, plan, self._run_folder, partial(self._publish, name))
            self._lives[member] = self._tasks.spawn(self._live(member))

    async def _live(self, member: Member) -> None:
        gpus = set(member.plan.gpus)
        leaving = [old for old in self._lives if old.process.leaving and old is not member]
        await asyncio.gather(*(self._lives[old] for old in leaving if gpus.intersection(old.plan.gpus)))
        await member.run()
        del self.members[member.plan.id], self._lives[member]
        self._drained.workers = [name for name in self._drained.workers if name != member.plan.id]

    def _publish(self, name: str) -> None:
        self._send(Changed(self.members[name].process))
        self._changed.set()

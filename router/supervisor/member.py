"""One worker's processes over time: start, watch, back off, start again."""

import asyncio
import itertools
import logging
import re
import time
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from router.control import ProcessState
from router.core.errors import SetupError
from router.plan import ModelPlan, Slots, WorkerPlan
from router.supervisor.launch import worker_command
from router.supervisor.tree import Tree, read_lines

log = logging.getLogger(__name__)

# In a row. A worker that has served before has shown that its settings are sound, and gets more.
FAILED_STARTS, FAILED_STARTS_AFTER_SERVING = 3, 8
_RANK_STEP = 8

_starts = itertools.count()


class Backoff:
    _FIRST_S, _LONGEST_S, _HEALTHY_S = 0.1, 30.0, 10.0

    def __init__(self) -> None:
        self._delay_s = 0.0

    def after(self, served_s: float) -> float:
        """The pause before the next start."""
        self._delay_s = 0.0 if served_s > self._HEALTHY_S else self._delay_s
        self._delay_s = min(self._LONGEST_S, 2 * self._delay_s or self._FIRST_S)
        return self._delay_s


class Member:
    def __init__(self, model: ModelPlan, plan: WorkerPlan, run_folder: Path, publish: Callable[[], None]) -> None:
        self.model = model
        self.plan = plan
        self.process = ProcessState(worker=plan.id)
        self._run_folder = run_folder
        self._publish = publish
        self._launched_with = self._launch_settings()
        self._tree: Tree | None = None
        self._lines: deque[str] = deque(maxlen=15)
        self._errors: deque[str] = deque(maxlen=5)
        self._ready_s: float | None = None
        self._has_served = False
        self._fault: str | None = None
        self._switched_off: dict[str, str] = {}  # what its processes have found to fail
        self._found_cause = False  # the last process added to that
        self._asked_rank = 0  # the highest that the router has asked its slots to hold
        self._rank = self._served_rank = 0  # what its next process gets, and what the last one that served had
        self._asked = asyncio.Event()  # to be replaced, or to go

    @property
    def ending(self) -> bool:
        return self._asked.is_set()

    def ready(self, address: str) -> None:
        if address == self.process.address and self._ready_s is None:
            self._ready_s, self._has_served = time.monotonic(), True
            self._served_rank = self._rank
            self.process.state, self.process.error = "ready", None
            log.info("%s is ready", self.plan.id)
            self._publish()

    def replace(self, fault: str | None = None, rank: int = 0, afresh: bool = False) -> None:
        """End its process, if it has one; and start the next now, unless it is leaving or at fault."""
        self._fault = fault
        if afresh:
            self._switched_off, self._rank, self._asked_rank, self._served_rank = {}, 0, 0, 0
        if rank > self._asked_rank:
            self._rank = self._asked_rank = rank
        self._asked.set()
        if self._tree:
            self._tree.stop()

    def follow(self, model: ModelPlan, plan: WorkerPlan) -> None:
        """Take a reload's settings. The router has a stale process replaced when its turn comes."""
        self.model, self.plan = model, plan
        self.process.stale = self._launched_with != self._launch_settings()
        if self.process.state == "failed" or (self.process.state == "backoff" and self.process.stale):
            self.replace()
        self._publish()

    def leave(self) -> None:
        self.process.leaving = True
        if self.process.address is None:
            self.replace()
        self._publish()

    async def run(self) -> None:
        backoff, failed_starts = Backoff(), 0
        while not self.process.leaving:
            try:
                ending = await self._run_once()
            except (OSError, SetupError) as error:  # a full disk, say, or no memory for a new process
                ending = f"could not be started ({error})"
            if self.process.leaving:
                return
            if self._asked.is_set() and self._fault is None:
                failed_starts = 0
            elif self._found_cause:
                continue  # it has found the cause itself, so this is still its first start
            else:
                failed_starts = 0 if self._ready_s else failed_starts + 1
                if failed_starts >= FAILED_STARTS and self._rank > self._served_rank:
                    log.error(
                        "%s does not start for rank %d, so it goes back to its old slots", self.plan.id, self._rank
                    )
                    failed_starts, self._rank = 0, self._served_rank
                hopeless = failed_starts >= (FAILED_STARTS_AFTER_SERVING if self._has_served else FAILED_STARTS)
                served_s = time.monotonic() - (self._ready_s or time.monotonic())
                await self._pause(ending, None if hopeless else backoff.after(served_s))
                if self._asked.is_set():
                    backoff, failed_starts = Backoff(), 0
            self.process.restarts += 1

    async def _run_once(self) -> str:
        process, limit_s = self.process, self.model.settings.start_timeout_s
        self._asked.clear()
        self._lines.clear()
        self._errors.clear()
        self._ready_s = self._fault = None
        self._found_cause = False
        if process.stale:
            self._has_served, self._switched_off = False, {}
        self._launched_with, process.stale = self._launch_settings(), False
        process.rank, start = self._asked_rank, next(_starts)
        command, address = worker_command(self.model, self._amended_plan(), self._run_folder, start)
        with closing(await asyncio.start_unix_server(self._read_rank, self._run_folder / f"{start}.log")):
            self._tree = await Tree.start(command, self._run_folder, self._on_line)
            process.state, process.pid, process.address = "starting", self._tree.pid, address
            log.info("%s is starting (pid %s)", self.plan.id, process.pid)
            self._publish()
            if self._asked.is_set():
                self._tree.stop()
            timer = asyncio.get_running_loop().call_later(limit_s, self._check_started, limit_s)
            ending = await self._tree.wait()
            timer.cancel()
        self._tree = process.pid = process.address = None
        with suppress(FileNotFoundError):
            found = msgspec.json.decode((self._run_folder / f"{start}.retry").read_bytes())
            self._found_cause = bool(found.keys() - self._switched_off.keys())
            self._switched_off |= found
        for path in self._run_folder.glob(f"{start}.*"):
            path.unlink()
        return ending

    def _amended_plan(self) -> WorkerPlan:
        if (spec := self.plan.spec) is None:
            return self.plan
        slots = spec.slots and _widened(spec.slots, self._rank)
        return replace(self.plan, spec=replace(spec, slots=slots, switched_off=self._switched_off))

    def _launch_settings(self) -> object:
        settings = self.model.settings
        return self.plan, settings.env, settings.python, settings.mpirun, settings.stall_s, settings.prefill_stall_s

    def _check_started(self, limit_s: float) -> None:
        if self._ready_s is None:
            self.replace(f"it was not ready within {limit_s:g} s (`start_timeout_s`)")

    async def _pause(self, ending: str, delay_s: float | None) -> None:
        """With no delay, until an operator asks for a restart."""
        process = self.process
        process.state = "failed" if delay_s is None else "backoff"
        stopped_by_us = self._fault and self._fault != "its process ended"
        process.error = (self._fault if stopped_by_us else f"it {ending}") or ""
        if cause := self._likely_cause():
            process.error += f": {cause.removeprefix('error: ')}"
        then = "giving up until `trtllm-router restart`" if delay_s is None else f"starting again in {delay_s:g} s"
        last = "".join(f"\n    {line}" for line in self._lines) if self._ready_s is None else ""
        log.error("%s failed, %s; %s%s", self.plan.id, process.error, then, last and f"\n  Its last lines:{last}")
        self._asked.clear()
        self._publish()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._asked.wait(), delay_s)

    def _likely_cause(self) -> str | None:
        """mpirun has the last word, and much to say, so a rank's own error may have scrolled out of the last lines."""
        if self._ready_s:
            return next((error for error in reversed(self._errors) if error in self._lines), None)
        return self._errors[-1] if self._errors else self._lines[-1][:500] if self._lines else None

    async def _read_rank(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer):
            await read_lines(reader, partial(self._on_line, rank=int(await reader.readline() or 0)))

    def _on_line(self, line: str, rank: int | None = None) -> None:
        self._lines.append(line)
        if re.search(r"(^error|Error|Exception): ", line):
            self._errors.append(line[:500])
        log.info("%s", line, extra={"worker": self.plan.id, "rank": rank})


def _widened(slots: Slots, rank: int) -> Slots:
    """Fewer and wider slots, in the same memory."""
    rank = min(slots.max_rank, -(-rank // _RANK_STEP) * _RANK_STEP)
    if rank <= slots.rank:
        return slots
    gpu, host = (max(1, count * slots.rank // rank) for count in (slots.gpu, slots.host))
    # The copies that a process never frees are as large as each adapter is, whatever the slots.
    return replace(slots, rank=rank, gpu=gpu, host=host, lifetime_rank=slots.lifetime_rank or slots.rank)

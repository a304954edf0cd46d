"""A command and every process under it, run by a keeper."""

import asyncio
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE

_KEEPER = Path(__file__).with_name("keeper.py")


@dataclass(frozen=True)
class Command:
    argv: list[str]
    env: dict[str, str]


class Tree:
    def __init__(self, keeper: asyncio.subprocess.Process, pid: int | None, on_line: Callable[[str], None]) -> None:
        assert keeper.stderr
        self.pid = pid  # None if the command could not be run
        self._keeper = keeper
        self._output = asyncio.create_task(read_lines(keeper.stderr, on_line))

    @classmethod
    async def start(cls, command: Command, run_folder: Path, on_line: Callable[[str], None]) -> Tree:
        # A session of its own keeps Ctrl-C, and signals to the supervisor's group, from ending it out of turn.
        keeper = await asyncio.create_subprocess_exec(
            *(sys.executable, str(_KEEPER), str(run_folder), *command.argv),
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
            env=command.env,
            start_new_session=True,
        )
        assert keeper.stdout
        return cls(keeper, int(await keeper.stdout.readline() or 0) or None, on_line)

    def stop(self) -> None:
        if self._keeper.stdin and not self._keeper.stdin.is_closing():
            self._keeper.stdin.write(b".")

    async def wait(self) -> str:
        """Return how it ended, once every process is gone and its GPU memory with it."""
        code = await self._keeper.wait()
        await self._output
        with suppress(ValueError):
            return f"was killed by {signal.Signals(code - 128 if code > 0 else -code).name}"
        return f"exited with status {code}"


async def read_lines(stream: asyncio.StreamReader, on_line: Callable[[str], None]) -> None:
    while not stream.at_eof():
        with suppress(ValueError):  # a line past the reader's limit is dropped
            if line := (await stream.readline()).decode(errors="replace").rstrip():
                on_line(line.rpartition("\r")[2])  # of a progress bar, its last state

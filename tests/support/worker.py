"""A real worker process, driven over its link as the router drives it."""

import asyncio
import itertools
import os
import subprocess
import sys
import tempfile
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

import msgspec
import psutil

from router.core.messages import Delta, Event, Failure, Hello, Job, Sampling, Step
from router.link import Link
from router.model.shape import read_shape
from router.model.tokenizer import find_tokenizer
from router.plan import EngineSpec, Slots
from tests.support.files import ALL_MODULES


def engine_spec(engine, folder, **changes):
    fields = {"shape": read_shape(Path(folder)), "max_seq_len": 512, "max_batch_size": 16}
    fields["slots"] = Slots(gpu=2, host=4, rank=16, max_rank=16, modules=list(ALL_MODULES))
    fields["tokenizer"] = changes.pop("tokenizer", None) or find_tokenizer(Path(folder), False)
    return EngineSpec(engine=engine, folder=str(folder), **fields | changes)


@contextmanager
def worker_process(spec, env=None, launcher=(), python=sys.executable):
    """Yields the process, which has its socket's path as `socket`."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "spec").write_bytes(msgspec.json.encode(spec))
        command = [*launcher, python, "-m", "router.worker", f"{folder}/spec", f"{folder}/socket"]
        process = subprocess.Popen(command, env=os.environ | (env or {}))
        process.socket = f"{folder}/socket"
        try:
            yield process
        finally:
            with suppress(psutil.Error):
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
            process.kill()
            process.wait()


class Connection:
    def __init__(self):
        self.link = Link(Event, self._receive)
        self.hello = asyncio.get_running_loop().create_future()
        self.steps = []
        self.report = None
        self._outputs = {}
        self._ids = itertools.count(1)

    def _receive(self, events):
        for event in events:
            if isinstance(event, Hello):
                self.hello.set_result(event)
            elif isinstance(event, Step):
                self.steps.append(event)
                self.report = event.report or self.report
                for output in (*event.deltas, *event.failures):
                    self._outputs[output.id].put_nowait(output)

    @property
    def limits(self):
        return self.hello.result().limits

    def start(self, prompt, adapter=None, generated=(), slice_tokens=0, **sampling):
        job = Job(id=next(self._ids), prompt=prompt, sampling=Sampling(**sampling), adapter=adapter)
        job.generated, job.slice_tokens = list(generated), slice_tokens
        self._outputs[job.id] = asyncio.Queue()
        self.link.send(job)
        return job.id

    async def next_output(self, job_id):
        return await asyncio.wait_for(self._outputs[job_id].get(), 120)

    async def finish(self, job_id):
        """The rest of the answer as one Delta, or its Failure."""
        whole = Delta(job_id, [], "")
        while not whole.finish:
            if isinstance(output := await self.next_output(job_id), Failure):
                return output
            whole.absorb(output)
        return whole

    async def generate(self, prompt, **job):
        return await self.finish(self.start(prompt, **job))


@asynccontextmanager
async def connect(process):
    connection = Connection()
    while True:
        assert process.poll() is None, "the worker died"
        with suppress(OSError):
            await connection.link.connect(process.socket)
            break
        await asyncio.sleep(0.05)
    try:
        await connection.hello
        yield connection
    finally:
        connection.link.close()
        await connection.link.closed.wait()

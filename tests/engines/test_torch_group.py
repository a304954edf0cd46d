"""Tensor parallelism under a real MPI launcher."""

import asyncio

import psutil

from tests.support.mpi import LOOPBACK, listening, private_launcher
from tests.support.reference import reference_tokens
from tests.support.worker import connect, engine_spec, worker_process

PROMPTS = [[21518, 1380, 314], list(range(100, 400)), [7]]


async def test_three_ranks_give_the_answers_of_one_and_end_together(tiny_model):
    launcher, spec = private_launcher("mpich", "mpiexec.gforker"), engine_spec("torch", tiny_model, tensor_parallel=3)
    with worker_process(spec, launcher=[launcher, "-n", "3"]) as process:
        async with connect(process) as worker:
            answers = await asyncio.gather(*(worker.generate(prompt, max_tokens=10) for prompt in PROMPTS))
            assert [answer.tokens for answer in answers] == [reference_tokens(tiny_model, p, 10) for p in PROMPTS]
            assert worker.limits.gpu_slots == 0
            ranks = psutil.Process(process.pid).children(recursive=True)
            assert len(ranks) == 3 and listening(process.pid) <= LOOPBACK
            next(rank for rank in ranks if rank.environ()["PMI_RANK"] == "0").kill()
            assert not psutil.wait_procs(ranks, timeout=60)[1]

"""What a worker does for every engine, with the engine in this process so that a test can set its limits."""

import asyncio
import tempfile
from contextlib import asynccontextmanager
from types import SimpleNamespace

from router.messages import PROBE_IDS, Job, Sampling, Warm, Weights
from router.model.tokenizer import find_tokenizer, load_tokenizer
from router.plan import Slots
from router.worker.executor import Executor
from tests.engines.test_sim import load
from tests.support.worker import connect


@asynccontextmanager
async def executing(engine, folder):
    with tempfile.TemporaryDirectory() as run:
        executor = Executor(engine, load_tokenizer(find_tokenizer(folder, False)), [])
        task = asyncio.create_task(executor.serve(f"{run}/socket"))
        try:
            async with connect(SimpleNamespace(socket=f"{run}/socket", poll=lambda: None)) as worker:
                yield worker
        finally:
            task.cancel()


def slots(**changes):
    return Slots(**{"gpu": 4, "host": 8, "rank": 16, "max_rank": 64, "modules": []} | changes)


async def test_the_lifetime_budget_is_never_passed_and_the_self_test_spends_none_of_it(tiny_model):
    engine, probe = load(tiny_model, slots=slots(lifetime=2)), Weights(PROBE_IDS[0], "")
    engine.start(Job(id=0, prompt=[5], sampling=Sampling(max_tokens=1), adapter=probe))
    await engine.step()
    async with executing(engine, tiny_model) as worker:
        hello = worker.hello.result()
        assert not (hello.adapters_seen or hello.report.gpu_adapters or hello.report.host_adapters)
        *served, refused, again = [
            await worker.generate([5], adapter=Weights(n, ""), max_tokens=2) for n in (1, 2, 3, 1)
        ]
        assert "adapters.lifetime" in refused.message and not refused.client_fault
        assert served[0].tokens == again.tokens != served[1].tokens
        assert sorted(worker.report.gpu_adapters) == sorted(worker.report.host_adapters) == [1, 2]


async def test_an_adapter_with_a_refused_part_is_neither_run_nor_warmed(tiny_model):
    engine, wrong = load(tiny_model), Weights(1, "", parts=("attention", "MLP"))
    engine.limits.refused_parts = {"MLP": "its weights changed nothing"}
    async with executing(engine, tiny_model) as worker:
        worker.link.send(Warm(wrong))
        failure = await worker.generate([5], adapter=wrong, max_tokens=2)
        assert failure.client_fault and "its weights changed nothing" in failure.message
        assert (await worker.generate([5], adapter=Weights(2, "", parts=("attention",)), max_tokens=2)).tokens
        assert worker.report.host_adapters == [2]


async def test_with_no_slots_an_adapter_is_not_answered_by_the_base_model(tiny_model):
    async with executing(load(tiny_model, slots=None), tiny_model) as worker:
        failure = await worker.generate([5], adapter=Weights(1, ""), max_tokens=2)
        assert failure.client_fault and "without adapters" in failure.message

"""What a worker does for every engine, with the engine in this process so that a test can set its limits."""

import asyncio
import tempfile
from contextlib import asynccontextmanager
from importlib import import_module
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from router.core.messages import PROBE_IDS, Cancel, Job, Pace, Sampling, Warm, Weights
from router.model.tokenizer import find_tokenizer, load_tokenizer
from router.plan import Slots
from router.worker.engines.trtllm.gate import Gate
from router.worker.executor import Executor
from tests.engines.test_sim import load
from tests.support.files import write_adapter
from tests.support.worker import connect, engine_spec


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


async def test_a_wide_adapter_spends_its_width_of_the_budget_and_one_too_wide_is_refused(tiny_model):
    async with executing(load(tiny_model, slots=slots(lifetime=5)), tiny_model) as worker:
        ranks = enumerate((64, 32, 16, 65), 1)
        wide, over, narrow, too_wide = [
            await worker.generate([5], adapter=Weights(n, "", rank), max_tokens=2) for n, rank in ranks
        ]
        assert wide.tokens and narrow.tokens and "used up" in over.message
        assert too_wide.client_fault and "64 at most" in too_wide.message


@pytest.mark.parametrize("hold_s", [0, 0.01])
async def test_a_slice_can_end_inside_a_character_or_a_stop_string(tiny_model, hold_s):
    engine, text = load(tiny_model), "𓀀𓀁𓀂 and 𓀃𓀄𓀅 then 𓀆 END 𓀇𓀈𓀉"
    script, make = load_tokenizer(find_tokenizer(tiny_model, False)).encode(text, False), engine._next

    def scripted(sequence, finished):
        tokens = make(sequence, finished)
        tokens.ids = [script[len(sequence.tokens) - 2]]
        return tokens

    engine._next, engine.start = scripted, Mock(wraps=engine.start)
    async with executing(engine, tiny_model) as worker:
        worker.link.send(Pace(hold_s))
        job = {"max_tokens": len(script), "min_tokens": 5, "slice_tokens": 1}
        whole = await worker.generate([5], **job)
        assert (whole.text, whole.tokens, whole.finish) == (text, script, "length")
        asked = [call.args[0].sampling for call in engine.start.call_args_list]
        assert [(one.max_tokens, one.min_tokens) for one in asked[:6]] == [(n, min(n, 5)) for n in range(1, 7)]
        stopped = await worker.generate([5], stop=["then 𓀆 END"], **job)
        assert (stopped.text, stopped.finish) == (text[: text.index("then")], "stop")


async def test_a_cancel_reaches_a_later_slice(tiny_model):
    engine = load(tiny_model, {"speed": 1.0})
    async with executing(engine, tiny_model) as worker:
        job = worker.start([5], max_tokens=500, slice_tokens=2)
        for _ in range(3):
            await worker.next_output(job)
        worker.link.send(Cancel(job))
        await worker.generate([5], max_tokens=1)
        assert engine.report().kv_used_tokens == 0


@pytest.mark.parametrize("name", ["sim", "torch"])
async def test_a_wide_adapter_gets_its_turn_and_slots_never_overflow(tiny_model, tmp_path, name):
    spec = engine_spec(name, tiny_model, slots=slots(gpu=3, host=4, rank=4, max_rank=8))
    engine = import_module(f"router.worker.engines.{name}").load(spec, load_tokenizer(spec.tokenizer))
    ranks = {1: 4, 2: 4, 3: 4, 4: 8}
    adapters = {n: Weights(n, str(write_adapter(tmp_path / str(n), tiny_model, n, r)), r) for n, r in ranks.items()}
    async with executing(engine, tiny_model) as worker:
        order = [1, 2, 3, 4, 1, 2, 3, 1, 2, 3]
        jobs = [worker.start([5], adapter=adapters[n], max_tokens=3 + 2 * at) for at, n in enumerate(order)]
        await asyncio.gather(*map(worker.finish, jobs))
    ended = [delta.id for step in worker.steps for delta in step.deltas if delta.finish]
    assert ended.index(jobs[3]) < ended.index(jobs[4])
    for report in filter(None, (step.report for step in worker.steps)):
        assert sum(map(ranks.get, report.gpu_adapters)) <= 12 and sum(map(ranks.get, report.host_adapters)) <= 16


async def test_the_gate_counts_an_adapter_by_its_width_and_lets_none_pass_it(tiny_model):
    gate, inside, leave = Gate(load(tiny_model, slots=slots()).limits), [], [asyncio.Event() for _ in range(4)]

    async def run(number, rank):
        job = Job(id=number, prompt=[5], sampling=Sampling(max_tokens=1), adapter=Weights(number, "", rank))
        async with gate.enter(job):
            inside.append(number)
            await leave[number].wait()

    tasks = [asyncio.create_task(run(*job)) for job in enumerate((16, 16, 48, 16))]
    for number, expected in enumerate(([0, 1], [0, 1, 2], [0, 1, 2, 3], [0, 1, 2, 3])):
        await asyncio.sleep(0)
        assert inside == expected
        leave[number].set()
        await tasks[number]

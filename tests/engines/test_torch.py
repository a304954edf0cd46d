"""The torch engine in a real worker, against transformers' and peft's own answers."""

import asyncio
import random
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

from router.core.messages import Cancel, Failure, Warm, Weights
from tests.support.files import ALL_MODULES, write_adapter
from tests.support.reference import reference_tokens
from tests.support.worker import engine_spec, worker_process

PROMPT = [21518, 1380, 314]


def prompt_of(length):
    return random.Random(length).sample(range(3, 49000), length)


def rewrite(adapter, change):
    path = Path(adapter.folder, "adapter_model.safetensors")
    save_file(change(load_file(path)), path)


@pytest.fixture(scope="module")
def process(tiny_model):
    with worker_process(engine_spec("torch", tiny_model, max_seq_len=1024, kv_cache_tokens=2000)) as process:
        yield process


@pytest.fixture
def new_adapter(tiny_model, tmp_path):
    def write(seed, **settings):
        folder = write_adapter(tmp_path / str(seed), tiny_model, seed, **settings)
        return Weights(hash(folder) % 2**63, str(folder))

    return write


async def test_greedy_tokens_are_peft_s_own_alone_and_in_a_mixed_batch(worker, tiny_model, new_adapter):
    one_layer = new_adapter(4, layers_to_transform=[1], alpha_pattern={"v_proj": 20})
    rewrite(one_layer, lambda tensors: {name: value for name, value in tensors.items() if ".layers.1." in name})
    two_ranks = new_adapter(5, rank_pattern={"layers.0.self_attn.q_proj": 2})
    halves = {"lora_A": slice(2), "lora_B": (slice(None), slice(2))}
    rewrite(
        two_ranks,
        lambda tensors: {
            name: value[halves[name.split(".")[-2]]].copy() if "0.self_attn.q" in name else value
            for name, value in tensors.items()
        },
    )
    adapters = [None, new_adapter(1), new_adapter(2, rank=16, modules=ALL_MODULES), one_layer, two_ranks]
    adapters.append(new_adapter(3, modules=["down_proj"], use_rslora=True))
    cases = [(prompt_of(length), adapter) for length in (1, 9, 300) for adapter in adapters]
    expected = [reference_tokens(tiny_model, prompt, 12, adapter and adapter.folder) for prompt, adapter in cases]
    assert len(set(map(tuple, expected[6:12]))) == 6
    assert [(await worker.generate(p, adapter=a, max_tokens=12)).tokens for p, a in cases] == expected

    async def arrive(after_steps, prompt, adapter):
        await worker.generate([1], max_tokens=after_steps)
        return (await worker.generate(prompt, adapter=adapter, max_tokens=12)).tokens

    assert await asyncio.gather(*(arrive(1 + n * 5 % 13, *case) for n, case in enumerate(cases))) == expected


async def test_a_long_prompt_is_read_in_chunks_between_other_jobs_tokens(worker, tiny_model):
    long, short = worker.start(prompt_of(1000), max_tokens=5), worker.start(PROMPT, max_tokens=1000)
    assert (await worker.finish(long)).tokens == reference_tokens(tiny_model, prompt_of(1000), 5)
    assert worker.report.kv_used_tokens <= worker.limits.kv_cache_tokens == 2000
    await worker.next_output(short)  # it had to wait for room
    before = len(worker.steps)
    second = worker.start(prompt_of(900), max_tokens=1)
    await worker.finish(second)
    reading = [step for step in worker.steps[before:] if step.deltas]
    assert len(reading) >= 4
    assert all(short in [delta.id for delta in step.deltas] for step in reading)


async def test_slots_drop_the_adapter_idle_longest_but_not_a_pinned_one(worker, new_adapter):
    pinned, *others = [new_adapter(seed) for seed in range(7)]
    worker.link.send(Warm(pinned, pin=True))
    for adapter in others:
        await worker.generate(PROMPT, adapter=adapter, max_tokens=1)
    ids = [adapter.id for adapter in others]
    assert (worker.report.gpu_adapters, worker.report.host_adapters) == (ids[-2:], [pinned.id, *ids[-3:]])
    Path(pinned.folder, "adapter_model.safetensors").unlink()
    assert (await worker.generate(PROMPT, adapter=pinned, max_tokens=1)).finish == "length"
    assert worker.report.kv_used_tokens == 0
    worker.link.send(Warm(pinned))


async def test_a_job_that_waits_for_a_slot_is_not_overtaken_by_busy_adapters(worker, new_adapter):
    first, second, third = map(new_adapter, range(3))
    holders = [worker.start(PROMPT, adapter=adapter, max_tokens=500) for adapter in (first, second)]
    waiting, later = (worker.start(PROMPT, adapter=adapter, max_tokens=500) for adapter in (third, first))
    await worker.generate(PROMPT, max_tokens=3)
    assert not {waiting, later} & {delta.id for step in worker.steps for delta in step.deltas}
    worker.link.send(Cancel(holders[0]))
    await worker.next_output(waiting)
    assert set(worker.report.gpu_adapters) == {second.id, third.id}


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda tensors: {name.replace("layers.1", "layers.9"): v for name, v in tensors.items()}, "matches no"),
        (lambda tensors: {name: value[:2] for name, value in tensors.items()}, "of shape"),
        (lambda tensors: {name: value for name, value in tensors.items() if "lora_A" in name}, "needs a lora_B"),
        (lambda tensors: {name: value * 1e30 for name, value in tensors.items()}, "not finite"),
        (lambda tensors: {}, "no tensors"),
    ],
)
async def test_an_unusable_adapter_fails_its_own_jobs_only(worker, tiny_model, new_adapter, damage, cause):
    bad, good = new_adapter(1), new_adapter(2)
    rewrite(bad, damage)
    failure, *answers = await asyncio.gather(
        *(worker.generate(PROMPT, adapter=adapter, max_tokens=8) for adapter in (bad, good, None))
    )
    assert isinstance(failure, Failure) and cause in failure.message
    assert [a.tokens for a in answers] == [reference_tokens(tiny_model, PROMPT, 8, f) for f in (good.folder, None)]


async def test_penalties_bias_and_bad_words_match_transformers(worker, tiny_model):
    plain = reference_tokens(tiny_model, PROMPT, 20)
    for ours, theirs in [
        ({"repetition_penalty": 0.5}, {"repetition_penalty": 0.5}),
        ({"logit_bias": {77: 9.0}}, {"sequence_bias": [[[77], 9.0]]}),
        ({"bad_ids": [plain[2:4], plain[8:9]]}, {"bad_words_ids": [plain[2:4], plain[8:9]]}),
        ({"min_tokens": 6, "end_ids": plain[3:4]}, {"min_new_tokens": 6, "end_ids": plain[3:4]}),
    ]:
        answer = await worker.generate(PROMPT, max_tokens=20, **ours)
        assert answer.tokens == reference_tokens(tiny_model, PROMPT, 20, **theirs) != plain


async def test_a_seeded_answer_with_penalties_resumes_unchanged(worker):
    job = {"max_tokens": 12, "temperature": 1.0, "seed": 2**64 - 1, "top_p": 0.9, "frequency_penalty": -2.0}
    whole = (await worker.generate(PROMPT, **job)).tokens
    assert (await worker.generate(PROMPT, generated=whole[:5], **job)).tokens == whole[5:]
    assert (await worker.generate(PROMPT, **job | {"seed": 0})).tokens != whole


async def test_extreme_settings_touch_no_other_job(worker, tiny_model):
    greedy = [{}, {"temperature": 1e-30}, {"temperature": 5e-324}, {"bad_ids": [[10**9]], "end_ids": [-1]}]
    greedy += [{"temperature": 2.0} | cut for cut in ({"top_k": 1}, {"top_p": 1e-30}, {"min_p": 1.0})]
    wild = [{"temperature": 1e308, "top_k": 10**9}, {"repetition_penalty": 5e-324}, {"logit_bias": {5: 1e308}}]
    wild += [{"temperature": 1.0, "frequency_penalty": -1e308, "presence_penalty": 1e308, "repetition_penalty": 1e308}]
    hopeless = {"bad_ids": [[token] for token in range(worker.limits.vocab_size)]}
    jobs = [*greedy, *wild, hopeless]
    *answers, failure = await asyncio.gather(*(worker.generate(PROMPT, max_tokens=6, **job) for job in jobs))
    assert [a.tokens for a in answers[: len(greedy)]] == len(greedy) * [reference_tokens(tiny_model, PROMPT, 6)]
    assert {answer.finish for answer in answers} == {"length"}
    assert failure.client_fault and "every token" in failure.message

"""The trtllm engine keeps clear of the traps that test_trtllm_standin.py shows."""

import asyncio
import shutil
from contextlib import ExitStack

import pytest

from router.core.errors import SetupError
from router.core.messages import Failure, Guide, Job, Sampling, Weights
from router.plan import Slots
from router.worker.engines import trtllm
from router.worker.engines.trtllm.setup import Setup
from tests.support.files import write_adapter
from tests.support.trtllm import FLAVOURS, standin_imported, standin_spec

PROMPT = [5, 6, 7]
TORCH_SAMPLER = {"sampler_type": "TorchSampler"}
every_flavour = pytest.mark.parametrize("flavour", FLAVOURS)


@pytest.fixture
async def load(tiny_model, tmp_path, monkeypatch):
    """Loads the engine in this process, once in a test."""
    monkeypatch.setattr(trtllm.engine, "STATS_EVERY_S", 0.02)
    monkeypatch.setattr(trtllm.engine, "TORCH_ABORT_S", 0.5)
    with ExitStack() as stack:

        def load(flavour="1.2", standin=(), **changes):
            stack.enter_context(standin_imported(flavour, **dict(standin)))
            engine = trtllm.load(standin_spec(flavour, tiny_model, tmp_path, **changes), None)
            stack.callback(engine._llm.shutdown)
            return engine

        yield load


@pytest.fixture
def adapters(tiny_model, tmp_path):
    return [Weights(n, str(write_adapter(tmp_path / f"adapter{n}", tiny_model, n))) for n in range(4)]


def slots(**changes):
    return Slots(**{"gpu": 1, "host": 1, "rank": 16, "max_rank": 16, "modules": ["q_proj", "v_proj"]} | changes)


def job(number=1, prompt=PROMPT, adapter=None, cache_salt="", max_tokens=12, **sampling):
    sampling = Sampling(max_tokens=max_tokens, **sampling)
    return Job(id=number, prompt=prompt, adapter=adapter, cache_salt=cache_salt, sampling=sampling)


async def run(engine, *jobs):
    """Each job's tokens or its Failure, in the order in which they ended."""
    made, ended = {each.id: [] for each in jobs}, {}
    for each in jobs:
        engine.start(each)
    while len(ended) < len(jobs):
        for output in await asyncio.wait_for(engine.step(), 30):
            if isinstance(output, Failure):
                ended[output.id] = output
            elif output.id in made:
                made[output.id] += output.ids
                ended |= {output.id: made[output.id]} if output.finished else {}
    return ended


async def one(engine, **fields):
    return (await run(engine, job(**fields)))[1]


@pytest.mark.parametrize(
    ("flavour", "args", "refused", "lifetime"),
    [
        ("1.2", {}, "", 3),
        ("1.2", TORCH_SAMPLER, "seed min_p repetition_penalty presence_penalty frequency_penalty bad_ids", 3),
        ("1.2-engine", {}, "logprobs", 3),
        ("1.3", {}, "", 3),
        ("1.3", {"guided_decoding_backend": None}, "guide", 3),
    ],
)
async def test_limits_tell_what_would_be_ignored_and_whether_adapters_leak(load, flavour, args, refused, lifetime):
    limits = load(flavour, engine_args=args, slots=slots(lifetime=3)).limits
    assert (set(limits.refused), limits.adapter_lifetime) == (set(refused.split()), lifetime)
    assert all("engine_args" in reason for reason in limits.refused.values())


@pytest.mark.parametrize(("version", "old"), [("1.2.1", True), ("1.3.0rc11", True), ("1.3.0rc26", False)])
def test_early_candidates_of_1_3_count_as_1_2(tiny_model, tmp_path, version, old):
    setup = Setup(standin_spec("1.3", tiny_model, tmp_path, slots=slots(lifetime=3)), version)
    assert ("sampler_type" in setup.args, setup.args.get("cuda_graph_config", "on") is None) == (old, old)


@every_flavour
async def test_temperature_alone_samples_anew_each_time(load, flavour):
    engine = load(flavour)
    greedy = await one(engine)
    answers = [greedy, *[await one(engine, temperature=1.0, max_tokens=12) for _ in range(2)]]
    assert len(set(map(tuple, answers))) == 3
    assert await one(engine, temperature=1.0, top_p=0.0) == greedy
    assert await one(engine, temperature=1.0, seed=-1) == await one(engine, temperature=1.0, seed=-1)


@pytest.mark.parametrize(
    ("flavour", "args", "sampling", "words"),
    [
        ("1.2", {}, {"logprobs": 0, "temperature": 0.5}, "temperature"),
        ("1.2", {}, {"top_k": 2000, "temperature": 1.0}, "at most 1024"),
        ("1.2", TORCH_SAMPLER, {"logprobs": 1, "temperature": 1.0}, "sampled tokens"),
        ("1.2", TORCH_SAMPLER, {"min_tokens": 2, "end_ids": [2]}, "min_tokens"),
        ("1.3", {}, {"guide": Guide("json"), "min_tokens": 5}, "min_tokens"),
        ("1.3", {"max_beam_width": 2}, {"beam_width": 2, "logprobs": 0}, "beam search"),
    ],
)
async def test_settings_that_cannot_go_together_are_the_clients_fault(load, flavour, args, sampling, words):
    failure = await one(load(flavour, engine_args=args), **sampling)
    assert failure.client_fault
    assert words in failure.message


@every_flavour
async def test_a_complete_guide_ends_the_answer_without_end_ids(load, flavour):
    engine = load(flavour)
    tokens = await one(engine, guide=Guide("ebnf_grammar", 'root ::= "yes"'))
    assert engine._llm.tokenizer.decode(tokens, False) == "yes"


@every_flavour
async def test_adapters_take_turns_in_a_full_host_cache(load, adapters, flavour):
    engine = load(flavour, slots=slots())
    order = [adapters[0], adapters[1], adapters[0], None]
    ended = await run(engine, *(job(n, adapter=adapter) for n, adapter in enumerate(order)))
    assert list(ended) == [0, 3, 1, 2]  # the base model waits for nobody, and the hot adapter does not cut in
    assert ended[0] == ended[2] != ended[1]


@pytest.mark.parametrize("flavour", ["1.2", "1.2-engine"])
async def test_aborted_jobs_keep_their_slot_until_the_library_lets_go(load, adapters, flavour):
    engine = load(flavour, slots=slots(), max_batch_size=2)
    for number in (2, 3, 4):  # the last waits inside the library, so on PyTorch it never answers
        engine.start(job(number, adapter=adapters[0], max_tokens=500))
    await engine.step()
    for number in (2, 3, 4):
        engine.cancel(number)
    assert len(await one(engine, adapter=adapters[1])) == 12


@pytest.mark.parametrize(("flavour", "changes"), [("1.2", {"slots": None}), ("1.2-engine", {"build": {"lora": False}})])
async def test_without_lora_an_adapter_is_refused(load, adapters, flavour, changes):
    assert "without adapters" in load(flavour, **changes).limits.refusal(adapters[0])


@pytest.mark.parametrize("flavour", ["1.2", "1.3"])
async def test_a_bad_word_of_several_tokens_changes_only_its_last_token(load, flavour):
    engine = load(flavour)
    plain = await one(engine)
    banned = await one(engine, bad_ids=[plain[2:5]])
    assert banned[:4] == plain[:4] and banned[4] != plain[4] and len(banned) == 12
    assert banned[5:] == await one(engine, prompt=PROMPT + banned[:5], max_tokens=7)
    last = await one(engine, bad_ids=[plain[-2:]])
    assert last[:-1] == plain[:-1] and last[-1] != plain[-1]
    assert (await one(engine, bad_ids=[[PROMPT[-1], plain[0]]]))[0] != plain[0]


async def test_a_guide_gets_bad_words_as_text_or_refuses_them(load):
    engine = load()
    encode, guide = engine._llm.tokenizer.encode, Guide("regex", "[0-9]{3}")
    plain = await one(engine, guide=guide)
    assert (await one(engine, guide=guide, bad_ids=[plain[:2]]))[:2] != plain[:2]
    failure = await one(
        engine, guide=guide, bad_ids=[[encode(letter, add_special_tokens=False)[0] for letter in "the"]]
    )
    assert failure.client_fault and "tokenised as text is" in failure.message


@pytest.mark.parametrize(
    ("max_seq_len", "args", "refused"),
    [(131072, {}, True), (131072, {"sampler_type": "TRTLLMSampler"}, False), (8192, {}, False)],
)
def test_log_probabilities_that_would_slow_every_step_are_refused(tiny_model, tmp_path, max_seq_len, args, refused):
    spec = standin_spec("1.2", tiny_model, tmp_path, max_batch_size=256, max_seq_len=max_seq_len, engine_args=args)
    assert ("128 MiB" in Setup(spec, "1.2.1").limits(None).refused.get("logprobs", "")) == refused


async def test_the_library_is_never_given_more_than_its_kv_cache_holds(load):
    engine, most = load("1.3", kv_cache_tokens=512), 0
    running = asyncio.create_task(run(engine, *(job(n, max_tokens=200) for n in range(4))))
    while not running.done():
        most = max(most, len(engine._llm._executor.active))
        await asyncio.sleep(0.001)
    assert most == 2 and [len(tokens) for tokens in running.result().values()] == 4 * [200]


async def test_a_built_engine_runs_one_beam_width_at_a_time(load):
    engine = load("1.2-engine", max_beam_width=3)
    ended = await run(engine, *(job(n, beam_width=width) for n, width in enumerate([1, 3, 2, 1])))
    assert [(number, len(tokens)) for number, tokens in ended.items()] == [(n, 12) for n in range(4)]


async def test_a_dead_loop_ends_the_worker(load, monkeypatch):
    monkeypatch.setattr(trtllm.engine, "REVIVAL_S", 0.1)
    engine = load(standin={"poison": 666})
    with pytest.raises(RuntimeError, match=r"answered nothing.*illegal memory access"):  # and fails no job first
        await run(engine, job(1, max_tokens=500), job(2, prompt=[666]))


async def test_a_requests_own_error_does_not_end_the_worker(load, adapters, monkeypatch):
    monkeypatch.setattr(trtllm.engine, "REVIVAL_S", 1.0)
    engine = load()
    shutil.rmtree(adapters[0].folder)
    ended = await run(engine, job(1, prompt=[10**6]), job(2, adapter=adapters[0]))
    assert "out of range" in ended[1].message
    assert "does not exist" in ended[2].message
    while len(engine._tasks) > 1:  # until the check is over
        await asyncio.sleep(0.05)
    assert len(await one(engine)) == 12


async def test_each_step_is_one_iteration_and_reports_the_kv_cache(load):
    engine = load(standin={"step_s": 0.02}, host_kv_cache_tokens=30_000)
    for number in range(4):
        engine.start(job(number, max_tokens=400, cache_salt=f"tenant{number}"))
    while not engine.report().kv_used_tokens:
        await engine.step()
    assert {output.id for output in await engine.step()} == {0, 1, 2, 3}
    assert [request.cache_salt for request in engine._llm._executor.active] == [f"tenant{n}" for n in range(4)]
    while engine.report().kv_used_tokens != 4 * 416:
        await engine.step()
    for number in range(4):
        engine.cancel(number)
    assert engine.report().kv_used_tokens == 0
    while engine._llm._executor.active:
        await asyncio.sleep(0.01)


async def test_chunks_of_a_long_prompt_count_as_progress(load):
    engine = load(engine_args={"max_num_tokens": 1})
    engine.start(job(prompt=400 * [5]))
    assert await engine.step() == []


@pytest.mark.parametrize(
    ("flavour", "build", "most"),
    [
        ("1.2", {}, 19999),
        ("1.2-engine", {}, 19999),
        ("1.2-engine", {"max_num_tokens": 15000, "plugins": {"use_paged_context_fmha": False}}, 15000),
    ],
)
async def test_the_longest_prompt_in_the_limits_is_served(load, flavour, build, most):
    engine = load(flavour, max_seq_len=20000, build=build | {"max_seq_len": 20000})
    assert engine.limits.max_prompt_tokens == most
    assert len(await one(engine, prompt=most * [5], max_tokens=1)) == 1


@pytest.mark.parametrize(("free", "got"), [(400_000, 9600), (10_000, 9600), (400, 384)])
async def test_kv_cache_is_the_planned_size_whatever_is_free_or_else_measured(load, free, got):
    limits = load(standin={"free_tokens": free}, kv_cache_tokens=9600, host_kv_cache_tokens=30_000).limits
    assert (limits.kv_cache_tokens, limits.host_kv_cache_tokens, limits.max_seq_len) == (got, 30_000, min(got, 512))


def test_attention_data_parallelism_multiplies_the_room_but_not_the_longest_request(tiny_model, tmp_path):
    spec = standin_spec("1.3", tiny_model, tmp_path, tensor_parallel=3, engine_args={"enable_attention_dp": True})
    limits = Setup(spec, "1.3.0").limits(400)
    assert (limits.max_batch_size, limits.kv_cache_tokens, limits.max_seq_len) == (48, 1200, 400)


async def test_engine_args_win_and_nested_ones_merge(load):
    args = {"max_batch_size": 3, "allreduce_strategy": "NCCL", "kv_cache_config": {"enable_block_reuse": False}}
    engine = load(engine_args=args, kv_cache_tokens=9600)
    assert engine._llm.args.allreduce_strategy == "NCCL"
    assert (engine.limits.max_batch_size, engine.limits.prefix_cache, engine.limits.kv_cache_tokens) == (3, False, 9600)


@pytest.mark.parametrize(
    ("flavour", "changes", "words"),
    [
        ("1.1.0", {}, "too old"),
        ("1.2.0", {}, "wrong answers after a request is cancelled"),
        ("1.3.0rc10", {}, "wrong answers after a request is cancelled"),
        ("1.2-engine", {"standin": {"version": "1.3.0"}}, "set `model` to the checkpoint"),
        ("1.2", {"engine_args": {"max_bach_size": 1}}, "max_bach_size; check `engine_args`"),
        ("1.2", {"engine_args": {"kv_cache_config": {"size": 1}}}, "'size'"),
        ("1.2", {"engine_args": {"tensor_parallel_size": 2}}, "set `tensor_parallel`"),
        ("1.2", {"engine_args": {"num_postprocess_workers": 2}}, "remove `num_postprocess_workers`"),
        ("1.2", {"engine_args": {"lora_config": {"lora_target_modules": ["attn_q"]}}}, "skip adapters' weights"),
        ("1.2", {"engine_args": {"lora_config": {"max_cpu_loras": 1}}}, "at least as large"),
        ("1.2", {"slots": slots(modules=["lm_head"])}, "no 'lm_head'"),
        ("1.2", {"standin": {"free_tokens": 1}}, "no room for the KV cache"),
        ("1.2-engine", {"slots": slots(max_rank=128)}, "lower `adapters.max_rank`"),
        ("1.2-engine", {"max_beam_width": 2, "build": {"max_beam_width": 1}}, "lower `max_beam_width`"),
    ],
)
async def test_a_bad_set_up_says_what_to_change(load, flavour, changes, words):
    with pytest.raises(SetupError, match=f"(?i){words}"):
        load(flavour, **changes)

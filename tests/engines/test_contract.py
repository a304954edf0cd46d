"""What every engine must do, tested through a real worker process.

TRTLLM_TEST_MODEL and TRTLLM_TEST_PYTHON add the real TensorRT-LLM (docs/tensorrt-llm.md).
"""

import asyncio
import json
import os
import re
from pathlib import Path

import msgspec
import pytest

from router.core.messages import Cancel, Guide, Weights
from router.model.tokenizer import find_tokenizer, load_tokenizer, named_tokens
from tests.support.files import write_adapter
from tests.support.trtllm import FLAVOURS, standin_env, standin_spec
from tests.support.worker import connect, engine_spec, worker_process

PROMPT = [21518, 1380, 314]
REAL_MODEL = os.environ.get("TRTLLM_TEST_MODEL")
ENGINES = ["sim", "torch", *(f"trtllm-{flavour}" for flavour in FLAVOURS), *(["trtllm-real"] if REAL_MODEL else [])]


@pytest.fixture(scope="module", params=ENGINES)
def engine(request):
    return request.param


@pytest.fixture(scope="module")
def spec(engine, request, tmp_path_factory):
    if engine == "trtllm-real":
        words = find_tokenizer(Path(os.environ.get("TRTLLM_TEST_TOKENIZER", REAL_MODEL)), False)
        spec = engine_spec("trtllm", REAL_MODEL, tokenizer=words, kv_cache_tokens=16384)
    elif engine.startswith("trtllm"):
        model, scratch = request.getfixturevalue("tiny_model"), tmp_path_factory.mktemp("engine")
        spec = standin_spec(engine.removeprefix("trtllm-"), model, scratch, {"max_beam_width": 3})
    else:
        spec = engine_spec(engine, request.getfixturevalue("tiny_model"))
    if build := spec.shape.build:
        spec.engine_args, spec.max_beam_width = {"gather_generation_logits": True}, build.max_beam_width
    return spec


def start(engine, spec):
    if engine == "trtllm-real":
        return worker_process(spec, python=os.environ["TRTLLM_TEST_PYTHON"])
    flavour = engine.removeprefix("trtllm-")
    return worker_process(spec, standin_env(flavour) if flavour in FLAVOURS else None)


@pytest.fixture(scope="module")
def process(engine, spec):
    with start(engine, spec) as process:
        yield process


@pytest.fixture
async def beam_worker(engine, spec, worker):
    """TensorRT-LLM's PyTorch backend serves one width only, so its beams need a worker of their own."""
    if spec.engine == "trtllm" and not spec.shape.build:
        with start(engine, msgspec.structs.replace(spec, max_beam_width=3)) as process:
            async with connect(process) as connection:
                yield connection
    else:
        yield worker


@pytest.fixture(scope="module")
def end_id(spec):
    return load_tokenizer(spec.tokenizer).special_ids[named_tokens(spec.tokenizer)["eos_token"]]


@pytest.fixture(scope="module")
def adapters(spec, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return [Weights(n, str(write_adapter(root / str(n), spec.folder, n, rank=3 + n))) for n in range(1, 7)]


def needs(worker, feature):
    if feature in worker.limits.refused:
        pytest.skip(f"refused: {worker.limits.refused[feature]}")


async def test_greedy_answer_has_its_length_and_its_text(worker, spec):
    answer = await worker.generate(PROMPT, max_tokens=12)
    assert (len(answer.tokens), answer.finish) == (12, "length")
    decode = load_tokenizer(spec.tokenizer).decode
    assert decode(PROMPT, True) + answer.text == decode(PROMPT + answer.tokens, True)
    assert (await worker.generate(PROMPT, max_tokens=12)).tokens == answer.tokens
    assert (await worker.generate([*PROMPT, 253], max_tokens=12)).tokens != answer.tokens


async def test_end_token_ends_the_answer_but_not_before_min_tokens(worker):
    tokens = (await worker.generate(PROMPT, max_tokens=8)).tokens
    ended = await worker.generate(PROMPT, max_tokens=8, end_ids=[tokens[3]])
    assert (ended.tokens, ended.finish) == (tokens[: tokens.index(tokens[3])], "stop")
    assert len((await worker.generate(PROMPT, max_tokens=8, min_tokens=6, end_ids=[tokens[3]])).tokens) >= 6


async def test_stop_words_work_beside_an_end_token(worker):
    whole = await worker.generate(PROMPT, max_tokens=12)
    stop = whole.text[8:14]
    answer = await worker.generate(PROMPT, max_tokens=12, stop=[stop], end_ids=[2])
    assert (answer.text, answer.stop) == (whole.text[: whole.text.index(stop)], stop)


async def test_bad_words_are_never_made(worker):
    needs(worker, "bad_ids")
    tokens = (await worker.generate(PROMPT, max_tokens=8)).tokens
    assert tokens[0] not in (await worker.generate(PROMPT, max_tokens=8, bad_ids=[tokens[:1]], end_ids=[2])).tokens
    pair = (await worker.generate(PROMPT, max_tokens=8, bad_ids=[tokens[:2]])).tokens
    assert pair[0] == tokens[0]
    assert pair[1] != tokens[1]


async def test_a_seed_repeats_its_answer_in_any_batch(worker):
    needs(worker, "seed")
    job = {"max_tokens": 8, "temperature": 1.0, "seed": 7}
    alone = await worker.generate(PROMPT, **job)
    *_, together = await asyncio.gather(worker.generate([5], **job | {"seed": 8}), worker.generate(PROMPT, **job))
    assert together.tokens == alone.tokens


async def test_each_token_has_its_log_probability(worker):
    needs(worker, "logprobs")
    wanted = min(1, worker.limits.max_logprobs)
    answer = await worker.generate(PROMPT, max_tokens=5, logprobs=wanted)
    assert len(answer.logprobs) == 5
    for p in answer.logprobs:
        assert p.logprob <= 0
        assert p.alternatives == wanted * [(p.token, pytest.approx(p.logprob))]


async def test_the_models_own_end_token_is_ordinary_unless_listed(worker, end_id):
    needs(worker, "logit_bias")
    job = {"max_tokens": 4, "logit_bias": {end_id: 100.0}}
    for end_ids in ([], [end_id + 1]):
        assert (await worker.generate(PROMPT, end_ids=end_ids, **job)).tokens == 4 * [end_id]
    assert (await worker.generate(PROMPT, end_ids=[end_id + 1, end_id], **job)).tokens == []


@pytest.mark.parametrize("penalty", ["repetition_penalty", "presence_penalty", "frequency_penalty"])
async def test_a_penalty_ends_repetition_and_survives_a_resume(worker, engine, penalty):
    needs(worker, penalty)
    if engine == "sim":
        pytest.skip("it has no scores to penalise")
    plain = (await worker.generate(PROMPT, max_tokens=1)).tokens[0]
    job = {"max_tokens": 8, "logit_bias": {plain: 30.0}}
    assert (await worker.generate(PROMPT, **job)).tokens == 8 * [plain]
    job[penalty] = 100.0
    tokens = (await worker.generate(PROMPT, **job)).tokens
    assert tokens[0] == plain not in tokens[1:]
    assert (await worker.generate(PROMPT, generated=tokens[:3], **job)).tokens == tokens[3:]
    in_prompt = (await worker.generate([plain, *PROMPT], **job)).tokens[0] == plain
    assert in_prompt == (penalty != "repetition_penalty")


async def test_a_guide_shapes_the_answer(worker, end_id):
    needs(worker, "guide")
    job = {"max_tokens": 60, "end_ids": [end_id]}
    answer = await worker.generate(PROMPT, guide=Guide("regex", "[0-9]{3}-[a-c]{2}"), **job)
    assert re.fullmatch("[0-9]{3}-[a-c]{2}", answer.text)
    assert answer.finish == "stop"
    schema = {"type": "object", "properties": {"size": {"enum": ["S", "L"]}}, "required": ["size"]}
    answer = await worker.generate(PROMPT, guide=Guide("json_schema", json.dumps(schema)), **job)
    assert json.loads(answer.text)["size"] in ("S", "L")


async def test_a_bad_guide_fails_only_its_own_job(worker):
    needs(worker, "guide")
    bad = worker.generate(PROMPT, guide=Guide("regex", "(a"), max_tokens=4)
    other, failure = await asyncio.gather(worker.generate(PROMPT, max_tokens=30), bad)
    assert failure.client_fault
    assert len(other.tokens) == 30


async def test_beam_search_gives_each_beam_once(beam_worker):
    if 3 not in beam_worker.limits.beam_widths:
        pytest.skip(f"its beam widths are {beam_worker.limits.beam_widths}")
    best = await beam_worker.generate(PROMPT, max_tokens=6, beam_width=3)
    beams = [best, *best.beams]
    assert [(len(beam.tokens), beam.finish) for beam in beams] == 3 * [(6, "length")]
    assert len({beam.text for beam in beams}) == 3


async def test_more_adapters_than_slots_each_give_their_own_answer(worker, adapters):
    choices = [None, *adapters]
    alone = [(await worker.generate(PROMPT, adapter=adapter, max_tokens=10)).tokens for adapter in choices]
    assert len({tuple(tokens) for tokens in alone}) == len(choices)
    together = await asyncio.gather(*(worker.generate(PROMPT, adapter=a, max_tokens=10) for a in 2 * choices))
    assert [answer.tokens for answer in together] == 2 * alone


async def test_an_answer_resumes_where_it_was_cut(worker, adapters):
    whole = await worker.generate(PROMPT, adapter=adapters[0], max_tokens=12)
    rest = await worker.generate(PROMPT, adapter=adapters[0], generated=whole.tokens[:5], max_tokens=12)
    assert rest.tokens == whole.tokens[5:]
    assert rest.text and whole.text.endswith(rest.text)


async def test_an_answer_made_in_slices_is_the_same_answer(worker, adapters):
    job = {"adapter": adapters[0], "max_tokens": 24}
    whole = await worker.generate(PROMPT, **job)
    cases = [{}, {"stop": [whole.text[10:50]]}, {"stop_ids": [whole.tokens[2:14]]}, {"generated": whole.tokens[:3]}]
    cases += [{"end_ids": [token]} for token in whole.tokens[:9]]
    cases += [{"end_ids": [whole.tokens[5]], "min_tokens": 11}, {"frequency_penalty": -3.0}, {"logprobs": 0}]
    for case in cases:
        if worker.limits.refused.keys().isdisjoint(case):
            plain, sliced = [await worker.generate(PROMPT, slice_tokens=tokens, **job | case) for tokens in (0, 2)]
            assert (sliced.tokens, sliced.text) == (plain.tokens, plain.text), case
            assert (sliced.finish, sliced.stop) == (plain.finish, plain.stop), case
            scores = [[one.logprob for one in answer.logprobs or ()] for answer in (plain, sliced)]
            assert scores[1] == pytest.approx(scores[0], abs=0.05)


async def test_cancelled_jobs_give_back_their_room(worker, adapters):
    jobs = [
        worker.start(PROMPT, adapter=adapters[n % 3], max_tokens=500) for n in range(3 * worker.limits.max_batch_size)
    ]
    await worker.next_output(jobs[0])
    for job in (*jobs, 10**6):
        worker.link.send(Cancel(job))
    before = len(worker.steps)
    assert len((await worker.generate(PROMPT, adapter=adapters[4], max_tokens=4)).tokens) == 4
    assert len(worker.steps) - before < 250

"""What every engine must do, tested through a real worker process."""

import asyncio

import pytest

from router.messages import Cancel, Weights
from router.model.tokenizer import find_tokenizer, load_tokenizer
from tests.support.files import write_adapter
from tests.support.worker import connect, engine_spec, worker_process

PROMPT = [21518, 1380, 314]


@pytest.fixture(scope="module", params=["sim", "torch"])
def process(request, tiny_model):
    with worker_process(engine_spec(request.param, tiny_model)) as process:
        yield process


@pytest.fixture
async def worker(process):
    async with connect(process) as connection:
        yield connection


@pytest.fixture(scope="module")
def adapters(tiny_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return [Weights(n, str(write_adapter(root / str(n), tiny_model, n, rank=3 + n))) for n in range(1, 7)]


def needs(worker, feature):
    if feature in worker.limits.refused:
        pytest.skip(f"refused: {worker.limits.refused[feature]}")


async def test_greedy_answer_has_its_length_and_its_text(worker, tiny_model):
    answer = await worker.generate(PROMPT, max_tokens=12)
    assert (len(answer.tokens), answer.finish) == (12, "length")
    decode = load_tokenizer(find_tokenizer(tiny_model, False)).decode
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
    answer = await worker.generate(PROMPT, max_tokens=5, logprobs=1)
    assert len(answer.logprobs) == 5
    assert all(p.logprob <= 0 and p.alternatives == [(p.token, pytest.approx(p.logprob))] for p in answer.logprobs)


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

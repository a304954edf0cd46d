"""The simulated engine: its times against an H100's, and its KV cache."""

import random
from collections import Counter

import pytest

from router.scheduling.prefixes import BLOCK_TOKENS
from router.scheduling.residency import Residency
from router.simulation.batcher import Batcher, Work
from router.simulation.kv_pool import KvPool
from router.simulation.timing import Timing


def engine(kv_blocks=100_000, host_blocks=0, **timing):
    return Batcher(Timing(**timing), 256, kv_blocks * BLOCK_TOKENS, Residency(0, 0), host_blocks * BLOCK_TOKENS)


def add(batcher, blocks, answer_tokens=1, reserved_tokens=0):
    """Its prompt is one token longer than its blocks."""
    tokens = len(blocks) * BLOCK_TOKENS + 1
    batcher.add(work := Work(0, tokens, answer_tokens, tokens + max(answer_tokens, reserved_tokens), blocks=blocks))
    return work


def step(batcher):
    seconds = batcher.start_step()
    batcher.finish_step()
    return seconds


def drain(batcher):
    seconds = 0.0
    while batcher.busy:
        seconds += step(batcher)
    return seconds


def serve(batcher, blocks, *lengths):
    """Return how many of its blocks were cached."""
    work = add(batcher, blocks, *lengths)
    drain(batcher)
    return work.cached_tokens // BLOCK_TOKENS


# These figures are of Llama-3-8B's shapes in bf16 on one H100.
@pytest.mark.parametrize(
    ("tokens", "measured_s"),
    [(128, 7.5e-3), (512, 13.4e-3), (2048, 50.8e-3), (8192, 0.229), (32_768, 1.2), (65_536, 3.3), (131_072, 11.0)],
)
def test_a_prefill_takes_what_it_does_on_an_h100(tokens, measured_s):
    batcher = engine()
    batcher.add(Work(0, tokens, 1, tokens + 1))
    assert drain(batcher) == pytest.approx(measured_s, rel=0.08)


@pytest.mark.parametrize(
    ("sequences", "tokens", "measured_ms"),
    [(1, 512, 6.6), (32, 512, 7.4), (128, 512, 10.4), (256, 512, 14.4), (64, 2048, 12.6), (32, 8192, 18.0)],
)
def test_a_decode_step_takes_what_it_does_on_an_h100(sequences, tokens, measured_ms):
    batcher = engine(step_tokens=sequences * tokens)
    for _ in range(sequences):
        batcher.add(Work(0, tokens, 2, tokens + 2))
    step(batcher)
    assert 1000 * step(batcher) == pytest.approx(measured_ms, rel=0.02)


def test_new_tokens_attend_to_the_cached_ones_before_them():
    whole, halves = engine(), engine()
    add(whole, range(1024))
    serve(halves, range(512))
    add(halves, range(1024))
    assert drain(halves) == pytest.approx(drain(whole) - 1.2, rel=0.02)


def test_a_prefill_can_be_made_free():
    batcher = engine(prefill_token_s=0, step_s=0.02, step_tokens=200_000)
    add(batcher, range(2000))
    assert drain(batcher) == pytest.approx(0.02)


def test_running_requests_share_their_common_blocks():
    batcher = engine(kv_blocks=100)
    for own in range(5):
        add(batcher, [*range(80), 100 + own], 63)
        step(batcher)
    assert (len(batcher.decoding), batcher.kv_used_tokens) == (5, (80 + 5 * 2) * BLOCK_TOKENS)
    drain(batcher)
    assert batcher.kv_used_tokens == 0


def test_with_no_prefix_cache_nothing_is_shared():
    batcher = engine(kv_blocks=100, cache="nothing")
    for _ in range(2):
        add(batcher, range(80), 63)
        step(batcher)
    assert len(batcher.decoding) == 1


def test_the_least_recently_used_prompt_is_evicted_from_its_end():
    batcher, older, newer = engine(kv_blocks=101), range(40), range(100, 140)
    for blocks in (newer, older, newer, range(200, 230)):
        serve(batcher, blocks)
    assert (serve(batcher, newer), serve(batcher, older)) == (40, 30)


@pytest.mark.parametrize(("answer_blocks", "left"), [(1, 80), (50, 50)])
def test_an_answer_evicts_what_it_fills_and_not_what_it_reserves(answer_blocks, left):
    batcher = engine(kv_blocks=101)
    serve(batcher, range(80))
    serve(batcher, [], answer_blocks * BLOCK_TOKENS, 100 * BLOCK_TOKENS)
    assert serve(batcher, range(80)) == left


def test_a_cancelled_prefill_leaves_only_what_it_had_computed():
    batcher = engine(step_tokens=10 * BLOCK_TOKENS)
    work = add(batcher, range(50))
    step(batcher)
    batcher.remove(work)
    assert serve(batcher, range(50)) == 10


def test_the_host_tier_adds_its_size_to_the_cache():
    batcher = engine(kv_blocks=51, host_blocks=30)
    serve(batcher, range(50))
    serve(batcher, range(100, 150))
    assert serve(batcher, range(50)) == 30


def test_the_pool_agrees_with_a_list_of_single_blocks():
    rng, pool = random.Random(1), KvPool()
    running, users, idle = [], Counter(), []
    for _ in range(2000):
        text = "".join(rng.choices("ab", (5, 1), k=rng.randrange(12)))
        blocks = [int(text[: at + 1], 16) for at in range(len(text))]
        held = sum(block in users for block in blocks)
        assert pool.find(blocks) == (held, held + sum(block in idle for block in blocks))
        running.append((blocks, pool.hold(blocks)))
        users.update(blocks)
        idle = [block for block in idle if block not in users]
        while len(running) > rng.randrange(5):
            blocks, node = running.pop(rng.randrange(len(running)))
            pool.release(node)
            users -= Counter(blocks)
            idle += [block for block in reversed(blocks) if block not in users]
        pool.evict_to(30)
        del idle[: max(0, len(users) + len(idle) - 30)]
        assert pool.held_blocks == len(users)

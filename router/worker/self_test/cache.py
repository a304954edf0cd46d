"""Finds out what a cancelled job leaves in an engine's prefix cache, and whether that can be trusted."""

import time

from router.worker.self_test.runner import Run, Runner

_BLOCK_TOKENS = 128  # a multiple of any engine's block size
_SHORT_TOKENS = 2  # the prompt ends this far short of a block's end, so that a few tokens of the answer fill it
_MADE_TOKENS, _ASKED_TOKENS = 5, 24
_CHUNKS = 4  # a cancel takes a step or two to arrive


async def measure_reuse(runner: Runner) -> tuple[bool, bool] | None:
    """Whether the prompt is reused, and whether the answer's tokens are. None if the limits leave no room to tell."""
    limits = runner.engine.limits
    blocks = min(2, (min(limits.max_prompt_tokens, limits.max_seq_len) - _ASKED_TOKENS) // _BLOCK_TOKENS)
    if blocks < 1:
        return None
    prompt = runner.prompt(blocks * _BLOCK_TOKENS - _SHORT_TOKENS)
    first = runner.start(prompt, _ASKED_TOKENS, salt="reuse")
    while len(first.tokens) < _MADE_TOKENS and not first.finished:
        await runner.step()
    await _cancel(runner, first)
    again = runner.start(prompt, 1, made=first.tokens[:_MADE_TOKENS], salt="reuse")
    await runner.finish(again)
    cached = again.cached_tokens or 0
    return cached > 0, cached > len(prompt)


async def cancelled_prefill_is_harmless(runner: Runner, by_s: float) -> bool | None:
    """An engine may keep blocks that it never computed. None if no prompt is long enough, or time is too short."""
    limits = runner.engine.limits
    chunk = limits.prefill_chunk_tokens or limits.max_prompt_tokens
    length = min(_CHUNKS * chunk, limits.max_prompt_tokens - _BLOCK_TOKENS)
    if length <= 2 * chunk:
        return None
    # A model is sure how a repeated text goes on, so rounding does not change that token.
    prompt = (runner.prompt(_BLOCK_TOKENS // 8) * length)[:length]
    start_s = time.monotonic()
    clock, victim = runner.start(prompt[:1], 1), runner.start(prompt, 1, salt="prefill")
    await runner.finish(clock)
    await _cancel(runner, victim)
    now = time.monotonic()
    if victim.finished or now + _CHUNKS * (now - start_s) > by_s:
        return None
    again = runner.start(prompt, 1, salt="prefill")
    await runner.finish(again)
    if (again.cached_tokens or 0) < length - _BLOCK_TOKENS:
        return True
    # Either the cancel came too late to stop the prefill, or those blocks hold nothing.
    return await runner.finish(runner.start(prompt, 1)) == [again.tokens]


async def _cancel(runner: Runner, run: Run) -> None:
    """An engine takes orders in turn, so the cancel has taken effect when a later job has ended."""
    runner.cancel(run)
    await runner.finish(runner.start(run.job.prompt[:1], 2))

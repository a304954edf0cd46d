"""Checks that an engine applies an adapter to every token of its own jobs, and to no other job.

Rounding differs between batches, and now and then changes a token. A fault changes nearly all of them, so each check
is a vote among several prompts.
"""

import time
from collections.abc import Iterable
from enum import Enum

from router.core.messages import Weights
from router.worker.self_test.runner import Runner

_PROMPTS, _PROMPT_TOKENS = 12, 3
# By the last token every job is decoding. An engine may take another path while some job is still in prefill.
_ANSWER_TOKENS = 3
_TRIES_ALONE = 6


class Verdict(Enum):
    RIGHT = "change the answer in prefill and in decoding, alone and batched with the base model"
    IGNORED = "have no effect on the answer"
    IGNORED_IN_DECODING = "are left out after the first token"
    WRONG_ALONE = "give other tokens to a request that runs by itself"
    WRONG_IN_BATCH = "give other tokens when batched with the base model"
    LEAKED = "change the base model's answers in the same batch"


class AdapterCheck:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._prompts = [runner.prompt(_PROMPT_TOKENS) for _ in range(_PROMPTS)]
        self._base: list[list[int]] = []

    async def time_load(self, probe: Weights) -> float:
        """How much longer its first use takes than its second."""
        times_s = []
        for _ in range(2):
            start_s = time.monotonic()
            await self._runner.finish(self._runner.start(self._prompts[0], 1, probe))
            times_s.append(time.monotonic() - start_s)
        return max(0.0, times_s[0] - times_s[1])

    async def judge(self, probe: Weights) -> Verdict:
        base = self._base = self._base or await self._answers(None)
        batch = await self._answers(probe)
        if not _most(own[0] != plain[0] for own, plain in zip(batch, base, strict=True)):
            return Verdict.IGNORED
        # Prefill is now known to apply the adapter, so it can say what decoding should have made.
        due, plain = await self._last_by_prefill(batch, probe), await self._last_by_prefill(batch, None)
        if not _most(own[-1] == right for own, right, wrong in zip(batch, due, plain, strict=True) if right != wrong):
            return Verdict.IGNORED_IN_DECODING
        if not await self._repeats_alone(probe, batch):
            return Verdict.WRONG_ALONE
        mixed = await self._answers(probe, None)
        if not _agree(mixed[0::2], batch):
            return Verdict.WRONG_IN_BATCH
        return Verdict.RIGHT if _agree(mixed[1::2], base) else Verdict.LEAKED

    async def _repeats_alone(self, probe: Weights, answers: list[list[int]]) -> bool:
        """An engine may have graphs for small batches only. A fault spoils every answer, so one good one will do."""
        for prompt, answer in zip(self._prompts[:_TRIES_ALONE], answers, strict=False):
            if await self._runner.finish(self._runner.start(prompt, _ANSWER_TOKENS, probe)) == [answer]:
                return True
        return False

    async def _answers(self, *adapters: Weights | None) -> list[list[int]]:
        runner = self._runner
        return await runner.finish(*[runner.start(p, _ANSWER_TOKENS, a) for p in self._prompts for a in adapters])

    async def _last_by_prefill(self, answers: list[list[int]], adapter: Weights | None) -> list[int]:
        runs = [self._runner.start(p, 1, adapter, made[:-1]) for p, made in zip(self._prompts, answers, strict=True)]
        return [token for (token,) in await self._runner.finish(*runs)]


def _agree(these: list[list[int]], those: list[list[int]]) -> bool:
    """In prefill and in decoding. Once two answers have parted, their later tokens say nothing."""
    pairs = list(zip(these, those, strict=True))
    decoded = (a[at] == b[at] for a, b in pairs for at in range(1, _ANSWER_TOKENS) if a[:at] == b[:at])
    return _most(a[0] == b[0] for a, b in pairs) and _most(decoded)


def _most(votes: Iterable[bool]) -> bool:
    counted = list(votes)
    return 2 * sum(counted) > len(counted)

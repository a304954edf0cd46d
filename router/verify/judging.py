"""Whether two greedy answers to one prompt differ by more than rounding.

Batching changes the order of floating-point sums, so where two tokens are nearly tied either may win, and from there
the answers rightly part. So they are compared with each other only up to the first difference.
"""

from collections.abc import Awaitable, Callable
from typing import Literal, NamedTuple

from router.core.messages import Delta

Outcome = Literal["same", "rounding", "unexplained", "corrupt"]
# (the answer so far, a token, a bias) -> whether a sound worker could choose that token next, given that bias
Probe = Callable[[list[int], int, float], Awaitable[bool]]

_FORCING_BIAS = 100.0
_TOKENS_PROBED = 4


class Judgement(NamedTuple):
    outcome: Outcome
    why: str = ""
    drift: float = 0.0  # the largest change in a shared token's log probability


async def judge(expected: Delta, got: Delta, tolerance: float, probe: Probe | None) -> Judgement:
    """The answers are equally long. `probe` is None where the engine takes no logit bias."""
    pairs = enumerate(zip(expected.tokens, got.tokens, strict=True))
    at = next((index for index, (ours, theirs) in pairs if ours != theirs), len(got.tokens))
    drift = 0.0
    for index, (ours, theirs) in enumerate(zip((expected.logprobs or [])[:at], got.logprobs or [], strict=False)):
        if not (change := abs(ours.logprob - theirs.logprob)) <= tolerance:  # so NaN fails too
            why = f"the log probability of token {index + 1} went from {ours.logprob:.2f} to {theirs.logprob:.2f}"
            return Judgement("corrupt", why)
        drift = max(drift, change)
    if at == len(got.tokens):
        return Judgement("same", drift=drift)
    verdict = _by_alternatives(expected, got, at, tolerance) or await _by_probing(got, at, tolerance, probe)
    return verdict._replace(drift=drift)


def _by_alternatives(expected: Delta, got: Delta, at: int, tolerance: float) -> Judgement | None:
    """Each side must have had the other's choice close behind its own."""
    if not (expected.logprobs and got.logprobs and expected.logprobs[at].alternatives):
        return None
    one, other = expected.logprobs[at], got.logprobs[at]
    for chosen, rival in ((one, other), (other, one)):
        listed = [logprob for token, logprob in chosen.alternatives if token == rival.token]
        gap = chosen.logprob - (listed[0] if listed else chosen.alternatives[-1][1])
        if not gap <= tolerance:
            apart = f"{'' if listed else 'at least '}{gap:.2f}"
            why = f"token {at + 1} was {other.token!r} for {one.token!r}, {apart} apart in log probability"
            return Judgement("corrupt", why)
        if not listed:
            return None  # more tokens are tied than were listed
    return Judgement("rounding")


async def _by_probing(got: Delta, at: int, tolerance: float, probe: Probe | None) -> Judgement:
    """A token that lost a near-tie wins once it is given the tolerance as a bias, or in a beam search is among the
    beams. A wrong token can pass by luck, so the next few are tried too, each after the answer's own tokens."""
    untold = Judgement("unexplained", f"token {at + 1} differs, and this engine cannot show how close it was")
    if probe is None:
        return untold
    for index in range(at, min(len(got.tokens), at + _TOKENS_PROBED)):
        before, token = got.tokens[:index], got.tokens[index]
        if not await probe(before, token, tolerance):
            if not await probe(before, token, _FORCING_BIAS):
                return untold  # it ignores the bias
            return Judgement("corrupt", f"token {index + 1} was more than {tolerance:g} short of being chosen")
    return Judgement("rounding")


def indistinguishable(one: Delta, other: Delta) -> bool:
    """Even the log probabilities and the losing beams agree, where there are any."""
    pairs = zip(one.logprobs or [], other.logprobs or [], strict=False)
    beams = [[beam.tokens for beam in (answer, *(answer.beams or []))] for answer in (one, other)]
    return beams[0] == beams[1] and all(abs(ours.logprob - theirs.logprob) < 1e-6 for ours, theirs in pairs)

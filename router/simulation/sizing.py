"""Scores a host under some traffic, and says how many GPUs and slots that traffic needs."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from router.simulation.replay import Host, Replay
from router.simulation.traffic import Arrival

Traffic = Callable[[float], Iterator[Arrival]]  # at a rate

SHARE = 0.95  # of requests must meet the targets,
LONGEST_WAIT = 20  # and none may wait this many times `first_token_s`
_WARM_UP_S = 10.0
_PRECISION = 1.03
_FARTHEST = 4096  # times the first guess, either way


@dataclass(frozen=True)
class Score:
    gpus: int
    slots: int
    policy: str
    rate: float
    requests: int
    met: float  # a share
    holds: bool
    first_token_p50_s: float  # this and the next two: infinite if it had not come when the replay stopped
    first_token_p99_s: float
    first_token_max_s: float
    short_of_slots: bool
    capacity: float | None = None


def score(host: Host, traffic: Traffic, rate: float, seconds: float) -> Score:
    """Traffic goes on past `seconds`, uncounted, so that a request that is kept waiting cannot hide."""
    longest_s = LONGEST_WAIT * host.targets.first_token_s
    replay, warm_s = Replay(host), min(_WARM_UP_S, seconds / 6)
    served = replay.run(traffic(rate), seconds + longest_s)
    counted = [one for one in served if warm_s <= one.arrival.at_s < seconds] or served[:1]
    waits_s = sorted(one.wait_s for one in counted) or [0.0]
    met = sum(one.met(host.targets) for one in counted) / len(counted) if counted else 1.0
    p50_s, p99_s, max_s = (waits_s[(len(waits_s) - 1) * percent // 100] for percent in (50, 99, 100))
    holds, short = met >= SHARE and max_s <= longest_s, replay.scheduler.advice() is not None
    return Score(host.gpus, host.slots, host.policy, rate, len(counted), met, holds, p50_s, p99_s, max_s, short)


def capacity(host: Host, traffic: Traffic, guess: float, seconds: float) -> float:
    """The highest rate that holds, to within 3%; 0 if none does."""
    low, high, rate = 0.0, math.inf, guess
    while high > low * _PRECISION and guess / _FARTHEST < rate < guess * _FARTHEST:
        result = score(host, traffic, rate, seconds)
        if result.requests < 20 and high < math.inf and not low:
            break  # too few to tell
        low, high = (rate, high) if result.holds else (low, rate)
        rate = rate * 2 if high == math.inf else math.sqrt(low * high) if low else rate / 2
    return low


def verdict(scores: Sequence[Score], adapters: bool) -> str:
    """Of the first policy among `scores`, which are all at one rate."""
    ours = [one for one in scores if one.policy == scores[0].policy]

    def name(one: Score) -> str:
        return f"{one.gpus} GPU{'s' * (one.gpus > 1)}" + (f" with {one.slots} slots each" if adapters else "")

    def smallest(among: Sequence[Score]) -> Score | None:
        return min((one for one in among if one.holds), key=lambda one: (one.gpus, one.slots), default=None)

    if not (best := smallest(ours)):
        largest = max(ours, key=lambda one: (one.gpus, one.slots))
        cure = "More slots would help most: try larger --slots." if largest.short_of_slots else "Try more --gpus."
        return f"None of these holds {largest.rate:.3g} requests a second, not even {name(largest)}. {cure}"
    text = f"The smallest of these that holds {best.rate:.3g} requests a second is {name(best)}."
    fewest = min(one.slots for one in ours)
    if best.slots > fewest:
        other = smallest([one for one in ours if one.slots == fewest])
        needs = f"it takes {other.gpus} GPUs" if other else "none of these holds"
        text += f" More slots help most: with {fewest} each, {needs}."
    return text

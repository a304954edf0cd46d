"""Scores a host under some traffic, and says how many GPUs and slots that traffic needs."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from router.simulation.replay import Host, Replay, Served
from router.simulation.traffic import Arrival

Traffic = Callable[[float], Iterator[Arrival]]  # at a rate
Clients = Callable[[int], Iterator[Arrival]]  # by number; each waits for its answers

SHARE = 0.95  # of requests must meet the targets,
LONGEST_WAIT = 20  # and none may wait this many times `first_token_s`
MOST_AGENTS = 100_000
_WARM_UP_S = 10.0
_CLOSED_WARM_UP = 0.25  # of the run; the clients begin over its first half
_PRECISION = 1.03
_FARTHEST = 4096  # times the first guess, either way


@dataclass(frozen=True)
class Score:
    gpus: int
    slots: int
    policy: str
    rate: float  # of arrivals; in a closed loop or a batch, of answers
    requests: int
    met: float  # a share
    holds: bool
    first_token_p50_s: float  # this and the next two: in an open loop, infinite if it had not come by the end
    first_token_p99_s: float
    first_token_max_s: float
    short_of_slots: bool
    turns_per_minute: float  # answers that ended
    agents: int | None = None  # in a closed loop
    batch_s: float | None = None  # what a batch took
    capacity: float | None = None  # requests a second; in a closed loop, agents

    @property
    def load(self) -> str:
        if self.agents:
            return _plural(self.agents, "agent")
        return f"a batch of {self.requests}" if self.batch_s else f"{self.rate:.3g} requests a second"


def score(
    host: Host, traffic: Traffic, rate: float, seconds: float, warm_s: float | None = None, after_s: float = math.inf
) -> Score:
    """Traffic goes on past `seconds`, for at most `after_s`, so that a request that is kept waiting cannot hide."""
    replay, warm_s = Replay(host), warm_s or min(_WARM_UP_S, seconds / 6)
    served = replay.run(traffic(rate), seconds + min(after_s, _longest_s(host)))
    counted = [one for one in served if warm_s <= one.arrival.at_s < seconds] or served[:1]
    # Answers count from the start, or a backlog from the warm-up would pass for throughput.
    return replace(_score(host, replay, counted, 0.0, seconds), rate=rate)


def score_agents(host: Host, clients: Clients, agents: int, seconds: float, after_s: float = math.inf) -> Score:
    """A turn that is still waiting at the end counts with its wait until then, so a starved agent shows."""
    replay, warm_s, end_s = Replay(host), _CLOSED_WARM_UP * seconds, seconds + min(after_s, _longest_s(host))
    served = replay.run_clients([clients(number) for number in range(agents)], warm_s / 2, end_s)
    counted = [one for one in served if one.last_s >= warm_s and one.arrival.at_s < seconds] or served
    return replace(_score(host, replay, counted, warm_s, seconds, end_s), agents=agents)


def score_batch(host: Host, requests: Iterable[Arrival]) -> Score:
    """They all come at once."""
    replay = Replay(host)
    served = replay.run(replace(one, at_s=0.0) for one in requests)
    batch_s = max(one.last_s for one in served)
    return replace(_score(host, replay, served, 0.0, batch_s), batch_s=batch_s)


def _score(
    host: Host, replay: Replay, counted: Sequence[Served], from_s: float, to_s: float, end_s: float = math.inf
) -> Score:
    waits_s = sorted(min(one.first_s, end_s) - one.arrival.at_s for one in counted) or [0.0]
    met = sum(one.met(host.targets) for one in counted) / len(counted) if counted else 1.0
    p50_s, p99_s, max_s = (waits_s[(len(waits_s) - 1) * percent // 100] for percent in (50, 99, 100))
    holds, short = met >= SHARE and max_s <= _longest_s(host), replay.scheduler.advice() is not None
    rate = sum(from_s <= one.last_s <= to_s for one in replay.served) / (to_s - from_s)
    return Score(
        host.gpus, host.slots, host.policy, rate, len(counted), met, holds, p50_s, p99_s, max_s, short, 60 * rate
    )


def _longest_s(host: Host) -> float:
    return LONGEST_WAIT * host.targets.first_token_s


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


def most_agents(host: Host, clients: Clients, guess: int, seconds: float) -> int:
    """The most that it holds, to within 3%; 0 if not even one."""
    low, high, agents = 0, MOST_AGENTS + 1, guess
    while high > max(low + 1, low * _PRECISION):
        low, high = (agents, high) if score_agents(host, clients, agents, seconds).holds else (low, agents)
        agents = min(2 * agents, (low + high) // 2)
    return low


def verdict(scores: Sequence[Score], adapters: bool) -> str:
    """Of the first policy among `scores`, which are all under one load."""
    ours = [one for one in scores if one.policy == scores[0].policy]
    largest = max(ours, key=lambda one: (one.gpus, one.slots))

    def name(one: Score) -> str:
        return _plural(one.gpus, "GPU") + (f" with {one.slots} slots each" if adapters else "")

    def smallest(among: Sequence[Score]) -> Score | None:
        return min((one for one in among if one.holds), key=lambda one: (one.gpus, one.slots), default=None)

    if largest.batch_s:
        return f"On {name(largest)}, {largest.load} takes {largest.batch_s:,.1f} s."
    searched = largest.agents and largest.capacity is not None
    most = f" {name(largest)} can serve {_plural(int(largest.capacity or 0), 'agent')}." if searched else ""
    if not (best := smallest(ours)):
        cure = "More slots would help most: try larger --slots." if largest.short_of_slots else "Try more --gpus."
        return f"None of these holds {largest.load}, not even {name(largest)}. {cure}{most}"
    text = f"The smallest of these that holds {best.load} is {name(best)}."
    fewest = min(one.slots for one in ours)
    if best.slots > fewest:
        other = smallest([one for one in ours if one.slots == fewest])
        needs = f"it takes {other.gpus} GPUs" if other else "none of these holds"
        text += f" More slots help most: with {fewest} each, {needs}."
    return text + most


def _plural(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"

"""Requests to replay: generated, or a trace at another pace."""

import math
import random
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, count, islice

from router.core.request import DEFAULT_PRIORITY
from router.scheduling.prefixes import BLOCK_TOKENS


@dataclass(frozen=True, slots=True)
class Arrival:
    at_s: float  # from a client that waits for its answers: the gap after the last one
    prompt_tokens: int
    output_tokens: int
    max_tokens: int | None = None  # where it was recorded
    adapter: str = ""
    blocks: Sequence[int] = ()
    tenant: str = ""
    priority: int = DEFAULT_PRIORITY
    session: Hashable = None  # its conversation or application, for sticky sessions; the scheduler is not told


@dataclass(frozen=True)
class Mix:
    """Each request comes from one application, which may have an adapter and a prompt prefix of its own."""

    adapters: int = 0
    prefixes: int = 1  # the applications, where there are no adapters
    skew: float = 1.0  # Zipf's exponent
    prefix_tokens: int = 0
    prompt_tokens: int = 1000  # this and the next are means
    output_tokens: int = 200
    spread: float = 0.8  # of the lengths: their standard deviation over their mean
    burstiness: float = 1.0  # the same, of the gaps between arrivals
    turns: int = 1  # of a conversation, on average; each prompt begins with the one before and its answer
    conversations: int = 100  # under way at once, in an open loop
    gap_s: float = 0.0  # the mean from an answer to its client's next request, in a closed loop
    seed: int = 1

    def at(self, rate: float) -> Iterator[Arrival]:
        """Without end. Every rate gives the same requests, so that results are comparable."""
        rng, now, fresh = random.Random(self.seed), 0.0, fresh_blocks(0)
        streams = [self._requests(rng, fresh) for _ in range(self.conversations)]
        while True:
            now += _draw(rng, 1 / rate, self.burstiness)
            yield replace(next(rng.choice(streams) if self.turns > 1 else streams[0]), at_s=now)

    def client(self, number: int) -> Iterator[Arrival]:
        rng = random.Random(f"{self.seed} {number}")
        for request in self._requests(rng, fresh_blocks(number)):
            yield replace(request, at_s=_draw(rng, self.gap_s, self.burstiness))

    @cached_property
    def _weights(self) -> list[float]:
        return list(accumulate((rank + 1) ** -self.skew for rank in range(self.adapters or self.prefixes)))

    def _requests(self, rng: random.Random, fresh: Iterator[int]) -> Iterator[Arrival]:
        """One conversation after another."""
        applications, shared = range(len(self._weights)), self.prefix_tokens // BLOCK_TOKENS
        while True:
            [application] = rng.choices(applications, cum_weights=self._weights)
            adapter, tokens = str(application) if self.adapters else "", self.prefix_tokens
            blocks = [*range(application * shared, (application + 1) * shared)]
            turns, session = 1, application if len(applications) > 1 and (adapter or shared) else None
            if self.turns > 1:
                turns, session = rng.randrange(1, 2 * self.turns), next(fresh)
            for _ in range(turns):
                tokens += max(1, round(_draw(rng, self.prompt_tokens, self.spread)))
                output_tokens = max(1, round(_draw(rng, self.output_tokens, self.spread)))
                blocks = extended(blocks, tokens, fresh)
                yield Arrival(0.0, tokens, output_tokens, None, adapter, blocks, session=session)
                tokens += output_tokens


def fresh_blocks(client: int) -> Iterator[int]:
    """Blocks that no other client has. They are negative, and those of shared prefixes are not."""
    return count(-2 - (client << 32), -1)  # -1 hashes as -2 does


def extended(blocks: Sequence[int], tokens: int, fresh: Iterator[int]) -> list[int]:
    """The blocks of a prompt of so many tokens that begins as `blocks` do."""
    whole = tokens // BLOCK_TOKENS
    return [*blocks[:whole], *islice(fresh, max(0, whole - len(blocks)))]


def _draw(rng: random.Random, mean: float, spread: float) -> float:
    return rng.gammavariate(spread**-2, mean * spread**2) if spread and mean else mean


class Trace:
    def __init__(self, arrivals: Sequence[Arrival]) -> None:
        self.arrivals = sorted(arrivals, key=lambda arrival: arrival.at_s)
        span_s = self.arrivals[-1].at_s - self.arrivals[0].at_s
        self.rate = (len(arrivals) - 1) / span_s if span_s else math.inf

    def at(self, rate: float) -> Iterator[Arrival]:
        """Without end: it comes round again, with new prompts that no cache has seen."""
        first_s, stretch = self.arrivals[0].at_s, self.rate / rate
        for lap in count():
            for arrival in self.arrivals:
                at_s = lap * len(self.arrivals) / rate + (arrival.at_s - first_s) * stretch
                blocks = [hash((lap, block)) for block in arrival.blocks] if lap else arrival.blocks
                yield replace(arrival, at_s=at_s, blocks=blocks)

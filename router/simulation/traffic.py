"""Requests to replay: generated, or a trace at another pace."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, count

from router.core.request import DEFAULT_PRIORITY
from router.scheduling.prefixes import BLOCK_TOKENS


@dataclass(frozen=True, slots=True)
class Arrival:
    at_s: float
    prompt_tokens: int
    output_tokens: int
    max_tokens: int | None = None  # where it was recorded
    adapter: str = ""
    blocks: Sequence[int] = ()
    tenant: str = ""
    priority: int = DEFAULT_PRIORITY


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
    seed: int = 1

    def at(self, rate: float) -> Iterator[Arrival]:
        """Without end. Every rate gives the same requests, so that results are comparable."""
        rng, now = random.Random(self.seed), 0.0
        applications = range(self.adapters or self.prefixes)
        weights = list(accumulate((rank + 1) ** -self.skew for rank in applications))
        shared, fresh = self.prefix_tokens // BLOCK_TOKENS, count(-1, -1)
        while True:
            now += _draw(rng, 1 / rate, self.burstiness)
            [application] = rng.choices(applications, cum_weights=weights)
            prompt_tokens = self.prefix_tokens + max(1, round(_draw(rng, self.prompt_tokens, self.spread)))
            output_tokens = max(1, round(_draw(rng, self.output_tokens, self.spread)))
            blocks = [*range(application * shared, (application + 1) * shared)]
            blocks += [next(fresh) for _ in range(prompt_tokens // BLOCK_TOKENS - shared)]
            yield Arrival(now, prompt_tokens, output_tokens, None, str(application) if self.adapters else "", blocks)


def _draw(rng: random.Random, mean: float, spread: float) -> float:
    return rng.gammavariate(spread**-2, mean * spread**2) if spread else mean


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

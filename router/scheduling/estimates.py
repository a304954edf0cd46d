"""What the scheduler learns as it runs: how fast workers are, how long answers are, and which prompts come back."""

import math
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Sequence
from operator import mul

from router.scheduling import tuning
from router.scheduling.ticket import Ticket


class Rates:
    """The seconds that each kind of work takes on a typical worker, by a Kalman filter on their logarithms."""

    def __init__(self) -> None:
        self.step_s, self.context_token_s, self.adapter_load_s = 0.01, 1e-7, 0.05
        self.prompt_token_s, self.pair_s = 5e-5, 1e-9
        # Those first guesses may be far off, but mostly by one factor: the hardware's speed.
        self._covariance = [[2.0 + (row == column) for column in range(5)] for row in range(5)]

    def prefill_s(self, start: float, end: float) -> float:
        """Each token is paired with all before it, so the end of a long prompt costs more than its start."""
        return (end - start) * (self.prompt_token_s + self.pair_s * (start + end) / 2)

    def learn(self, work: Sequence[float], seconds: float) -> float:
        """`work` counts each kind, in the order below. Returns the logarithm of the time over the predicted time."""
        rates = self.step_s, self.context_token_s, self.prompt_token_s, self.pair_s, self.adapter_load_s
        predicted_s = math.sumprod(work, rates)
        shares = [part_s / predicted_s for part_s in map(mul, work, rates, strict=True)]
        links = [math.sumprod(row, shares) for row in self._covariance]
        variance = math.sumprod(links, shares) + tuning.NOISE**2
        most = 3 * math.sqrt(variance)  # one stall must not teach much
        error = min(most, max(-most, math.log(seconds / predicted_s)))
        for at, (row, link) in enumerate(zip(self._covariance, links, strict=True)):
            row[:] = [value - link * other / variance for value, other in zip(row, links, strict=True)]
            row[at] += tuning.MEMORY**-2 * (row[at] < 1)  # rates drift, so no estimate is ever final
        self.step_s, self.context_token_s, self.prompt_token_s, self.pair_s, self.adapter_load_s = [
            rate * math.exp(error * link / variance) for rate, link in zip(rates, links, strict=True)
        ]
        return error


class Mean:
    """Of the latest samples. The first replaces the starting value."""

    def __init__(self, value: float) -> None:
        self.value = value
        self._weight = 0.0

    def add(self, value: float, weight: float = 1.0) -> None:
        if weight:
            self._weight += weight - self._weight / tuning.MEMORY
            self.value += (value - self.value) * weight / self._weight


class Estimates:
    def __init__(self) -> None:
        self.rates = Rates()
        self.hits = Mean(1.0)  # of the tokens that a worker should have had on its GPU, the share that it had
        self.recall = Mean(0.0)  # the same for those that it had evicted, which a tier in host memory may keep
        self.reuse = Mean(0.0)  # the share of prompt tokens that an earlier request had
        self.slot_waits = 0.0  # the share of recent starts that slots held up
        self._answer_tokens = Mean(200.0)
        self._cut_off = Mean(0.0)  # the share of answers that run to `max_tokens`
        self._gaps_s: deque[float] = deque()  # from the end of an answer to the next request with its prompt
        self._sorted_gaps_s: list[float] = []
        self._seen: dict[int, tuple[str, float]] = {}  # block -> the worker that last finished with it, and when
        self._seen_before: dict[int, tuple[str, float]] = {}

    def expected_tokens(self, ticket: Ticket) -> float:
        typical = min(self._answer_tokens.value, ticket.max_tokens)
        whole = typical + self._cut_off.value * (min(ticket.max_tokens, 8 * typical) - typical)
        return max(1.0, whole - ticket.made / ticket.sequences, whole / 4)

    def learn_length(self, ticket: Ticket) -> None:
        self._cut_off.add(ticket.made >= ticket.max_tokens * ticket.sequences)
        self._answer_tokens.add(ticket.made / ticket.sequences)

    def chance_wanted(self, idle_s: float) -> float:
        """That a context will be wanted again, given that it has not been for so long."""
        to_come = self.reuse.value * (1 - bisect_left(self._sorted_gaps_s, idle_s) / (len(self._gaps_s) or 1))
        return to_come and to_come / (to_come + 1 - self.reuse.value)

    def recognise(self, ticket: Ticket) -> None:
        """A conversation is known by its prefix, even when no worker has that cached any more."""
        seen, before, prefix = self._seen, self._seen_before, ticket.prefix
        count = ticket.seen_blocks = bisect_left(prefix, True, key=lambda one: one not in seen and one not in before)
        self.reuse.add(count / len(prefix), len(prefix))
        if count:
            ticket.seen_on, ended_s = seen.get(prefix[count - 1]) or before[prefix[count - 1]]
            self._gaps_s.append(ticket.arrived_s - ended_s)
            insort(self._sorted_gaps_s, self._gaps_s[-1])
            if len(self._gaps_s) > tuning.MEMORY:
                self._sorted_gaps_s.remove(self._gaps_s.popleft())

    def remember(self, ticket: Ticket, worker: str, now: float, cache_tokens: int) -> None:
        self._seen.update(dict.fromkeys(ticket.prefix, (worker, now)))
        if 2 * len(self._seen) * ticket.block_tokens > tuning.HISTORY * cache_tokens:
            self._seen, self._seen_before = {}, self._seen

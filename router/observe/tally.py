"""A model's counts. They are plain numbers, as prometheus-client's own would take a lock at each addition."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence

from router.observe.record import Record

_WAIT_S = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2.5, 5, 10, 30, 60, 120, 300, 600)
_TOKEN_S = (0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.075, 0.1, 0.25, 0.5, 1, 2.5)


class Histogram:
    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = [float(bound) for bound in bounds]
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def add(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value


class Tally:
    def __init__(self) -> None:
        self.outcomes: dict[str, int] = defaultdict(int)
        self.adapter_tiers: dict[str, int] = defaultdict(int)
        self.judged = self.within_target = 0
        self.prompt_tokens = self.cached_tokens = self.output_tokens = 0
        self.retries = self.resumes = self.pauses = 0
        self.wait = Histogram(_WAIT_S)
        self.first_token = Histogram(_WAIT_S)
        self.output_token = Histogram(_TOKEN_S)
        self.duration = Histogram(_WAIT_S)

    def add(self, record: Record) -> None:
        self.outcomes[record.outcome] += 1
        self.wait.add(record.wait_s)
        if record.within_target is not None:
            self.judged += 1
            self.within_target += record.within_target
        if not record.attempts:
            return
        self.prompt_tokens += record.prompt_tokens
        self.cached_tokens += min(record.cached_tokens, record.prompt_tokens)
        self.output_tokens += record.output_tokens
        self.retries += len(record.attempts) - 1
        self.resumes += record.resumes
        self.pauses += record.pauses
        if record.adapter_tier:
            self.adapter_tiers[record.adapter_tier] += 1
        if record.first_token_s is not None:
            self.first_token.add(record.first_token_s)
        if record.output_token_s is not None:
            self.output_token.add(record.output_token_s)
        if record.outcome == "ok":
            self.duration.add(record.total_s)

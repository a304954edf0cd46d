"""What the scheduler learns as it runs: how fast workers are, how long answers are, and which adapters are hot."""

import math
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

from router.scheduling.ticket import Ticket

_TRUSTED_SAMPLES = 8
_RUN_GAP_S = 0.85
_OVERDUE_SHARE = 0.07  # overdue tickets that go first, for each other start; with no limit, overload makes all late
_MOST_CREDIT = 50  # of those, in a row


class Usage(NamedTuple):
    """What an engine did in some stretch of time."""

    steps: float
    context_tokens: float  # summed over the steps
    prefill_tokens: float
    adapter_loads: float


class Rates:
    """The seconds that each part of a `Usage` takes on a typical worker. The first values are only a place to start."""

    def __init__(self) -> None:
        self.step_s = 0.01
        self.context_token_s = 1e-7
        self.prefill_token_s = 5e-5
        self.adapter_load_s = 0.05
        self.samples = 0

    @property
    def trusted(self) -> bool:
        return self.samples >= _TRUSTED_SAMPLES

    def start_from(self, adapter_load_s: float) -> None:
        """A worker's own measurement is a better start than ours. Rates are learnt by factors, so none may be 0."""
        if not self.samples:
            self.adapter_load_s = max(adapter_load_s, 1e-3)

    def learn(self, usage: Usage, seconds: float) -> float:
        """Blame each rate for the error by its share of the time. Return the error, as a logarithm."""
        step = usage.steps * self.step_s
        context = usage.context_tokens * self.context_token_s
        prefill = usage.prefill_tokens * self.prefill_token_s
        load = usage.adapter_loads * self.adapter_load_s
        predicted = step + context + prefill + load
        error = min(1.0, max(-1.0, math.log(max(seconds, 1e-6) / predicted)))  # one stall must not teach much
        self.samples += 1
        gain = error * max(0.1, 0.7 / (1 + self.samples / 50)) / predicted
        self.step_s *= math.exp(gain * step)
        self.context_token_s *= math.exp(gain * context)
        self.prefill_token_s *= math.exp(gain * prefill)
        self.adapter_load_s *= math.exp(gain * load)
        return error


class Mean:
    """Of the last hundred values or so."""

    def __init__(self, value: float, count: int = 1) -> None:
        self.value = value
        self._count = count

    def add(self, value: float) -> None:
        self._count = min(self._count + 1, 100)
        self.value += (value - self.value) / self._count


class Lengths:
    """Prompts of about one length tend to come from one application, and to get answers of about one length."""

    def __init__(self) -> None:
        self._all = Mean(200.0)
        self._by_prompt: dict[int, Mean] = {}
        self._cut_off = Mean(0.0)  # the share that run to `max_tokens`

    def expect(self, ticket: Ticket) -> float:
        natural = min(self._by_prompt.get(_bucket(ticket), self._all).value, ticket.max_tokens)
        whole = natural + self._cut_off.value * (min(ticket.max_tokens, 8 * natural) - natural)
        return max(1.0, whole - ticket.made / ticket.sequences, whole / 4)

    def learn(self, ticket: Ticket) -> None:
        made = ticket.made / ticket.sequences
        self._cut_off.add(made >= ticket.max_tokens)
        self._all.add(made)
        self._by_prompt.setdefault(_bucket(ticket), Mean(self._all.value)).add(made)


def _bucket(ticket: Ticket) -> int:
    return int(12 * math.log2(ticket.prompt_tokens + 64))


class Heat:
    """Recent requests a second, for each of `Ticket.topic`."""

    def __init__(self, half_life_s: float) -> None:
        self._half_life_s = half_life_s
        self._counts: dict[str | int, float] = {}
        self._halved_s = -math.inf

    def add(self, topic: str | int, now: float) -> None:
        if now - self._halved_s > self._half_life_s:
            self._halved_s = now
            self._counts = {other: count / 2 for other, count in self._counts.items() if count > 1}
        self._counts[topic] = self._counts.get(topic, 0.0) + 1

    def rate(self, topic: str | int) -> float:
        """Not counting the request that asks."""
        return max(0.0, self._counts.get(topic, 0.0) - 1) / (1.5 * self._half_life_s)


class Returns(Heat):
    """The same, where a run of requests counts once: it says little about when the next will come."""

    def __init__(self, half_life_s: float) -> None:
        super().__init__(half_life_s)
        self._in_run: OrderedDict[str | int, float] = OrderedDict()  # -> its latest request

    def add(self, topic: str | int, now: float) -> None:
        in_run = self._in_run
        while in_run and now - next(iter(in_run.values())) > _RUN_GAP_S:
            in_run.popitem(last=False)
        if in_run.pop(topic, None) is None:
            super().add(topic, now)
        in_run[topic] = now


class Turnover:
    """How long it takes for some slot to free by itself."""

    def __init__(self) -> None:
        self._gap_s = 0.0
        self._freed_s = -math.inf

    def note(self, now: float) -> None:
        self._gap_s += 0.1 * (min(now - self._freed_s, 5.0) - self._gap_s)
        self._freed_s = now

    def gap_s(self, now: float) -> float:
        return max(self._gap_s, now - self._freed_s)


@dataclass
class Experience:
    """All that one pass leaves to the next, apart from the workers and the queue."""

    rates: Rates = field(default_factory=Rates)
    lengths: Lengths = field(default_factory=Lengths)
    heat: Heat = field(default_factory=lambda: Heat(half_life_s=10))
    returns: Returns = field(default_factory=lambda: Returns(half_life_s=30))
    turnover: Turnover = field(default_factory=Turnover)
    slot_waits: Mean = field(default_factory=lambda: Mean(0.0, 100))  # the share of starts that slots held up
    arrived_s: float = -math.inf  # the latest arrival
    overdue_credit: float = 20.0  # overdue tickets that may now go first

    def note_start(self, overdue: bool, lacked_slot: bool) -> None:
        self.overdue_credit = min(max(self.overdue_credit + (-1 if overdue else _OVERDUE_SHARE), 0), _MOST_CREDIT)
        self.slot_waits.add(lacked_slot)

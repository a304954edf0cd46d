"""How fast one worker makes tokens: predicted from the work that it was given, and corrected by the token stream."""

import math
from dataclasses import dataclass

from router.scheduling import tuning
from router.scheduling.estimates import Rates
from router.scheduling.ticket import Ticket


@dataclass(slots=True)
class _Lap:
    """A stretch of one answer that is being timed: up to its first token, or from there on."""

    since_s: float
    made: int
    meters: list[float]


class Pace:
    def __init__(self, rates: Rates) -> None:
        self.slowness = 1.0  # its times over a typical worker's
        self.prefilling: dict[Ticket, float] = {}  # -> how long that should take
        self.prefilled_s = -math.inf  # when it will be through the prompts that it has
        self._rates = rates
        self._laps: dict[Ticket, _Lap] = {}
        self._first: Ticket | None = None  # the latest prompt that had no other ahead of it
        self._context_tokens = self._prefill_share = self._changed_s = 0.0
        self._meters = [0.0] * 4  # context tokens times seconds, prompt tokens, pairs of them, and adapter loads

    def step_s(self) -> float:
        """With no prompt in it."""
        return self.slowness * (self._rates.step_s + self._rates.context_token_s * self._context_tokens)

    def prefill_share(self, now: float) -> float:
        """The share of its recent time that went on prompts and adapter loads."""
        return self._prefill_share * math.exp((self._changed_s - now) / tuning.RECENT_S) if self._laps else 0.0

    def stretch(self, now: float) -> float:
        """The time per token over the time of a step."""
        return 1 / (1 - min(tuning.AIM, self.prefill_share(now)))

    def strain(self, now: float, target_s: float, more_s: float = 0.0) -> float:
        """1 where tokens come just at the target, with each step `more_s` longer."""
        return self.prefill_share(now) + (self.step_s() + more_s) / target_s

    def start(self, ticket: Ticket, cached_tokens: float, loads_adapter: bool, now: float) -> None:
        self._advance(now)
        self._laps[ticket] = _Lap(now, ticket.made, self._meters.copy())
        self._context_tokens += ticket.context_tokens
        prefill_s = self.prefill(ticket, cached_tokens, loads_adapter, now)
        if ticket.watched:
            self._first = self._first if self.prefilling else ticket
            self.prefilling[ticket] = prefill_s

    def prefill(self, ticket: Ticket, start: float, loads_adapter: bool, now: float) -> float:
        self._advance(now)
        end, meters = ticket.prompt_tokens + ticket.made, self._meters
        meters[1] += end - start
        meters[2] += (end - start) * (start + end) / 2
        meters[3] += loads_adapter
        seconds = self.slowness * (self._rates.prefill_s(start, end) + loads_adapter * self._rates.adapter_load_s)
        self.prefilled_s = max(now, self.prefilled_s) + seconds
        self._prefill_share += seconds / tuning.RECENT_S
        return seconds

    def first_token(self, ticket: Ticket, now: float, learn: bool) -> tuple[float, bool]:
        """Returns how long its prefill took, and whether no other prompt had a part in that."""
        if not self._end_prefill(ticket, now):
            return math.inf, False
        self._advance(now)
        alone, lap = ticket is self._first and not self.prefilling, self._laps[ticket]
        steps = 1.5 if len(self._laps) > 1 else 1.0  # it may have come in mid-step
        if alone and learn:
            self._learn(ticket, steps, now)
        self._laps[ticket] = _Lap(now, ticket.made, self._meters.copy())
        return now - lap.since_s - steps * self.step_s(), alone

    def stop(self, ticket: Ticket, now: float, learn: bool) -> None:
        self._advance(now)
        steps = (ticket.made - self._laps[ticket].made) / ticket.sequences
        if not self._end_prefill(ticket, now) and learn and steps >= (tuning.FEWEST_STEPS if ticket.watched else 1):
            self._learn(ticket, steps, now)
        del self._laps[ticket]
        self._context_tokens -= ticket.context_tokens
        if not self._laps:
            self._context_tokens, self.prefilled_s, self._first = 0.0, now, None

    def _end_prefill(self, ticket: Ticket, now: float) -> bool:
        if self.prefilling.pop(ticket, None) is None:
            return False
        self.prefilled_s = now + sum(self.prefilling.values())
        return True

    def _learn(self, ticket: Ticket, steps: float, now: float) -> None:
        """Compare the time that its latest `steps` took with all that the worker was given meanwhile."""
        lap = self._laps[ticket]
        if ticket.prompt_tokens and (seconds := now - lap.since_s) > tuning.TICK_S:
            context, *rest = [meter - before for meter, before in zip(self._meters, lap.meters, strict=True)]
            error = self._rates.learn([steps, steps * context / seconds, *rest], seconds / self.slowness)
            # It sinks back towards 1, so that what all workers have in common goes into the shared rates.
            self.slowness = self.slowness ** (1 - 1 / tuning.MEMORY) * math.exp(error / tuning.MEMORY**0.5)

    def _advance(self, now: float) -> None:
        if now != self._changed_s:
            self._meters[0] += self._context_tokens * (now - self._changed_s)
            self._prefill_share, self._changed_s = self.prefill_share(now), now

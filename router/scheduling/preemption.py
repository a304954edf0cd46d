"""Preempt: with every slot taken, adapters take turns.

Engines are faster than the token target, so an answer gets ahead of it, and can then pause and lend its slot. It keeps
its worker, whose prefix cache makes going on cheap. The gain is that its adapter's next request may come meanwhile,
and the two then share one turn.
"""

import math
from dataclasses import dataclass, field

from router.config.schema import LatencyTargets
from router.scheduling import tuning
from router.scheduling.estimates import Rates
from router.scheduling.load import Load
from router.scheduling.ticket import Ticket


@dataclass(slots=True)
class Moves:
    """To be carried out in this order."""

    paused: list[Ticket] = field(default_factory=list)
    resumed: list[Ticket] = field(default_factory=list)
    started: list[Ticket] = field(default_factory=list)
    cut_short: bool = False  # more may start, so another pass should follow at once


class Preemption:
    """The pauses and resumes of one pass."""

    def __init__(self, now: float, targets: LatencyTargets, rates: Rates) -> None:
        self.moves = Moves()
        self._now = now
        self._targets = targets
        self._rates = rates
        self._shortest_s = tuning.SHORTEST_PAUSE * targets.pause_s

    def has_turns(self, load: Load, fixed_slots: int) -> bool:
        """Whether its adapters can keep to the token target, with so many slots that cannot be lent."""
        need_s = max(1, len(load.by_adapter) - fixed_slots) * load.pace.step_s() * load.pace.stretch(self._now)
        has_s = (load.adapters.gpu_slots - fixed_slots) * self._targets.output_token_s
        return need_s <= tuning.DUTY * has_s and all(due_s > self._now for due_s in load.paused.values())

    def lends(self, load: Load) -> float:
        """The worst priority for which it would pause some answers now; 0 if it would for none."""
        lender = self._lender(load)
        if not lender or load.adapters.free_slots < 0 or self._gain_s(load, lender) < 2 * self._shortest_s:
            return 0
        return min([ticket.priority for ticket in load.by_adapter[lender]])

    def open(self, load: Load, adapter: str) -> None:
        """Give an adapter a slot, and let its paused answers go on."""
        if not load.adapters.admits(adapter) and (lender := self._lender(load)):
            load.pause(lender, max(self._due_s(load, lender), self._now + self._shortest_s), self._now)
            self.moves.paused += load.by_adapter[lender]
        if adapter in load.paused:
            load.resume(adapter, self._now)
            self.moves.resumed += load.by_adapter[adapter]

    def resume(self, load: Load, early: bool) -> None:
        """Let go on what is due, or with `early` whatever has a free slot."""
        soon_s = min(max(self._now, load.pace.prefilled_s), self._now + self._shortest_s)  # going on takes a prefill
        for adapter, due_s in sorted(load.paused.items(), key=lambda item: item[1]):
            if load.adapters.free_slots > 0:
                if early or due_s <= soon_s:
                    self.open(load, adapter)
            elif not early and due_s <= soon_s and (lender := self._lender(load)):
                # A pause at its limit ends whatever that costs the lender, who may yet catch up.
                if self._limit_s(load, adapter) <= soon_s or self._due_s(load, lender) > soon_s + self._shortest_s:
                    self.open(load, adapter)
            elif self._now > self._limit_s(load, adapter) + self._targets.pause_s:
                self.open(load, adapter)  # nothing can be paused for it, so it waits in the engine

    def _limit_s(self, load: Load, adapter: str) -> float:
        return min([one.last_s for one in load.by_adapter[adapter]]) + tuning.LONGEST_PAUSE * self._targets.pause_s

    def _due_s(self, load: Load, adapter: str) -> float:
        """If it is paused now, when it must go on to keep to the targets."""
        behind_s = [one.first_s + tuning.PACE * self._targets.rest_s(one.made) for one in load.by_adapter[adapter]]
        return min(self._limit_s(load, adapter), *behind_s)

    def _gain_s(self, load: Load, adapter: str) -> float:
        tickets = load.by_adapter[adapter]
        again = sum([one.prompt_tokens + one.made - load.kept_tokens(one) for one in tickets])
        prefill_s = len(load.adapters.running) * self._rates.prefill_s(0, again)  # a prefill holds up every slot
        return self._due_s(load, adapter) - self._now - tuning.RESUME_S * len(tickets) - prefill_s

    def _lender(self, load: Load) -> str:
        """The running adapter that is best paused, if any can be."""
        chosen_s, best = load.lender
        if self._now - chosen_s > 2 * tuning.TICK_S or not all(
            one.may_pause() for one in load.by_adapter.get(best, ())
        ):
            best, most_s = "", -math.inf
            for adapter in load.adapters.running if load.capacity.prefix_cache else ():
                tickets = load.by_adapter[adapter]
                if adapter in load.fixed or self._targets.pause_s - tuning.RESUME_S * len(tickets) < most_s:
                    continue
                if load.pace.prefilling.keys().isdisjoint(tickets) and (gain_s := self._gain_s(load, adapter)) > most_s:
                    if all(ticket.may_pause() for ticket in tickets):
                        best, most_s = adapter, gain_s
            load.lender = self._now, best
        return best

"""With every slot taken, adapters take turns.

Engines are faster than the token target, so an answer gets ahead of it, and can then pause and lend its slot. It keeps
its worker, whose prefix cache makes going on cheap. The gain is that its adapter's next request may come meanwhile,
and the two then share one turn.
"""

from dataclasses import dataclass, field

from router.config.schema import LatencyTargets
from router.scheduling.learning import Heat
from router.scheduling.load import Lender, Load
from router.scheduling.ticket import Ticket

# How long a pause is, in shares of `pause_s`
_LONGEST = 0.8  # the rest is for getting going again
_SHORTEST = 0.15
_NEARLY_OVER = 0.2
_MARGIN = 0.075  # taken off an answer's lead
_CAUTION = 0.5  # the share of the token target that a lead leaves out, on a worker that only just meets it
_BACKLOGS = 1.5  # going on takes this many prefill backlogs, as more prompts may join the same step

# Whether it pays, in seconds of a slot
_LEAST_WORTH_S = 0.55
_ANSWER_S = 0.17  # what it costs to stop an answer and start it again
_EVEN_RATE = 0.08  # an adapter that returns this often each second gains half of its pause
_LEAD = 0.05  # more, for each second that the lender is ahead
_CROWDED = 0.5  # the share of a worker's slot time that its adapters may need just to keep up
_FULL = 0.8  # the same, before a slot is given to an answer that cannot be paused
_REVIEW_S = 0.05


@dataclass(slots=True)
class Moves:
    """To be carried out in this order."""

    paused: list[Ticket] = field(default_factory=list)
    resumed: list[Ticket] = field(default_factory=list)
    started: list[Ticket] = field(default_factory=list)
    cut_short: bool = False  # more may start, so another pass should follow at once


class Lending:
    """Those of one pass."""

    def __init__(self, now: float, targets: LatencyTargets, returns: Heat) -> None:
        self.moves = Moves()
        self._now = now
        self._targets = targets
        self._returns = returns
        self._shortest_s = _SHORTEST * targets.pause_s

    def pays(self, load: Load) -> bool:
        """Whether the worker should lend a slot to one more adapter."""
        return self._lender(load).pays

    def lends(self, load: Load, ticket: Ticket) -> bool:
        lender = self._lender(load)
        if ticket.priority > lender.priority or not ticket.pausable:
            return False
        return lender.behind_s > self._now + self._shortest_s if ticket.adapter in load.paused else lender.pays

    def allows(self, load: Load, ticket: Ticket) -> bool:
        """Whether its paused answers will still get their turns, if the ticket starts there."""
        if any(pause.limit_s < self._now for pause in load.paused.values()):
            return False
        return ticket.pausable or ticket.adapter in load.fixed or not self._crowded(load, len(load.fixed) + 1, _FULL)

    def open(self, load: Load, adapter: str) -> None:
        """Give an adapter a slot, and let its paused answers go on."""
        now = self._now
        if not load.adapters.admits(adapter) and (lender := self._lender(load)).adapter:
            tickets = list(load.sharers[lender.adapter])
            due_s = min(lender.limit_s, max(lender.behind_s, now + self._shortest_s))
            load.pause(lender.adapter, now, due_s, lender.limit_s)
            self.moves.paused += tickets
        if adapter in load.paused:
            self.moves.resumed += load.resume(adapter, now)

    def serve_due(self, load: Load) -> None:
        """Before any new ticket gets a slot."""
        while load.paused and (adapter := self._due(load)):
            self.open(load, adapter)

    def fill(self, load: Load) -> None:
        """With the slots that new tickets have left."""
        while load.paused and load.adapters.free_slots > 0:
            self.open(load, _first_due(load))

    def _due(self, load: Load) -> str | None:
        """A pause at its limit ends whatever that costs the lender, who may yet catch up."""
        now, paused, first = self._now, load.paused, _first_due(load)
        soon_s = now + min(_BACKLOGS * load.backlog_s(now), _LONGEST / 2 * self._targets.pause_s)
        if load.adapters.free_slots > 0:
            nearly_s = now if self.pays(load) else now + _NEARLY_OVER * self._targets.pause_s
            return first if paused[first].due_s <= max(soon_s, nearly_s) else None
        if paused[first].due_s > soon_s:
            return None
        lender = self._lender(load)
        longest = min(paused, key=lambda adapter: paused[adapter].limit_s)
        if paused[longest].limit_s <= soon_s:
            return longest if lender.limit_s > paused[longest].limit_s + _REVIEW_S else None
        return first if lender.behind_s > soon_s + self._shortest_s else None

    def _lender(self, load: Load) -> Lender:
        now, lender = self._now, load.lender
        if lender and lender.checked_s == now:
            return lender
        fresh = lender and now - lender.chosen_s < _REVIEW_S
        if not (lender and fresh and all(ticket.may_pause() for ticket in load.sharers.get(lender.adapter, ()))):
            lender = load.lender = self._choose(load)
        lender.checked_s = now
        lender.pays = (
            lender.worth_s > _LEAST_WORTH_S
            and load.adapters.free_slots >= 0
            and not self._crowded(load, len(load.fixed), _CROWDED)
            and all(pause.due_s > now for pause in load.paused.values())
        )
        return lender

    def _crowded(self, load: Load, fixed_slots: int, share: float) -> bool:
        adapters = len(load.adapters.running) + len(load.paused) - fixed_slots
        slots = load.adapters.gpu_slots - fixed_slots
        return adapters * load.token_s(self._now) >= share * slots * self._targets.output_token_s

    def _choose(self, load: Load) -> Lender:
        now, targets = self._now, self._targets
        best, aim = Lender(now), 1 - _CAUTION * (load.token_s(now) / targets.output_token_s) ** 2
        for adapter, tickets in load.sharers.items() if load.capacity.prefix_cache else ():
            cost_s = _ANSWER_S * len(tickets)
            if not load.capacity.answer_cache:  # a prefill holds up every slot
                cost_s += len(load.sharers) * sum([load.repeat_s(ticket) for ticket in tickets])
            if (
                adapter in load.fixed
                or targets.pause_s - cost_s < best.worth_s
                or not load.prefilling.isdisjoint(tickets)
            ):
                continue
            behind_s = min([ticket.first_s + aim * targets.rest_s(ticket.made) for ticket in tickets])
            behind_s -= _MARGIN * targets.pause_s
            rate, lead_s = self._returns.rate(adapter), behind_s - now
            gain = rate / (rate + _EVEN_RATE) * (1 + _LEAD * lead_s)
            saved_s = min(min(lead_s, _LONGEST * targets.pause_s) * gain, targets.pause_s) if lead_s > 0 else lead_s
            if saved_s - cost_s > best.worth_s and all(ticket.may_pause() for ticket in tickets):
                limit_s = min([ticket.last_s for ticket in tickets]) + _LONGEST * targets.pause_s
                priority = min([ticket.priority for ticket in tickets])
                best = Lender(now, adapter, saved_s - cost_s, behind_s, limit_s, priority)
        return best


def _first_due(load: Load) -> str:
    return min(load.paused, key=lambda adapter: load.paused[adapter].due_s)

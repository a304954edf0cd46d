"""What it costs everyone, in seconds, to start a ticket on a worker."""

from operator import attrgetter

from router.config.schema import LatencyTargets
from router.scheduling.learning import Experience
from router.scheduling.load import Load, time_per_token_s
from router.scheduling.ticket import Ticket

# Weights. What depends on the hardware is learnt.
_AIM = 0.9  # of the first-token target; the rest is for what cannot be foreseen
_MISS = 20  # a missed first token, in first-token targets
_STRAIN_FROM = 0.9  # of the time that the token target allows
_STRAIN = 150  # how steeply work gets dearer from there
_SLOT_PRICE_IDLE = 0.1  # of a slot-second, in seconds of waiting
_SLOT_PRICE_FULL = 33  # the same, added when every slot is taken
_COPY = 5  # a prefill or a load that another worker would be spared
_LONE_SLOT = 0.35  # how much of a delay lengthens the hold on a slot with one request
_PAUSED = 0.65  # the same, for a paused adapter
_PACE = 0.4  # how much of a worker's token time counts in the time for which a slot is held
_HEAT_S = 0.3  # requests for an adapter that come within this time share the price of its slot


def first_token_by_s(ticket: Ticket, targets: LatencyTargets) -> float:
    return ticket.arrived_s + _AIM * targets.first_token_s + targets.prompt_token_s * ticket.prompt_tokens


class Costs:
    """The prices of one moment."""

    def __init__(self, now: float, targets: LatencyTargets, experience: Experience, scarcity: float) -> None:
        self._now = now
        self._targets = targets
        self._rates = experience.rates
        self._heat = experience.heat
        self._slot_price = _SLOT_PRICE_IDLE + _SLOT_PRICE_FULL * scarcity**4

    def of(self, ticket: Ticket, loads: list[Load]) -> dict[str, float]:
        now, rates, targets = self._now, self._rates, self._targets
        tokens, adapter, heat = ticket.expected_tokens, ticket.adapter, self._heat.rate(ticket.topic)
        context_s = rates.context_token_s * ticket.context_tokens
        allowed_s = first_token_by_s(ticket, targets) - now if now <= ticket.start_by_s else float("inf")
        # A second copy of a prefix or an adapter evicts something else, which pays only if it is hot.
        copy_weight = _COPY / (1 + heat)
        costs_s = {}
        for load in loads:
            others, slowness, stall_s = len(load.tickets), load.slowness, load.stall_s(ticket)
            step_s, stalled = load.step_s() + slowness * context_s, load.stalled(now)

            # Its own time
            wait_s = load.backlog_s(now) + slowness * stall_s
            token_s = time_per_token_s(step_s, stalled)
            cost_s = wait_s + tokens * token_s

            # The engine time that it takes from the others, which is dearer when they are near the token target
            work_s = stall_s + tokens * context_s
            if stall_s > ticket.stall_s:
                work_s += copy_weight * (stall_s - ticket.stall_s)
            work_s *= slowness
            strain = stalled + step_s / targets.output_token_s - _STRAIN_FROM
            cost_s += others * work_s * (1 + _STRAIN * strain**2 if strain > 0 else 1)

            # Slot time. A hot adapter's slot never frees anyway, so work is cheap beside it and dear beside cold ones.
            slot_s = (_LONE_SLOT * load.lone_slots + _PAUSED * len(load.paused)) * work_s
            if adapter:
                slot_s += load.slot_steps(ticket) * (rates.step_s + _PACE * token_s) / (1 + _HEAT_S * heat)
            cost_s += self._slot_price * slot_s

            if not others:
                cost_s /= slowness  # idle workers take turns, or one that was once slow would never be tried again
            if wait_s > allowed_s:
                cost_s += _MISS * targets.first_token_s
            costs_s[load.worker] = cost_s
        return costs_s


def has_known_costs(ticket: Ticket, loads: list[Load]) -> bool:
    return bool(ticket.prompt_tokens) and all(load.sized for load in loads)


def costs_by_count(ticket: Ticket, loads: list[Load]) -> dict[str, float]:
    """Where too little is known: a second for each request in flight, and under one for what is not cached."""
    return {load.worker: len(load.tickets) + min(load.stall_s(ticket), 0.99) for load in loads}


def cheapest(loads: list[Load], costs_s: dict[str, float]) -> Load:
    """Of equals, the one that has gone longest without a start."""
    least_s = min(costs_s.values()) * (1 + 1e-9)
    return min([load for load in loads if costs_s[load.worker] <= least_s], key=attrgetter("turn"))

"""Place, wait and hold: which worker a ticket goes to, and whether it goes now."""

from collections.abc import Container
from typing import NamedTuple

from router.config.schema import LatencyTargets
from router.scheduling import tuning
from router.scheduling.estimates import Estimates
from router.scheduling.load import Load
from router.scheduling.ticket import Ticket


class _Offer(NamedTuple):
    cost_s: float  # to everyone
    turn: int
    thrash_s: float  # the time to recompute the protected contexts that it evicts, if that is reason to hold it
    load: Load


class Placement:
    """The prices of one moment."""

    def __init__(self, now: float, loads: list[Load], room: int, targets: LatencyTargets, estimates: Estimates) -> None:
        """`room` is how many of the workers can take more."""
        self._now = now
        self._loads = loads
        self._targets = targets
        self._estimates = estimates
        self._crowd = 1 + sum([len(load.tickets) for load in loads]) / len(loads)  # those whom a prefill delays
        slots = sum([load.capacity.gpu_slots or 0 for load in loads])
        taken = slots and min(1.0, sum([len(load.by_adapter) for load in loads]) / slots)
        self._slot_price = tuning.SLOT_PRICE * (taken**2 * room / len(loads)) ** 2  # a slot is no use without room

    def place(self, ticket: Ticket, able: list[Load], wanted: Container[str] = ()) -> Load | None:
        """The cheapest of `able`; or a warm worker outside it, to wait for; or None, to hold the ticket.

        Other tickets wait for the `wanted` workers, and taking their place would start a chain of misses.
        """
        busy = [load for load in self._loads if load.is_warm(ticket) and load not in able and load.may_run(ticket)]
        found = {load: load.cache.find(ticket.prefix)[1] for load in able + busy}
        prefills_s = {load: load.prefill_s(ticket, cached) for load, cached in found.items()}
        if not (ticket.prompt_tokens and all(load.sized for load in able)):
            # Too little is known to price it, so a request in flight counts as a second.
            costs_s = ticket.costs_s = {load.worker: len(load.tickets) + prefills_s[load] for load in able}
            return min(able, key=lambda load: (costs_s[load.worker], load.turn))
        least_s, warmest = min(prefills_s.values()), max(found, key=found.__getitem__)
        # A second copy of a prefix or an adapter evicts something else, but pays if many requests will share it.
        sharers = warmest.cache.running[ticket.prefix[found[warmest] - 1]] if found[warmest] else 0
        if ticket.adapter:
            sharers = max([len(load.by_adapter.get(ticket.adapter, ())) for load in found])
        copy_price = tuning.COPY * self._crowd / (1 + (sharers / tuning.SHARERS) ** 2)

        def offer(load: Load) -> _Offer:
            cost_s, thrash_s = self._cost(ticket, load, found[load], prefills_s[load])
            return _Offer(round(cost_s + copy_price * (prefills_s[load] - least_s), 9), load.turn, thrash_s, load)

        offers = [offer(load) for load in able]
        ticket.costs_s = {one.load.worker: one.cost_s for one in offers}
        best = min([one for one in offers if not one.thrash_s], default=None)
        if not (best or ticket.held):
            longest_s = tuning.HOLD * min([one.thrash_s for one in offers])
            ticket.hold_until_s = min(ticket.hold_until_s, ticket.arrived_s + longest_s)
        if not busy:
            return best and best.load
        cold_s = prefills_s[(best or min(offers)).load]
        warmer = [
            offer(one) for one in busy if prefills_s[one] < tuning.AIM * cold_s or ticket.adapter in one.by_adapter
        ]
        if warm := min([one for one in warmer if not one.thrash_s], default=None):
            if not best:
                return warm.load
            saving_s = (best.cost_s - warm.cost_s) / self._crowd
            intrudes = best.load.worker in wanted and best.load.worker != ticket.seen_on
            if saving_s > 0 and (intrudes or self._now - ticket.arrived_s < tuning.WAIT * saving_s):
                return warm.load
        return best and best.load

    def _cost(self, ticket: Ticket, load: Load, cached: int, prefill_s: float) -> tuple[float, float]:
        others, now, pace, tokens = len(load.tickets), self._now, load.pace, ticket.expected_tokens
        slowness = pace.slowness
        context_s = slowness * self._estimates.rates.context_token_s * ticket.context_tokens
        answer_s = tokens * (pace.step_s() + context_s) * pace.stretch(now)
        delay_s = slowness * prefill_s + tokens * context_s  # to each of the others
        strain = min(1.0, pace.strain(now, self._targets.output_token_s, context_s))
        cost_s = max(0.0, pace.prefilled_s - now) + slowness * prefill_s + answer_s
        cost_s += others * delay_s * (1 + tuning.STRAIN * strain**4)
        if self._slot_price:
            slot_s = answer_s / (1 + len(load.by_adapter.get(ticket.adapter, ()))) ** 2 if ticket.adapter else 0.0
            cost_s += self._slot_price * (slot_s + (load.lone_slots + len(load.paused)) * delay_s)
        if not others:
            cost_s /= slowness  # idle workers take turns, or one that was once slow would never be tried again
        evicted_s, protected_s = self._eviction_s(ticket, load, cached) if self._estimates.reuse.value else (0, 0)
        saved_s = max(0.0, self._estimates.rates.prefill_s(0, ticket.prompt_tokens) - prefill_s)
        holds = now < ticket.hold_until_s and load.recall < 1 / 2 and bool(load.capacity.kv_cache_tokens)
        holds = holds and protected_s > tuning.THRASH * (saved_s + self._targets.first_token_s)
        return cost_s + tuning.EVICTION * self._crowd * evicted_s, protected_s * holds

    def _eviction_s(self, ticket: Ticket, load: Load, cached: int) -> tuple[float, float]:
        """The time to recompute what the ticket would evict, times the chance that it is wanted again.

        The second figure is the part for contexts that are between the turns of a conversation.
        """
        prefill_s, evicted_s, protected_s = self._estimates.rates.prefill_s, 0.0, 0.0
        new_tokens = load.kv_tokens(ticket) - cached * ticket.block_tokens
        for context, lost in load.cache.victims(ticket.prefix, cached, new_tokens):
            end, idle_s = context.end * context.block_tokens, self._now - context.idle_since_s
            miss_s = prefill_s(end - lost, end) * (1 - load.recall) * self._estimates.chance_wanted(idle_s)
            keep_s = tuning.KEEP * prefill_s(context.start * context.block_tokens, end)
            evicted_s += miss_s
            protected_s += miss_s * (idle_s < keep_s and context.priority <= ticket.priority)
        return evicted_s, protected_s

"""One pass over the front of the queue, which pairs tickets with workers.

Tickets are tried in the order of their rank. One that cannot start may claim a worker or a slot, which is then
not fed with tickets of a lower rank. Claims are made anew in every pass, so none can leak.
"""

import math
from collections.abc import Callable
from functools import cached_property

from router.config.schema import LatencyTargets
from router.scheduling.cost import Costs, cheapest, costs_by_count, has_known_costs
from router.scheduling.learning import Experience, Rates
from router.scheduling.lending import Lending
from router.scheduling.load import Load
from router.scheduling.ticket import Ticket
from router.scheduling.waiting import Waiting

_OVERDUE, _TIMELY, _LATE = range(3)
_Rank = tuple[float, ...]  # the priority, the tenant's turn, one of the three above, and what orders that class
_STANDING = 2

# When a worker is given no more
_PRESSURE = 0.95  # of the time that the token target allows
_SLOW = 0.05  # less, for each time that a worker is slower: one prompt moves it further
_BACKLOG = 0.25  # of the first-token target, in prompts still to do

# Timely tickets against late ones
_SLOT_ORDER = 10  # seconds further back in the queue, for each second of slot time
_RESERVED_SLOTS = 0.05  # the share that late tickets leave free
_SWAMPED = 0.5  # tickets that wait, for each that runs
_SLOT_LEAD = 2  # the slots that may have to free before one is an overdue ticket's

# Waiting for a better worker, in first-token targets
_WORTH_WAITING = 3  # the least saving
_LAST_CALL = 0.2  # with this much time left, take what there is,
_LEAST_PATIENCE = 0.15  # unless others wait for that worker,
_AWAITED = 0.5  # or did this long ago
_LAST_TURN = 0.4  # with this much time left, stop waiting for a paused adapter's turn

# The most that one pass does, since streams wait meanwhile
_START_LOOKS = 200  # at a worker, for a ticket that starts
_LOOKS = 256  # the same, for one that goes on waiting
_CLAIMS = 4


def at_ease(load: Load, now: float, targets: LatencyTargets, rates: Rates) -> bool:
    """Whether it can take more and keep its requests within the targets, or could not do so anyway."""
    if not load.sized or rates.step_s > targets.output_token_s:
        return True
    if load.prefilling and load.backlog_s(now) > _BACKLOG * targets.first_token_s:
        return False
    if load.stalled(now) + load.step_s() / targets.output_token_s < _PRESSURE - _SLOW * max(0, load.slowness - 1):
        return True
    too_slow = load.slowness * rates.step_s > 0.6 * targets.output_token_s
    return too_slow or not rates.trusted or len(load.tickets) == len(load.prefilling)


def count_slots(loads: list[Load]) -> tuple[int, int]:
    """Those in use, and all."""
    slotted = [load.adapters for load in loads if load.open and load.capacity.gpu_slots]
    return sum([adapters.used_slots for adapters in slotted]), sum([adapters.gpu_slots for adapters in slotted])


class Matching:
    def __init__(
        self,
        now: float,
        loads: list[Load],
        waiting: Waiting,
        targets: LatencyTargets,
        experience: Experience,
        lending: Lending,
    ) -> None:
        self._now = now
        self._lending = lending
        self._loads = loads
        self._waiting = waiting
        self._targets = targets
        self._experience = experience
        self._hopeless = experience.rates.step_s > targets.output_token_s  # so first come, first served
        self._room = [load for load in loads if not load.full]
        self._easy = [load for load in self._room if not load.tickets or at_ease(load, now, targets, experience.rates)]
        used, slots = count_slots(loads)
        # Slots are worth less when workers are short of room too.
        scarcity = used / (slots or 1) * (len(self._easy) / (len(loads) or 1)) ** 2
        self._costs = Costs(now, targets, experience, scarcity)
        self._paused = [adapter for load in loads for adapter in load.paused]
        self._none_free = used + len(self._paused) >= slots > 0
        self._slots_full = used + 1 >= 0.95 * slots > 0
        arriving = now - experience.arrived_s < targets.first_token_s
        self._spare_slots = slots - used - arriving * int(_RESERVED_SLOTS * slots)  # those that late tickets may take
        self._slot_wait_s = _SLOT_LEAD * experience.turnover.gap_s(now)
        self._claims: dict[tuple[str, str | None], _Rank] = {}  # a worker, or a slot on it -> the last rank let in
        self._claimants: set[str] = set()  # adapters
        self._looks = _LOOKS
        self._starts = 1 + _START_LOOKS // (len(loads) + 8)

    def run(self, start: Callable[[Ticket, Load], bool]) -> bool:
        """`start` returns whether it may now be another tenant's turn. Return whether the pass was cut short."""
        while self._waiting and self._room and self._starts > 0 and self._walk(start):
            pass
        return self._starts <= 0

    def _walk(self, start: Callable[[Ticket, Load], bool]) -> bool:
        """Start what can start, best first. Return whether the queue deserves another look."""
        experience, started = self._experience, False
        front, strays = self._front()
        for rank, ticket in sorted([(self._rank(ticket), ticket) for ticket in front | strays]):
            overdue = rank[_STANDING] == _OVERDUE
            if overdue and experience.overdue_credit < 1 and not ticket.urgent:
                return True  # its rank has changed
            if self._looks <= 0 and ticket not in strays and not ticket.pinned:
                continue
            if ticket.adapter in self._paused and not overdue and self._awaits_turn(ticket):
                continue
            if not (able := self._able(ticket, rank)):
                self._claim(ticket, rank)
            elif load := self._choose(ticket, rank, able):
                opens_slot = bool(ticket.adapter) and ticket.adapter not in load.adapters.running
                started, turn_passed = True, start(ticket, load)
                self._note_start(ticket, load, overdue, opens_slot)
                if turn_passed or not self._room or self._starts <= 0:
                    break
        return started and self._looks > 0

    def _note_start(self, ticket: Ticket, load: Load, overdue: bool, opens_slot: bool) -> None:
        if load.full:
            self._room.remove(load)
        if load in self._easy and (load.full or not at_ease(load, self._now, self._targets, self._experience.rates)):
            self._easy.remove(load)
        self._spare_slots -= opens_slot * load.slots(ticket)
        self._starts -= 1
        waited = bool(load.paused) or self._now - ticket.arrived_s > self._targets.first_token_s / 2
        lacked_slot = opens_slot and waited and self._slots_full and 2 * len(self._easy) > len(self._loads)
        self._experience.note_start(overdue, lacked_slot)

    def _front(self) -> tuple[set[Ticket], set[Ticket]]:
        now, waiting = self._now, self._waiting
        if len(waiting) == 1:
            return set(waiting), set()
        joinable = {""}.union(*[load.adapters.running for load in self._easy]) if self._easy else set()
        slot_free = any(
            load.adapters.free_slots > 0 or load.paused or (self._none_free and self._lending.pays(load))
            for load in self._easy
        )
        timely = slot_free or waiting.contested or ("" in joinable and "" in waiting.by_adapter)
        front = waiting.front(now, {load.worker for load in self._room}, joinable, timely)
        if not (slot_free or waiting.contested):
            front = {one for one in front if one.adapter in joinable or one.urgent or self._overdue(one)}
        return front, waiting.strays()

    @cached_property
    def _running(self) -> set[str]:
        return {""}.union(*[load.adapters.running for load in self._loads])

    def _awaits_turn(self, ticket: Ticket) -> bool:
        """Its adapter is paused, and the longer that lasts, the more requests share the next turn."""
        left_s = ticket.start_by_s - self._now
        return left_s > _LAST_TURN * self._targets.first_token_s and ticket.adapter not in self._running

    @cached_property
    def _swamped(self) -> bool:
        """In overload, even a late ticket that joins a slot keeps timely ones from getting it."""
        waiting, running = self._waiting, sum([len(load.tickets) for load in self._loads])
        return (
            self._slots_full
            and not (self._hopeless or waiting.contested)
            and len(waiting) > _SWAMPED * running
            and waiting.has_timely(self._now, len(self._loads))
        )

    def _overdue(self, ticket: Ticket) -> bool:
        """Sooner for one that needs a slot, the more seldom slots free."""
        left_s = ticket.overdue_s - self._now
        if self._now <= ticket.start_by_s or left_s > self._slot_wait_s:
            return False
        return left_s <= 0 or ticket.adapter not in self._running

    def _rank(self, ticket: Ticket) -> _Rank:
        waiting, experience = self._waiting, self._experience
        order_s = ticket.overdue_s
        if ticket.urgent or (experience.overdue_credit >= 1 and self._overdue(ticket)):
            standing = _OVERDUE
        elif self._now > ticket.start_by_s or self._hopeless:
            standing = _LATE
        else:
            standing, order_s = _TIMELY, ticket.order_s
            if ticket.adapter:  # those that wait for one adapter will share its slot
                slot_s = ticket.expected_tokens * experience.rates.step_s
                order_s += _SLOT_ORDER * slot_s / len(waiting.by_adapter[ticket.adapter])
        return ticket.priority, waiting.turn(ticket), standing, order_s, ticket.overdue_s, waiting.serials[ticket]

    def _able(self, ticket: Ticket, rank: _Rank) -> list[Load]:
        adapter, claims, standing = ticket.adapter, self._claims, rank[_STANDING]
        loads = self._room if standing == _OVERDUE else self._easy
        if adapter and standing == _LATE and self._swamped:
            loads = [load for load in loads if not load.tickets]
        elif adapter:
            may_open = standing != _LATE or self._spare_slots > 0 or self._hopeless or self._waiting.contested
            loads = [
                load
                for load in loads
                if adapter in (running := load.adapters.running)
                or (load.adapters.free_slots > 0 and (may_open or not (running and load.capacity.gpu_slots)))
                or (
                    self._none_free
                    and not (standing == _LATE and adapter in load.paused)
                    and self._lending.lends(load, ticket)
                )
            ]
        able = [load for load in loads if load.fits(ticket) and load.may_run(ticket)]
        if adapter:
            able = [load for load in able if not load.paused or self._lending.allows(load, ticket)]
        if claims:
            able = [
                load
                for load in able
                if rank <= claims.get((load.worker, None), rank) and rank <= claims.get((load.worker, adapter), rank)
            ]
        if not able:
            self._looks -= max(len(loads), len(self._loads) // 8)
        return able

    @cached_property
    def _slots(self) -> list[tuple[int, str, str, Load]]:
        """Those with the fewest requests first. Draining keeps a slot there, so each pass claims the same ones."""
        return sorted(
            [(count, load.worker, name, load) for load in self._loads for name, count in load.adapters.running.items()]
        )

    def _claim(self, ticket: Ticket, rank: _Rank) -> None:
        overdue, claims = rank[_STANDING] == _OVERDUE, self._claims
        if not (overdue or self._waiting.contested) or len(self._claimants) >= _CLAIMS:
            return
        if ticket.adapter in self._claimants:
            return
        loads = {load.worker: load for load in self._loads if load.may_run(ticket)}
        self._looks -= len(self._loads) // 2
        if not loads:
            return
        self._claimants.add(ticket.adapter)
        ticket.urgent = overdue
        bar = rank if overdue else (*rank[:_STANDING], math.inf)
        if slotted := [load for load in loads.values() if load.has_slot(ticket)]:
            claims.setdefault((min(slotted, key=lambda load: load.kv_tokens).worker, None), bar)
            return
        for _, worker, adapter, _ in self._slots:
            if worker in loads and (worker, adapter) not in claims:
                claims[worker, adapter] = bar
                return

    def _choose(self, ticket: Ticket, rank: _Rank, able: list[Load]) -> Load | None:
        """The cheapest of `able`, unless a busy worker is worth waiting for."""
        now, overdue = self._now, rank[_STANDING] == _OVERDUE
        if now < ticket.review_s and not overdue and all(o.tickets and o.worker != ticket.awaits for o in able):
            self._looks -= len(able) // 4
            return None
        known = has_known_costs(ticket, able)
        costs_s = ticket.costs_s = self._costs.of(ticket, able) if known else costs_by_count(ticket, able)
        best = cheapest(able, costs_s)
        if not known or self._hopeless or len(able) == len(self._loads) or not all(load.tickets for load in able):
            return best
        if not (better := self._worth_waiting_for(ticket, rank, best, costs_s)):
            return best
        self._looks -= 2 * len(self._loads)
        ticket.awaits = better.worker
        ticket.review_s = now + self._targets.first_token_s * (0.1 if rank[_STANDING] == _TIMELY else 0.3)
        better.awaited_s = now + _AWAITED * self._targets.first_token_s
        if overdue:
            self._claims.setdefault((better.worker, None), rank)
        return None

    def _worth_waiting_for(self, ticket: Ticket, rank: _Rank, best: Load, costs_s: dict[str, float]) -> Load | None:
        """A busy worker that has the ticket's prefix or adapter, if the saving outweighs the risk of waiting."""
        target_s, timely = self._targets.first_token_s, rank[_STANDING] == _TIMELY
        patience = (ticket.start_by_s - self._now) / target_s - _LAST_CALL if timely else 1.0
        if (
            best.awaited_s > self._now
        ):  # taking the place of a ticket that is cached there would start a chain of misses
            patience = max(patience, _LEAST_PATIENCE)
        if patience <= 0:
            return None
        stall_s = best.stall_s(ticket)
        warmer = [
            load
            for load in self._loads
            if load.worker not in costs_s
            and (
                ticket.adapter in load.adapters.running or (load.has_cached(ticket) and load.stall_s(ticket) < stall_s)
            )
            and load.may_run(ticket)
            and (timely or load.has_slot(ticket))
            and ticket.expected_tokens * load.step_s() < target_s * len(load.tickets)  # some answer will end soon
        ]
        if not warmer:
            return None
        warm_costs_s = self._costs.of(ticket, warmer)
        better = min(warmer, key=lambda load: warm_costs_s[load.worker])
        return (
            better
            if (costs_s[best.worker] - warm_costs_s[better.worker]) * patience > _WORTH_WAITING * target_s
            else None
        )

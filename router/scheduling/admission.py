"""Admit: one pass over the front of the queue, which starts what the workers have room for.

A ticket that has a right to go first, and cannot start, claims a worker or a slot. That is then not fed with tickets
of a lower rank. Claims are made anew in every pass, so none can leak.
"""

import math
from collections.abc import Callable
from functools import cached_property

from router.config.schema import LatencyTargets
from router.scheduling import tuning
from router.scheduling.estimates import Estimates
from router.scheduling.load import Load
from router.scheduling.placement import Placement
from router.scheduling.preemption import Preemption
from router.scheduling.ticket import Ticket
from router.scheduling.waiting import Rank, Waiting


def keeps_pace(load: Load, now: float, targets: LatencyTargets) -> bool:
    """Whether it can take more, and keep its requests within the targets."""
    pace = load.pace
    if not (load.sized and load.tickets):
        return True
    if pace.prefilling and pace.prefilled_s - now > tuning.BACKLOG * targets.first_token_s:
        return False
    none_decodes = len(pace.prefilling) == len(load.tickets)
    return none_decodes or pace.strain(now, targets.output_token_s) < tuning.PACE


class Admission:
    def __init__(
        self, now: float, loads: list[Load], waiting: Waiting, targets: LatencyTargets, estimates: Estimates
    ) -> None:
        self._now = now
        self._loads = loads
        self._waiting = waiting
        self._targets = targets
        self._estimates = estimates
        self._note_overload()
        self._room = [load for load in loads if self._has_room(load)]
        self._lending: dict[Load, float] | None = None  # -> the worst priority that it lends a slot to
        self._claims: dict[tuple[Load, str | None], Rank] = {}  # a worker, or a slot on it -> the last rank let in
        self._contested = len({account for account, _, _ in waiting.lines}) > 1
        self._looks = tuning.LOOKS

    def run(self, preemption: Preemption, start: Callable[[Ticket, Load], bool]) -> bool:
        """`start` returns whether it may now be another tenant's turn. Returns whether another pass is needed."""
        waiting, now, room, started = self._waiting, self._now, self._room, False
        stray, step_s = waiting.stray(), self._estimates.rates.step_s
        joinable = {""}.union(*[load.adapters.running for load in room])
        front = waiting.front({load.worker for load in room}, joinable) | {stray} if room else set()
        wanted = {one.seen_on for one in front if one.seen_blocks and not one.held}
        front = {one for one in front if one.review_s <= now or (one.awaits in room and one.awaits.has_slot(one))}
        for rank, ticket in sorted([(waiting.rank(ticket, now, step_s), ticket) for ticket in front]):
            if self._looks <= 0 and (started or not (ticket is stray or ticket.pinned)):
                continue
            if not (able := self._able(ticket, rank, preemption)):
                self._claim(ticket, rank)
                continue
            self._looks -= len(able) + len(self._loads) // 2
            if (load := self._placement.place(ticket, able, wanted)) not in able or not load:
                self._defer(ticket, rank, load)
                continue
            started, turn_passed = True, start(ticket, load)
            if self._lending:
                self._lending.pop(load, None)  # it is asked again in the next pass
            if not self._has_room(load):
                room.remove(load)
            if turn_passed or not room:
                break
        return started and bool(waiting and room)

    @cached_property
    def _placement(self) -> Placement:
        return Placement(self._now, self._loads, len(self._room), self._targets, self._estimates)

    def _note_overload(self) -> None:
        """Small batches keep to the token target but waste steps, which stops paying once late tickets pile up."""
        running, targets = sum([len(load.tickets) for load in self._loads]), self._targets
        waste = self._estimates.rates.step_s / targets.output_token_s
        for (account, _, held), line in self._waiting.lines.items():
            oldest = line[0][2]
            piled_up = (
                len(line) > running or waste * (self._now - oldest.arrived_s) > tuning.OVERLOAD * targets.first_token_s
            )
            if (piled_up or waste > 1) and self._now > oldest.start_by_s and not (held or oldest.made):
                self._waiting.overloaded.add(account)

    def _has_room(self, load: Load) -> bool:
        if load.paused and min(load.paused.values()) < self._now - tuning.SHORTEST_PAUSE * self._targets.pause_s:
            return False  # each new prompt would keep its adapter from lending the slot that a paused answer needs
        unprotected = load.accounts.keys() <= self._waiting.overloaded
        return not load.full and (unprotected or keeps_pace(load, self._now, self._targets))

    def _able(self, ticket: Ticket, rank: Rank, preemption: Preemption) -> list[Load]:
        adapter, claims, able = ticket.adapter, self._claims, self._room
        self._looks -= 1 + len(able) // 8
        if adapter and ticket.pausable:
            if self._gathers(ticket):
                return []
            lending = self._lenders(preemption)
            able = [
                load
                for load in able
                if adapter in load.adapters.running
                or load.adapters.free_slots > 0
                or ticket.priority <= (preemption.lends(load) if adapter in load.paused else lending.get(load, 0))
            ]
        elif adapter:  # it would never give its slot back to the answers that are paused
            able = [load for load in able if load.has_slot(ticket)]
            able = [one for one in able if not one.paused or preemption.has_turns(one, len({adapter, *one.fixed}))]
        able = [load for load in able if load.may_run(ticket) and load.fits(ticket)]
        return [
            load
            for load in able
            if not claims or rank <= min(claims.get((load, None), rank), claims.get((load, adapter), rank))
        ]

    def _gathers(self, ticket: Ticket) -> bool:
        """Whether its adapter is paused wherever it runs, and it has time to wait and share the next turn."""
        if ticket.overdue or ticket.start_by_s - self._now <= tuning.GATHER * self._targets.first_token_s:
            return False
        homes = [load for load in self._loads if ticket.adapter in load.by_adapter]
        return bool(homes) and all(ticket.adapter in load.paused for load in homes)

    def _lenders(self, preemption: Preemption) -> dict[Load, float]:
        if self._lending is None:
            scarce = all(load.adapters.free_slots <= len(load.paused) for load in self._room)
            able = [load for load in self._room if scarce and preemption.has_turns(load, len(load.fixed))]
            self._lending = {load: preemption.lends(load) for load in able}
        return self._lending

    def _defer(self, ticket: Ticket, rank: Rank, warm: Load | None) -> None:
        """It waits for a warm worker, or with none it is held."""
        ticket.awaits, ticket.review_s = warm, self._now + tuning.TICK_S * (5 if warm else 25)
        if warm and ticket.overdue:
            ticket.review_s = self._now
            self._claims.setdefault((warm, None), rank)
        elif not warm:
            ticket.review_s = min(ticket.review_s, ticket.hold_until_s)
        if not (warm or ticket.held):
            self._waiting.hold(ticket)
            for load in self._loads:
                load.cache.abandon(ticket.prefix)

    def _claim(self, ticket: Ticket, rank: Rank) -> None:
        if not ticket.overdue and not self._contested:
            return
        self._looks -= tuning.LOOKS // 8 + len(self._loads) // 2
        loads = [load for load in self._loads if load.may_run(ticket)]
        bar = rank if ticket.overdue else (*rank[:2], math.inf)  # its own tenant's tickets may still pass it
        if slotted := [load for load in loads if load.has_slot(ticket)]:
            self._claims.setdefault((min(slotted, key=lambda load: load.cache.used_tokens), None), bar)
        elif loads:  # the slot with the fewest requests frees first; claiming it keeps it so for the next pass
            claimed = {load for load, _ in self._claims}
            load = min(loads, key=lambda load: (load in claimed, min(map(len, load.by_adapter.values()))))
            self._claims.setdefault((load, min(load.by_adapter, key=lambda name: len(load.by_adapter[name]))), bar)

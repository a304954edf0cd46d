"""Holds each request until some worker can start it, and chooses request and worker together.

docs/scheduling.md explains the whole. `waiting` is the queue, `load` the model of a worker, `cost` the price of a
pairing, `matching` one pass, `lending` the turns in a slot, and `learning` what is measured along the way.
"""

import math
from collections.abc import Callable
from itertools import count

from router.config.schema import LatencyTargets, Policy
from router.scheduling.cost import Costs, cheapest, costs_by_count, first_token_by_s, has_known_costs
from router.scheduling.learning import Experience
from router.scheduling.lending import Lending, Moves
from router.scheduling.lifetimes import Lifetimes
from router.scheduling.load import Capacity, Load
from router.scheduling.matching import Matching, at_ease, count_slots
from router.scheduling.residency import Tier
from router.scheduling.ticket import Ticket
from router.scheduling.waiting import Waiting

TICK_S = 0.02  # while any ticket is `pending`, `assign` is called this often even if nothing happens

_OUTPUT_WEIGHT = 2  # of a token made, against a prompt token, in a tenant's use
_NOISE = 0.2  # workers whose speeds differ by less count as equal
_PATIENCE = 18  # first-token targets, after which a ticket is overdue
_WORK_ORDER = 20  # seconds further back in the queue, for a second of an engine's time
_ADVICE_SHARE = 0.03


class Scheduler:
    def __init__(self, targets: LatencyTargets, policy: Policy) -> None:
        self.targets = targets
        self.policy = policy
        self.loads: dict[str, Load] = {}
        self.waiting = Waiting()
        self.experience = Experience()
        self.lifetimes = Lifetimes()
        self._starts = count(1)

    @property
    def pending(self) -> bool:
        """Whether some ticket waits, to start or to go on."""
        return bool(self.waiting.serials) or any(load.paused for load in self.loads.values())

    def add_worker(self, worker: str, capacity: Capacity) -> Load:
        """The caller sets `open`, and corrects `adapters` and `lifetimes` where the worker reports them."""
        load = self.loads[worker] = Load(worker, capacity, self.experience.rates, self.lifetimes)
        self.lifetimes.add(load)
        if capacity.adapter_load_s is not None:
            self.experience.rates.start_from(capacity.adapter_load_s)
        return load

    def remove_worker(self, worker: str) -> None:
        """Its tickets have been released."""
        self.lifetimes.remove(self.loads.pop(worker))

    def submit(self, ticket: Ticket) -> None:
        """A released ticket may come again, with its `made` tokens now part of what must be prefilled."""
        self._estimate(ticket)
        self.waiting.add(ticket)

    def start_or_submit(self, ticket: Ticket, now: float) -> bool:
        """Returns whether it has started, on the worker that `submit` and `assign` would have given it.

        While nobody waits and every worker has room, there is nothing to order, claim or lend, so no pass is needed.
        """
        self._estimate(ticket)
        loads, experience = list(self.loads.values()), self.experience
        at_once = loads and self.policy == "cost" and not self.waiting.serials and now <= ticket.start_by_s
        for load in loads:
            at_once = at_once and not (load.paused or load.full) and load.may_run(ticket) and load.has_slot(ticket)
            at_once = at_once and load.fits(ticket) and at_ease(load, now, self.targets, experience.rates)
        if not at_once:
            self.waiting.add(ticket)
            return False
        if has_known_costs(ticket, loads):
            used, slots = count_slots(loads)
            ticket.costs_s = Costs(now, self.targets, experience, used / (slots or 1)).of(ticket, loads)
        else:
            ticket.costs_s = costs_by_count(ticket, loads)
        self.waiting.skip(ticket)
        self._start(ticket, cheapest(loads, ticket.costs_s), now)
        experience.note_start(overdue=False, lacked_slot=False)
        return True

    def assign(self, now: float) -> Moves:
        """A ticket that starts gets its `worker`. Call this after any other method."""
        lending = Lending(now, self.targets, self.experience.returns)
        sharing = [load for load in self.loads.values() if load.paused]
        for load in sharing:
            lending.serve_due(load)

        def start(ticket: Ticket, load: Load) -> bool:
            self.waiting.remove(ticket)
            if ticket.adapter in load.paused or (self.policy == "cost" and not load.has_slot(ticket)):
                lending.open(load, ticket.adapter)
            lending.moves.started.append(ticket)
            return self._start(ticket, load, now)

        if self.waiting and self.policy == "cost":
            matching = Matching(now, list(self.loads.values()), self.waiting, self.targets, self.experience, lending)
            lending.moves.cut_short = matching.run(start)
        else:
            while self.waiting and self._forward(now, start):
                pass
        for load in sharing:
            lending.fill(load)
        return lending.moves

    def first_token(self, ticket: Ticket, now: float) -> None:
        """The first since it was started or resumed. Called for watched tickets only."""
        assert ticket.worker
        ticket.first_s = min(ticket.first_s, now)
        self.loads[ticket.worker].first_token(ticket, now)

    def next_slice(self, ticket: Ticket, now: float) -> None:
        """Its answer has reached `slice_end`."""
        assert ticket.worker
        while ticket.made >= ticket.slice_end:
            self.loads[ticket.worker].next_slice(ticket, now)

    def release(self, ticket: Ticket, now: float, completed: bool) -> None:
        """End a wait or a lease. `completed` means that the answer ran to its end, so its length can be learnt from."""
        if ticket.worker is None:
            if ticket in self.waiting:
                self.waiting.remove(ticket)
            return
        load = self.loads[ticket.worker]
        load.remove(ticket, now, completed)
        ticket.worker = None
        self.waiting.charge(ticket, _OUTPUT_WEIGHT * ticket.made - _answer_charge(ticket))
        if ticket.adapter and ticket.adapter not in load.adapters.running:
            self.experience.turnover.note(now)
        if completed and ticket.made and ticket.prompt_tokens:
            self.experience.lengths.learn(ticket)
            self._compare_speeds()

    def too_large(self, ticket: Ticket) -> bool:
        """Whether there are workers for it, and none could hold it even when idle."""
        holds = (load.could_hold(ticket) for load in self.loads.values() if load.serves(ticket))
        return not (next(holds, True) or any(holds))

    def prefetch(self, ticket: Ticket) -> str | None:
        """The worker, if any, that should read a waiting ticket's adapter into host memory now."""
        loads = [load for load in self.loads.values() if load.may_run(ticket) and not load.capacity.adapter_lifetime]
        if not (ticket.adapter and loads) or any(load.adapters.tier(ticket.adapter) < Tier.DISK for load in loads):
            return None
        load = max(loads, key=lambda load: (load.adapters.free_slots > 0, load.lone_slots, -len(load.tickets)))
        load.adapters.warm(ticket.adapter, load.slots(ticket))
        return load.worker

    def advice(self) -> str | None:
        """For the user, when one change would help more than any other."""
        if (share := self.experience.slot_waits.value) < _ADVICE_SHARE:
            return None
        return (
            f"{share:.0%} of recent requests waited for an adapter slot, or borrowed one, while workers had room; "
            "raising adapters.gpu_slots would help more than anything else"
        )

    def _start(self, ticket: Ticket, load: Load, now: float) -> bool:
        """Returns whether it may now be another tenant's turn."""
        load.add(ticket, now)
        ticket.worker, load.turn = load.worker, next(self._starts)
        return self.waiting.charge(ticket, ticket.prompt_tokens + _answer_charge(ticket))

    def _estimate(self, ticket: Ticket) -> None:
        experience, rates = self.experience, self.experience.rates
        experience.arrived_s = max(experience.arrived_s, ticket.arrived_s)
        experience.heat.add(ticket.topic, ticket.arrived_s)
        if ticket.adapter:
            experience.returns.add(ticket.adapter, ticket.arrived_s)
        tokens = ticket.expected_tokens = experience.lengths.expect(ticket)
        stall_s = ticket.stall_s = min([load.stall_s(ticket) for load in self.loads.values()], default=0.0)
        ticket.start_by_s = first_token_by_s(ticket, self.targets) - stall_s
        ticket.overdue_s = ticket.arrived_s + _PATIENCE * self.targets.first_token_s
        if rates.step_s <= self.targets.output_token_s:  # where no target can be met, size must not reorder anything
            ticket.overdue_s -= self.targets.prompt_token_s * ticket.prompt_tokens
        work_s = stall_s + tokens * rates.context_token_s * ticket.context_tokens
        ticket.order_s = ticket.start_by_s + _WORK_ORDER * work_s
        if ticket.deadline_s < math.inf:
            last_start_s = ticket.deadline_s - stall_s - tokens * 2 * rates.step_s  # steps slow under load
            ticket.overdue_s = min(ticket.overdue_s, last_start_s)
            ticket.order_s = min(ticket.order_s, last_start_s)
        if ticket.made:  # its client is looking at half an answer
            ticket.start_by_s = ticket.overdue_s = min(ticket.overdue_s, ticket.arrived_s)
        # No pause may be the reason for a missed deadline.
        ends_by_s = ticket.overdue_s + self.targets.rest_s(ticket.max_tokens)
        ticket.pausable = ticket.watched and ends_by_s < ticket.deadline_s and ticket.may_pause()
        if ticket.rank and any(0 < load.capacity.slot_rank < ticket.rank for load in self.loads.values()):
            ticket.pausable = False  # slots are lent and taken back one at a time, and it needs several
        ticket.urgent, ticket.awaits, ticket.review_s = False, None, -math.inf

    def _forward(self, now: float, start: Callable[[Ticket, Load], bool]) -> bool:
        """As a proxy does: at once, and blind to what the worker has room for. Return whether any ticket started."""
        waiting, loads = self.waiting, self.loads.values()
        front = waiting.front(now, set(self.loads), {""}, False) | waiting.strays()
        opened, before = [load for load in loads if load.open], len(waiting)
        for ticket in sorted(front, key=waiting.serials.__getitem__):
            if able := [load for load in (loads if ticket.pinned else opened) if load.may_run(ticket)]:
                counts = self.policy == "least_requests"
                ticket.costs_s = None
                start(ticket, min(able, key=lambda load: (counts * len(load.tickets), load.turn)))
        return len(waiting) < before

    def _compare_speeds(self) -> None:
        """What all workers have in common belongs to the shared rates."""
        common = math.fsum([load.drift for load in self.loads.values()]) / len(self.loads)
        for load in self.loads.values():
            load.drift -= common
            load.slowness = math.exp(load.drift) if abs(load.drift) > _NOISE else 1.0


def _answer_charge(ticket: Ticket) -> float:
    """Paid at the start, and put right at the end."""
    return _OUTPUT_WEIGHT * ticket.sequences * ticket.expected_tokens

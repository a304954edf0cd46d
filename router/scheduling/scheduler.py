"""Keeps each request until some worker can start it, and then chooses request and worker together.

docs/scheduling.md gives the rules. Each has a file here, except that `placement` has place, wait and hold.
"""

import math
from collections.abc import Callable
from itertools import count

from router.config.schema import LatencyTargets, Policy
from router.scheduling import tuning
from router.scheduling.admission import Admission, keeps_pace
from router.scheduling.estimates import Estimates
from router.scheduling.lifetimes import Lifetimes
from router.scheduling.load import Capacity, Load
from router.scheduling.placement import Placement
from router.scheduling.preemption import Moves, Preemption
from router.scheduling.residency import Tier
from router.scheduling.ticket import Ticket
from router.scheduling.waiting import Waiting

_STRIDE = 4  # of a ticket's blocks, for each entry of its prefix


class Scheduler:
    def __init__(self, targets: LatencyTargets, policy: Policy) -> None:
        self.targets = targets
        self.policy = policy
        self.loads: dict[str, Load] = {}
        self.waiting = Waiting()
        self.estimates = Estimates()
        self.lifetimes = Lifetimes()
        self._starts = count(1)

    @property
    def pending(self) -> bool:
        """Whether some ticket waits, to start or to go on. If so, call `assign` every `TICK_S`."""
        return bool(self.waiting.serials) or any(load.paused for load in self.loads.values())

    def add_worker(self, worker: str, capacity: Capacity) -> Load:
        """The caller sets `open`, and corrects `adapters` and `lifetimes` where the worker reports them."""
        if not self.loads:  # what the self-test measured is a better start than a guess
            self.estimates.rates.adapter_load_s = capacity.adapter_load_s or self.estimates.rates.adapter_load_s
            self.estimates.recall.value = float(capacity.host_kv_cache_tokens > 0)
        load = self.loads[worker] = Load(worker, capacity, self.estimates, self.lifetimes)
        load.turn = next(self._starts)
        self.lifetimes.add(load)
        return load

    def remove_worker(self, worker: str) -> None:
        """Its tickets have been released."""
        self.lifetimes.remove(self.loads.pop(worker))

    def submit(self, ticket: Ticket) -> None:
        """A released ticket may come again, with its `made` tokens now part of what must be prefilled."""
        self._estimate(ticket)
        self.waiting.add(ticket)

    def start_or_submit(self, ticket: Ticket, now: float) -> bool:
        """Returns whether it has started. While nobody waits and every worker has room, no pass is needed."""
        self._estimate(ticket)
        loads = list(self.loads.values())
        at_once = self.policy == "cost" and loads and not self.waiting.serials
        for load in loads:
            at_once = at_once and not (load.paused or load.full) and load.may_run(ticket) and load.has_slot(ticket)
            at_once = at_once and load.fits(ticket) and keeps_pace(load, now, self.targets)
        if at_once and (best := Placement(now, loads, len(loads), self.targets, self.estimates).place(ticket, loads)):
            self._start(ticket, best, now)
        else:
            self.waiting.add(ticket)
        return bool(ticket.worker)

    def assign(self, now: float) -> Moves:
        """A ticket that starts gets its `worker`. Call this after any other method."""
        preemption, loads = Preemption(now, self.targets, self.estimates.rates), list(self.loads.values())
        sharing = [load for load in loads if load.paused]
        for load in sharing:
            preemption.resume(load, early=False)

        def start(ticket: Ticket, load: Load) -> bool:
            self.waiting.remove(ticket)
            if ticket.adapter in load.paused or (self.policy == "cost" and not load.has_slot(ticket)):
                preemption.open(load, ticket.adapter)
            preemption.moves.started.append(ticket)
            return self._start(ticket, load, now)

        if self.waiting and self.policy == "cost":
            admission = Admission(now, loads, self.waiting, self.targets, self.estimates)
            preemption.moves.cut_short = admission.run(preemption, start)
        elif self.waiting:
            preemption.moves.cut_short = self._forward(start)
        for load in sharing:
            preemption.resume(load, early=True)
        return preemption.moves

    def first_token(self, ticket: Ticket, now: float) -> None:
        """The first since it was started or resumed. Called for watched tickets only."""
        ticket.first_s = min(ticket.first_s, now)
        self._load(ticket).first_token(ticket, now)

    def report_cached(self, ticket: Ticket, tokens: int) -> None:
        """Its worker says how much of its prompt needed no prefill. Not for an answer that was resumed."""
        self._load(ticket).report_cached(ticket, tokens)

    def next_slice(self, ticket: Ticket, now: float) -> None:
        """Its answer has reached `slice_end`."""
        while ticket.made >= ticket.slice_end:
            self._load(ticket).next_slice(ticket, now)

    def release(self, ticket: Ticket, now: float, completed: bool) -> None:
        """End a wait or a lease. `completed` means that the answer ran to its end, so its length can be learnt from."""
        if ticket.worker is None:
            return self.waiting.remove(ticket) if ticket in self.waiting.serials else None
        load, ticket.worker = self._load(ticket), None
        load.remove(ticket, now, completed)
        self.waiting.charge(ticket, tuning.OUTPUT_WEIGHT * (ticket.made - ticket.sequences * ticket.expected_tokens))
        if ticket.prefix and ticket.made:
            self.estimates.remember(ticket, load.worker, now, load.cache.tokens * len(self.loads))
        if completed and ticket.made and ticket.prompt_tokens and ticket.max_tokens > 1:
            self.estimates.learn_length(ticket)

    def too_large(self, ticket: Ticket) -> bool:
        """Whether there are workers for it, and none could hold it even when idle."""
        holds = (load.could_hold(ticket) for load in self.loads.values() if load.serves(ticket))
        return not (next(holds, True) or any(holds))

    def prefetch(self, ticket: Ticket) -> str | None:
        """The worker, if any, that should read a waiting ticket's adapter into host memory now."""
        loads = [load for load in self.loads.values() if load.may_run(ticket) and not load.lifetime]
        if not (ticket.adapter and loads) or any(load.adapters.tier(ticket.adapter) < Tier.DISK for load in loads):
            return None
        load = max(loads, key=lambda load: (load.adapters.free_slots > 0, load.lone_slots, -len(load.tickets)))
        load.adapters.warm(ticket.adapter, load.slots(ticket))
        return load.worker

    def advice(self) -> str | None:
        """For the user, when one change would help more than any other."""
        if (share := self.estimates.slot_waits) < 0.03:
            return None
        return (
            f"{share:.0%} of recent requests waited for an adapter slot, or borrowed one, while workers had room; "
            "raising adapters.gpu_slots would help more than anything else"
        )

    def _load(self, ticket: Ticket) -> Load:
        return self.loads[ticket.worker or ""]

    def _start(self, ticket: Ticket, load: Load, now: float) -> bool:
        """Returns whether it may now be another tenant's turn."""
        if ticket.seen_on != load.worker and (home := self.loads.get(ticket.seen_on)):
            home.cache.abandon(ticket.prefix)
        if self.waiting.overloaded and not self.waiting and keeps_pace(load, now, self.targets):
            self.waiting.overloaded.discard((ticket.priority, ticket.tenant))
        if ticket.adapter:
            waited = now > ticket.start_by_s and load.adapters.free_slots == 1 and keeps_pace(load, now, self.targets)
            lacked_slot = ticket.adapter not in load.by_adapter and bool(load.paused or waited)
            self.estimates.slot_waits += (lacked_slot - self.estimates.slot_waits) / tuning.MEMORY
        load.add(ticket, now)
        ticket.worker, load.turn = load.worker, next(self._starts)
        tokens = ticket.prompt_tokens + tuning.OUTPUT_WEIGHT * ticket.sequences * ticket.expected_tokens
        return self.waiting.charge(ticket, tokens, starts=True)  # the answer's part is put right at its end

    def _estimate(self, ticket: Ticket) -> None:
        targets, rates, loads = self.targets, self.estimates.rates, self.loads.values()
        ticket.block_tokens = _STRIDE * (ticket.prompt_tokens // (len(ticket.blocks) or 1))
        prefix = ticket.prefix = ticket.blocks[_STRIDE - 1 :: _STRIDE] if ticket.block_tokens else ()
        ticket.seen_blocks = 0
        if prefix:
            self.estimates.recognise(ticket)
        tokens = ticket.expected_tokens = self.estimates.expected_tokens(ticket)
        ticket.context_tokens = ticket.sequences * (
            ticket.prompt_tokens + ticket.made + tokens / 2 + tuning.SEQUENCE_TOKENS
        )
        prefill_s = min([load.prefill_s(ticket, load.cache.find(prefix)[1]) for load in loads], default=0.0)
        first_s = tuning.AIM * targets.first_token_s + targets.prompt_token_s * ticket.prompt_tokens
        ticket.start_by_s = ticket.arrived_s + first_s - prefill_s
        last_start_s = ticket.deadline_s - prefill_s - tokens * 2 * rates.step_s  # steps slow under load
        if ticket.made:  # its client is looking at half an answer
            last_start_s = min(last_start_s, ticket.arrived_s)
        work_s = prefill_s + tokens * rates.context_token_s * ticket.context_tokens
        ticket.order_s = min(last_start_s, ticket.start_by_s + tuning.LEAST_WORK * work_s)
        if rates.step_s > targets.output_token_s:  # no target can be met, so size must not reorder anything
            ticket.start_by_s = -math.inf
        ticket.overdue_s = min(last_start_s, ticket.arrived_s + targets.passed_over_s)
        ticket.hold_until_s = min(last_start_s, ticket.arrived_s + targets.hold_s)
        ticket.overdue, ticket.held, ticket.review_s = False, False, -math.inf
        # No pause may be the reason for a missed deadline. Slots are lent one at a time, so it must take only one.
        ticket.pausable = bool(ticket.adapter and ticket.watched) and all(load.slots(ticket) == 1 for load in loads)
        ticket.pausable &= ticket.overdue_s + targets.rest_s(ticket.max_tokens) < ticket.deadline_s
        ticket.pausable = ticket.pausable and ticket.may_pause()

    def _forward(self, start: Callable[[Ticket, Load], bool]) -> bool:
        """As a proxy does: at once, and blind to what the worker has room for. Returns whether more may start."""
        waiting, before, counts = self.waiting, len(self.waiting), self.policy == "least_requests"
        for ticket in sorted(waiting.front(set(self.loads), {""}) | {waiting.stray()}, key=waiting.serials.__getitem__):
            if able := [load for load in self.loads.values() if load.may_run(ticket)]:
                ticket.costs_s = None
                start(ticket, min(able, key=lambda load: (counts * len(load.tickets), load.turn)))
        return 0 < len(waiting) < before

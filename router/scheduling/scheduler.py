"""Holds each request until some worker can start it, and then chooses the worker."""

from router.config.schema import LatencyTargets, Policy
from router.scheduling.load import Capacity, Load
from router.scheduling.residency import Tier
from router.scheduling.ticket import Ticket

TICK_S = 0.02  # while tickets wait, `assign` is called this often even if nothing happens

_LOAD_COST = {Tier.GPU: 0, Tier.HOST: 2, Tier.DISK: 4}


class Scheduler:
    def __init__(self, targets: LatencyTargets, policy: Policy) -> None:
        self.targets = targets
        self.policy = policy
        self.loads: dict[str, Load] = {}
        self.waiting: dict[Ticket, None] = {}

    def add_worker(self, worker: str, capacity: Capacity) -> Load:
        """The caller sets `open`, and corrects `adapters` and `adapters_seen` where the worker reports them."""
        load = self.loads[worker] = Load(worker, capacity)
        return load

    def remove_worker(self, worker: str) -> None:
        """Its tickets have been released."""
        del self.loads[worker]

    def submit(self, ticket: Ticket) -> None:
        """A released ticket may come again, with its `made` tokens now part of what must be prefilled."""
        self.waiting[ticket] = None

    def assign(self, now: float) -> list[Ticket]:
        """Return the tickets that start now, each with its `worker`. Call it after any other method."""
        started = []
        for ticket in self.waiting:
            if able := [load for load in self.loads.values() if load.can_start(ticket)]:
                ticket.costs_s = {load.worker: self._cost(ticket, load) for load in able}
                ticket.worker = min(ticket.costs_s, key=ticket.costs_s.__getitem__)
                self.loads[ticket.worker].add(ticket)
                started.append(ticket)
        for ticket in started:
            del self.waiting[ticket]
        return started

    def first_token(self, ticket: Ticket, now: float) -> None:
        """The first since it was assigned. Called for watched tickets only."""
        assert ticket.worker
        self.loads[ticket.worker].prefilling.discard(ticket)

    def release(self, ticket: Ticket, now: float, completed: bool) -> None:
        """End a wait or a lease. `completed` means that the answer ran to its end, so its length can be learnt from."""
        if ticket.worker is None:
            self.waiting.pop(ticket, None)
        else:
            self.loads[ticket.worker].remove(ticket)
            ticket.worker = None

    def prefetch(self, ticket: Ticket) -> str | None:
        """The worker, if any, that should read a waiting ticket's adapter into host memory now."""
        loads = [load for load in self.loads.values() if load.open and not load.capacity.adapter_lifetime]
        if not loads or any(load.adapters.tier(ticket.adapter) < Tier.DISK for load in loads):
            return None
        load = min(loads, key=lambda load: len(load.tickets))
        load.adapters.warm(ticket.adapter)
        return load.worker

    def advice(self) -> str | None:
        """For the user, when one change would help more than any other."""
        return None

    def _cost(self, ticket: Ticket, load: Load) -> float:
        return len(load.tickets) + (_LOAD_COST[load.adapters.tier(ticket.adapter)] if ticket.adapter else 0)

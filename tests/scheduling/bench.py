"""A scheduler on a clock that the test moves."""

from collections import Counter

from router.config.schema import LatencyTargets
from router.scheduling.load import Capacity
from router.scheduling.scheduler import Scheduler
from router.scheduling.ticket import Ticket

POLICIES = ("cost", "least_requests", "round_robin")


class Bench:
    def __init__(self, workers=1, policy="cost", targets=None, **capacity):
        self.scheduler = Scheduler(LatencyTargets(**targets or {}), policy)
        self.now = 100.0
        self.loads = self.scheduler.loads
        for worker in range(workers):
            self.scheduler.add_worker(f"w{worker}", Capacity(**{"max_batch_size": 256, **capacity})).open = True

    def send(self, prompt_tokens=100, max_tokens=100, **fields):
        ticket = Ticket(self.now, prompt_tokens, max_tokens, **fields)
        self.scheduler.submit(ticket)
        self.wait(0)
        return ticket

    def wait(self, seconds):
        self.now += seconds
        self.moves = self.scheduler.assign(self.now)
        return self.moves.started + (self.wait(0) if self.moves.cut_short else [])

    def finish(self, ticket, token_s=0.01):
        """Run it to its end, and return the tickets that start then."""
        self.now += token_s
        ticket.made += 1
        if ticket.watched:
            self.scheduler.first_token(ticket, self.now)
        self.now += token_s * (ticket.max_tokens - ticket.made)
        ticket.made = ticket.max_tokens
        self.scheduler.release(ticket, self.now, True)
        return self.wait(0)

    def cancel(self, ticket):
        self.scheduler.release(ticket, self.now, False)
        return self.wait(0)

    def serve(self, token_s=0.01, **fields):
        """One request from start to end. Return its worker."""
        ticket = self.send(**fields)
        worker = ticket.worker
        self.finish(ticket, token_s)
        return worker

    def order(self, running):
        """The order in which a worker of one place takes the waiting tickets."""
        order = []
        while started := self.cancel(running):
            [running] = started
            order.append(running)
        return order


def spread(tickets):
    return sorted(Counter(ticket.worker for ticket in tickets).values())

"""A model's running counts, as Triton's statistics have them."""

import time
from dataclasses import dataclass

from router.dispatch.flight import Flight


@dataclass(slots=True)
class Totals:
    successes: int = 0
    success_s: float = 0.0
    queue_s: float = 0.0  # of the successes
    failures: int = 0
    failure_s: float = 0.0
    last_request_unix_s: float = 0.0

    def add(self, flight: Flight) -> None:
        assert flight.ended_s
        arrived_s = flight.ticket.arrived_s
        self.last_request_unix_s = time.time()
        if flight.error:
            self.failures += 1
            self.failure_s += flight.ended_s - arrived_s
        else:
            self.successes += 1
            self.success_s += flight.ended_s - arrived_s
            self.queue_s += (flight.leased_s or arrived_s) - arrived_s

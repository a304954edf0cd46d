"""A model's running counts, as Triton's statistics have them."""

import time
from dataclasses import dataclass

from router.dispatch.live import LiveRequest


@dataclass(slots=True)
class Totals:
    successes: int = 0
    success_s: float = 0.0
    queue_s: float = 0.0  # of the successes
    failures: int = 0
    failure_s: float = 0.0
    last_request_unix_s: float = 0.0

    def add(self, live: LiveRequest) -> None:
        assert live.ended_s
        arrived_s = live.ticket.arrived_s
        self.last_request_unix_s = time.time()
        if live.error:
            self.failures += 1
            self.failure_s += live.ended_s - arrived_s
        else:
            self.successes += 1
            self.success_s += live.ended_s - arrived_s
            self.queue_s += (live.leased_s or arrived_s) - arrived_s

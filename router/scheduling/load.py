"""The scheduler's model of one worker, kept from its own decisions and the token stream."""

from dataclasses import dataclass

from router.scheduling.residency import Residency
from router.scheduling.ticket import Ticket

_UNLIMITED = 1 << 60


@dataclass(frozen=True, slots=True)
class Capacity:
    """None means unknown."""

    max_batch_size: int | None = None
    kv_cache_tokens: int | None = None
    reserves_max_tokens: bool = True  # as TensorRT-LLM does; vLLM takes KV as the answer grows
    prefix_cache: bool = True
    gpu_slots: int | None = None
    host_slots: int | None = None
    adapter_lifetime: int | None = None  # distinct adapters that it may ever be given


class Load:
    def __init__(self, worker: str, capacity: Capacity) -> None:
        self.worker = worker
        self.capacity = capacity
        self.open = False  # takes tickets that are not pinned to it
        self.adapters = Residency(capacity.gpu_slots or _UNLIMITED, capacity.host_slots or 0)
        self.adapters_seen: set[str] = set()  # kept only under a lifetime budget
        self.tickets: set[Ticket] = set()
        self.prefilling: set[Ticket] = set()
        self.sequences = 0
        self.kv_tokens = 0

    def can_start(self, ticket: Ticket) -> bool:
        capacity = self.capacity
        if not (ticket.pinned == self.worker if ticket.pinned else self.open):
            return False
        if ticket.workers is not None and self.worker not in ticket.workers:
            return False
        if ticket.adapter and not (self.adapters.admits(ticket.adapter) and self._within_lifetime(ticket.adapter)):
            return False
        return not self.tickets or (
            self.sequences + ticket.sequences <= (capacity.max_batch_size or _UNLIMITED)
            and self.kv_tokens + self._kv_tokens(ticket) <= (capacity.kv_cache_tokens or _UNLIMITED)
            and sum(other.prompt_tokens for other in self.prefilling) < 8192
        )

    def add(self, ticket: Ticket) -> None:
        self.tickets.add(ticket)
        if ticket.watched:
            self.prefilling.add(ticket)
        self.sequences += ticket.sequences
        self.kv_tokens += self._kv_tokens(ticket)
        if ticket.adapter:
            self.adapters.acquire(ticket.adapter)
            if self.capacity.adapter_lifetime:
                self.adapters_seen.add(ticket.adapter)

    def remove(self, ticket: Ticket) -> None:
        self.tickets.remove(ticket)
        self.prefilling.discard(ticket)
        self.sequences -= ticket.sequences
        self.kv_tokens -= self._kv_tokens(ticket)
        if ticket.adapter:
            self.adapters.release(ticket.adapter)

    def _within_lifetime(self, adapter: str) -> bool:
        return adapter in self.adapters_seen or len(self.adapters_seen) < (self.capacity.adapter_lifetime or _UNLIMITED)

    def _kv_tokens(self, ticket: Ticket) -> int:
        answer = ticket.max_tokens if self.capacity.reserves_max_tokens else min(ticket.max_tokens, 256)
        return ticket.sequences * (ticket.prompt_tokens + answer)

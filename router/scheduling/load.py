"""The scheduler's model of what one worker holds, kept from its own decisions."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from router.core.messages import slots_for
from router.scheduling import tuning
from router.scheduling.estimates import Estimates
from router.scheduling.kv_cache import KvCache
from router.scheduling.lifetimes import Lifetimes
from router.scheduling.pace import Pace
from router.scheduling.residency import Residency
from router.scheduling.slices import slice_end
from router.scheduling.ticket import Ticket

_UNLIMITED = 1 << 60
_GUESSED_CACHE_TOKENS = 400_000


@dataclass(frozen=True, slots=True)
class Capacity:
    """None means unknown."""

    max_batch_size: int | None = None
    kv_cache_tokens: int | None = None
    max_seq_len: int | None = None
    reserves_max_tokens: bool = True  # as TensorRT-LLM does; vLLM takes KV as the answer grows
    prefix_cache: bool = True
    gpu_slots: int | None = None
    host_slots: int | None = None
    adapter_lifetime: int | None = None  # slots, for all the adapters that it is ever given
    slot_rank: int = 0  # what one slot holds; 0 where every adapter takes one
    lifetime_rank: int = 0  # the same for `adapter_lifetime`, where it differs
    max_rank: int | None = None
    adapter_load_s: float | None = None
    answer_cache: bool = True  # the prefix cache keeps the tokens that it made too
    host_kv_cache_tokens: int = 0  # a second tier of the prefix cache


@dataclass(slots=True)
class _Stay:
    """One ticket on one worker."""

    prefix: Sequence[int]
    prompt_tokens: int  # as estimated at its start
    kv_tokens: int
    cached: int  # blocks of its prefix that should be on the GPU; this and the next are 0 once they have been checked
    evicted: int  # those after them that once were


class Load:
    def __init__(self, worker: str, capacity: Capacity, estimates: Estimates, lifetimes: Lifetimes) -> None:
        self.worker = worker
        self.open = False  # takes tickets that are not pinned to it
        self.adapters = Residency(0, 0)
        self.cache = KvCache()
        self.pace = Pace(estimates.rates)
        self.adapters_seen: dict[str, int] = {}  # -> its slots; this and the next are kept only under a lifetime budget
        self.lifetime = self.lifetime_left = capacity.adapter_lifetime or 0
        self.tickets: dict[Ticket, _Stay] = {}  # paused ones too, which keep their room so that they can always go on
        self.sequences = 0
        self.accounts: Counter[tuple[int, str]] = Counter()  # a priority and a tenant -> its tickets
        self.by_adapter: dict[str, dict[Ticket, None]] = {}
        self.fixed: Counter[str] = Counter()  # adapter -> its tickets that cannot be paused
        self.paused: dict[str, float] = {}  # adapter -> when it is due to go on
        self.lender = -math.inf, ""  # the adapter that is best paused, after when that was decided
        self.lone_slots = 0.0  # roughly, the slots that one request holds alone: they free sooner if steps are faster
        self.turn = 0  # the number of its latest start, which breaks ties
        self._estimates = estimates
        self._lifetimes = lifetimes
        self._growing = 0  # answers that have another slice to come
        self.resize(capacity)

    def resize(self, capacity: Capacity) -> None:
        """Its tickets stay, even if they no longer fit."""
        self.capacity = capacity
        self.sized = bool(capacity.max_batch_size or capacity.kv_cache_tokens)
        self.adapters.resize(capacity.gpu_slots or _UNLIMITED, capacity.host_slots or 0)
        self.cache.tokens = capacity.kv_cache_tokens or _GUESSED_CACHE_TOKENS
        self._most_sequences = capacity.max_batch_size or _UNLIMITED
        self._most_kv_tokens = capacity.kv_cache_tokens or _UNLIMITED

    def serves(self, ticket: Ticket) -> bool:
        """Whether the ticket may come here, were its adapter no obstacle."""
        if not (ticket.pinned == self.worker if ticket.pinned else self.open):
            return False
        return ticket.workers is None or self.worker in ticket.workers

    def may_run(self, ticket: Ticket) -> bool:
        """Whether it could, given room."""
        if not self.serves(ticket) or ticket.rank > (self.capacity.max_rank or _UNLIMITED):
            return False
        unseen = self.lifetime and ticket.adapter and ticket.adapter not in self.adapters_seen
        return not unseen or self._lifetimes.allows(self, ticket)

    def slots(self, ticket: Ticket) -> int:
        return slots_for(ticket.rank, self.capacity.slot_rank)

    def lifetime_slots(self, ticket: Ticket) -> int:
        return slots_for(ticket.rank, self.capacity.lifetime_rank or self.capacity.slot_rank)

    def has_slot(self, ticket: Ticket) -> bool:
        """A wide adapter starts on one free slot. If it waited for all, narrow ones would take each as it freed."""
        return not ticket.adapter or self.adapters.admits(ticket.adapter)

    def could_hold(self, ticket: Ticket) -> bool:
        """Whether the ticket would fit if nothing else ran here. Its length can be an estimate, and twice too high."""
        return (
            ticket.sequences <= self._most_sequences
            and self.kv_tokens(ticket) <= self._most_kv_tokens
            and ticket.prompt_tokens <= 2 * (self.capacity.max_seq_len or _UNLIMITED)
        )

    def fits(self, ticket: Ticket) -> bool:
        """An idle worker takes anything, so that what can never fit gets the engine's error and does not wait."""
        if not self.sequences or self.sequences + ticket.sequences > self._most_sequences:
            return not self.sequences
        room = self._most_kv_tokens * (tuning.AIM if self._growing else 1) - self.cache.used_tokens
        lacking = self.kv_tokens(ticket) - room
        return lacking <= 0 or lacking <= self.cache.find(ticket.prefix)[0] * ticket.block_tokens

    @property
    def full(self) -> bool:
        return self.sequences >= self._most_sequences or self.cache.used_tokens >= self._most_kv_tokens

    def kv_tokens(self, ticket: Ticket) -> int:
        """What the engine would set aside for it, if it started now."""
        made, reserves = ticket.made, self.capacity.reserves_max_tokens
        answer = self._slice_end(ticket, made) if reserves else made + int(ticket.expected_tokens)
        return ticket.prompt_tokens and ticket.sequences * (ticket.prompt_tokens + answer)

    @property
    def recall(self) -> float:
        """The share of an evicted context that costs nothing to bring back."""
        return self._estimates.recall.value * (1 - tuning.HOST_COPY) * self.capacity.prefix_cache

    def is_warm(self, ticket: Ticket) -> bool:
        """Whether it has, or once had, anything that the ticket needs."""
        if ticket.adapter in self.adapters.host or ticket.seen_on == self.worker:
            return True
        return self.cache.find(ticket.prefix)[1] > 0

    def prefill_s(self, ticket: Ticket, cached: int) -> float:
        """For how long its adapter and its prompt would stop a typical worker, with `cached` blocks on the GPU."""
        rates = self._estimates.rates
        seconds = rates.prefill_s(self._free_tokens(ticket, cached), ticket.prompt_tokens + ticket.made)
        return seconds + rates.adapter_load_s if self._lacks(ticket.adapter) else seconds

    def kept_tokens(self, ticket: Ticket) -> int:
        """How much of a running ticket needs no prefill, to go on after a pause or a slice."""
        return self.capacity.prefix_cache * (ticket.prompt_tokens + self.capacity.answer_cache * ticket.made)

    def add(self, ticket: Ticket, now: float) -> None:
        prefix = ticket.prefix if self.capacity.prefix_cache else ()
        cached, kv_tokens = self.cache.find(prefix)[1], self.kv_tokens(ticket)
        self.tickets[ticket] = _Stay(prefix, ticket.prompt_tokens, kv_tokens, cached, self._evicted(ticket, cached))
        ticket.cached_tokens = int(self._free_tokens(ticket, cached))
        ticket.tier = self.adapters.tier(ticket.adapter) if ticket.adapter else None
        self.cache.acquire(prefix, ticket.block_tokens, kv_tokens)
        self.sequences += ticket.sequences
        self.accounts[ticket.priority, ticket.tenant] += 1
        self._cut_slice(ticket, ticket.made)
        self._run(ticket, ticket.cached_tokens, now)
        if ticket.adapter:
            self.by_adapter.setdefault(ticket.adapter, {})[ticket] = None
            self.fixed.update([ticket.adapter] * (not ticket.pausable))
            self._lifetimes.spend(self, ticket.adapter, self.lifetime_slots(ticket))

    def first_token(self, ticket: Ticket, now: float) -> None:
        """Not every server says what it had cached, but a tier in host memory shows in the time of a prefill too."""
        stay, self.lender = self.tickets[ticket], (-math.inf, "")
        # An engine that is short of KV cache makes a request wait, which would be taken for slow prefill.
        timed, doubtful = self.cache.used_tokens < tuning.AIM * self._most_kv_tokens, stay.evicted > stay.cached
        seconds, alone = self.pace.first_token(ticket, now, learn=timed and not doubtful)
        if doubtful:
            start, end = stay.cached * ticket.block_tokens, (stay.cached + stay.evicted) * ticket.block_tokens
            prefill_s = self._estimates.rates.prefill_s
            spared = (prefill_s(start, ticket.prompt_tokens) - seconds / self.pace.slowness) / prefill_s(start, end)
            if alone or spared > 1 / 2:  # other prompts can only have made it slower
                self._estimates.recall.add(min(1.0, max(0.0, spared / (1 - tuning.HOST_COPY))), stay.evicted)

    def report_cached(self, ticket: Ticket, tokens: int) -> None:
        stay = self.tickets[ticket]
        blocks = tokens / (ticket.prompt_tokens or 1) * stay.prompt_tokens / (ticket.block_tokens or 1)
        self._estimates.hits.add(min(1.0, blocks / (stay.cached or 1)), stay.cached)
        self._estimates.recall.add(min(1.0, max(0.0, blocks - stay.cached) / (stay.evicted or 1)), stay.evicted)
        ticket.cached_tokens, stay.cached, stay.evicted = tokens, 0, 0

    def next_slice(self, ticket: Ticket, now: float) -> None:
        """It always goes on. If the KV cache is then overbooked, it waits in the engine and nothing new starts here."""
        made = int(ticket.slice_end)
        self._growing -= 1
        more = ticket.sequences * (self._cut_slice(ticket, made) - made) * self.capacity.reserves_max_tokens
        self.tickets[ticket].kv_tokens += more
        self.cache.reserve(more)
        self.pace.prefill(ticket, self.kept_tokens(ticket), False, now)

    def pause(self, adapter: str, due_s: float, now: float) -> None:
        for ticket in self.by_adapter[adapter]:
            self._stop(ticket, now, True)
            self.tickets[ticket].evicted = 0  # its next prefill says nothing of a tier in host memory
        self.paused[adapter] = due_s

    def resume(self, adapter: str, now: float) -> None:
        del self.paused[adapter]
        for ticket in self.by_adapter[adapter]:
            self._run(ticket, self.kept_tokens(ticket), now)

    def remove(self, ticket: Ticket, now: float, completed: bool) -> None:
        stay, adapter = self.tickets.pop(ticket), ticket.adapter
        if adapter not in self.paused:
            self._stop(ticket, now, completed)
        self._growing -= ticket.slice_end < math.inf
        ticket.slice_end = math.inf
        self.sequences -= ticket.sequences
        _count_down(self.accounts, (ticket.priority, ticket.tenant))
        self.cache.release(ticket, stay.prefix, stay.kv_tokens, now)
        if adapter:
            del self.by_adapter[adapter][ticket]
            if not ticket.pausable:
                _count_down(self.fixed, adapter)
            if not self.by_adapter[adapter]:
                del self.by_adapter[adapter]
                self.paused.pop(adapter, None)

    def _run(self, ticket: Ticket, cached_tokens: int, now: float) -> None:
        self.pace.start(ticket, cached_tokens, self._lacks(ticket.adapter), now)
        if ticket.adapter:
            self.adapters.acquire(ticket.adapter, self.slots(ticket))
            self._slots_changed()

    def _stop(self, ticket: Ticket, now: float, learn: bool) -> None:
        self.pace.stop(ticket, now, learn)
        if ticket.adapter:
            self.adapters.release(ticket.adapter)
            self._slots_changed()

    def _slots_changed(self) -> None:
        self.lone_slots, self.lender = sum([1 / count**2 for count in self.adapters.running.values()]), (-math.inf, "")

    def _lacks(self, adapter: str) -> bool:
        return bool(adapter) and adapter not in self.adapters.host

    def _evicted(self, ticket: Ticket, cached: int) -> int:
        return max(0, ticket.seen_blocks - cached) if ticket.seen_on == self.worker else 0

    def _free_tokens(self, ticket: Ticket, cached: int) -> float:
        recalled = ticket.seen_blocks and self._evicted(ticket, cached) * self.recall
        return ticket.block_tokens * (cached * self._estimates.hits.value + recalled)

    def _slice_end(self, ticket: Ticket, made: int) -> int:
        return slice_end(ticket.prompt_tokens, made, ticket.max_tokens, ticket.slice_tokens, self.capacity.answer_cache)

    def _cut_slice(self, ticket: Ticket, made: int) -> int:
        end = self._slice_end(ticket, made)
        ticket.slice_end = end if end < ticket.max_tokens else math.inf
        self._growing += end < ticket.max_tokens
        return end


def _count_down[Key](counts: Counter[Key], key: Key) -> None:
    if left := counts.pop(key) - 1:
        counts[key] = left

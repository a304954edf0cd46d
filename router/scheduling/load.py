"""The scheduler's model of one worker, kept from its own decisions and the token stream."""

import math
from collections import Counter
from dataclasses import dataclass
from itertools import islice

from router.core.messages import slots_for
from router.scheduling.learning import Rates, Usage
from router.scheduling.lifetimes import Lifetimes
from router.scheduling.prefixes import BLOCK_TOKENS, PrefixCache
from router.scheduling.residency import Residency
from router.scheduling.slices import slice_end
from router.scheduling.ticket import Ticket

_UNLIMITED = 1 << 60
_GUESSED_CACHE_TOKENS = 200_000
_SHORTEST_PREFIX = 256  # a shorter match saves too little to choose a worker by
_RECENT_S = 2.5
_HEADROOM = 0.1  # the share of KV cache that new tickets leave for answers to grow into
_ESTIMATE_MARGIN = 2  # a prompt's length can be an estimate, and this many times too high
_FEWEST_STEPS = 8  # tokens come in bursts, so a shorter answer says little about a step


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

    kv_tokens: int
    context_tokens: float  # on average over its answer
    stall_s: float
    queued: bool  # behind other prompts
    # These three are taken at its start, and again at its first token.
    since_s: float
    made: int
    meters: tuple[float, int, int]


@dataclass(slots=True)
class Pause:
    """An adapter's answers, while they are out of their slot."""

    tickets: dict[Ticket, int]  # -> the KV tokens kept for it
    due_s: float  # any later, and they fall behind the token target
    limit_s: float  # any later, and the pause is too long


@dataclass(slots=True)
class Lender:
    """The running adapter that is best paused, if any can be."""

    chosen_s: float
    adapter: str = ""
    worth_s: float = -math.inf
    behind_s: float = -math.inf  # when, if paused now, it would fall behind the token target
    limit_s: float = -math.inf  # when that pause would be too long
    priority: int = 0  # the best among its tickets
    checked_s: float = -math.inf
    pays: bool = False  # as of then


def time_per_token_s(step_s: float, stalled: float) -> float:
    return step_s / max(0.15, 1 - stalled)


class Load:
    def __init__(self, worker: str, capacity: Capacity, rates: Rates, lifetimes: Lifetimes) -> None:
        self.worker = worker
        self.open = False  # takes tickets that are not pinned to it
        self.adapters = Residency(0, 0)
        self.adapters_seen: dict[str, int] = {}  # -> its slots; this and the next are kept only under a lifetime budget
        self.lifetime = self.lifetime_left = capacity.adapter_lifetime or 0
        self.tickets: dict[Ticket, _Stay] = {}
        self.prefilling: set[Ticket] = set()
        self.sharers: dict[str, dict[Ticket, None]] = {}  # by adapter
        self.fixed: Counter[str] = Counter()  # adapter -> its tickets that cannot be paused
        self.paused: dict[str, Pause] = {}  # by adapter
        self.lender: Lender | None = None  # kept until something changes
        self.sequences = 0  # this and the next count paused tickets too, so they can always go on
        self.kv_tokens = 0
        self.lone_slots = 0.0  # roughly, the slots that one request holds alone: they free sooner if steps are faster
        self.drift = 0.0  # the logarithm of its times over a typical worker's
        self.slowness = 1.0  # that ratio, where it is more than noise
        self.turn = 0  # the number of its latest start, which breaks ties
        self.awaited_s = -math.inf  # until when some ticket waits for this worker in particular
        self._rates = rates
        self._lifetimes = lifetimes
        self._growing = 0  # answers that have another slice to come
        self._context_tokens = 0.0
        self._prefilled_s = -math.inf  # when it will be through the prompts that it has
        self._stalled = 0.0
        self._changed_s = -math.inf
        self._context_seconds = 0.0  # this and the next two only ever grow
        self._prefill_tokens = 0
        self._adapter_loads = 0
        self.resize(capacity)

    def resize(self, capacity: Capacity) -> None:
        """Its tickets stay, even if they no longer fit. What it had cached is forgotten."""
        self.capacity = capacity
        self.sized = bool(capacity.max_batch_size or capacity.kv_cache_tokens)
        self.adapters.resize(capacity.gpu_slots or _UNLIMITED, capacity.host_slots or 0)
        self._most_sequences = capacity.max_batch_size or _UNLIMITED
        self._most_kv_tokens = capacity.kv_cache_tokens or _UNLIMITED
        cache_tokens = (capacity.kv_cache_tokens or _GUESSED_CACHE_TOKENS) + capacity.host_kv_cache_tokens
        self._prefixes = PrefixCache(cache_tokens if capacity.prefix_cache else 0)

    def serves(self, ticket: Ticket) -> bool:
        """Whether the ticket may come here, were its adapter no obstacle."""
        if not (ticket.pinned == self.worker if ticket.pinned else self.open):
            return False
        return ticket.workers is None or self.worker in ticket.workers

    def may_run(self, ticket: Ticket) -> bool:
        """Whether it could, given room."""
        capacity = self.capacity
        if not self.serves(ticket) or ticket.rank > (capacity.max_rank or _UNLIMITED):
            return False
        if not (capacity.adapter_lifetime and ticket.adapter) or ticket.adapter in self.adapters_seen:
            return True
        return self._lifetimes.allows(self, ticket)

    def slots(self, ticket: Ticket) -> int:
        return slots_for(ticket.rank, self.capacity.slot_rank)

    def lifetime_slots(self, ticket: Ticket) -> int:
        return slots_for(ticket.rank, self.capacity.lifetime_rank or self.capacity.slot_rank)

    def has_slot(self, ticket: Ticket) -> bool:
        """A wide adapter starts on one free slot, and waits in the engine for the rest.

        If it waited here for all of them, narrow adapters would take each slot as it freed.
        """
        return not ticket.adapter or self.adapters.admits(ticket.adapter)

    def could_hold(self, ticket: Ticket) -> bool:
        """Whether the ticket would fit if nothing else ran here."""
        return (
            ticket.sequences <= self._most_sequences
            and self._kv_tokens(ticket, ticket.made) <= self._most_kv_tokens
            and ticket.prompt_tokens <= _ESTIMATE_MARGIN * (self.capacity.max_seq_len or _UNLIMITED)
        )

    def fits(self, ticket: Ticket) -> bool:
        """An idle worker takes anything, so that what can never fit gets the engine's error and does not wait."""
        headroom = _HEADROOM * self._most_kv_tokens if self._growing else 0
        return not self.sequences or (
            self.sequences + ticket.sequences <= self._most_sequences
            and self.kv_tokens + self._kv_tokens(ticket, ticket.made) + headroom <= self._most_kv_tokens
        )

    @property
    def full(self) -> bool:
        return self.sequences >= self._most_sequences or self.kv_tokens >= self._most_kv_tokens

    def has_cached(self, ticket: Ticket) -> bool:
        """Its adapter, or any of its prompt."""
        return ticket.adapter in self.adapters.host or self._prefixes.cached_tokens(ticket.blocks) > 0

    def stall_s(self, ticket: Ticket) -> float:
        """For how long the ticket's uncached prompt and its adapter would stop a typical worker."""
        rates = self._rates
        return rates.prefill_token_s * self._new_tokens(ticket) + rates.adapter_load_s * self._lacks(ticket.adapter)

    def repeat_s(self, ticket: Ticket) -> float:
        """For how long it would prefill a running ticket's own tokens again, after a pause or a slice."""
        return self._rates.prefill_token_s * self._repeated_tokens(ticket)

    def slot_steps(self, ticket: Ticket) -> float:
        """For how many more steps a slot would be held, if the ticket ran here."""
        tokens = ticket.expected_tokens
        pause = self.paused.get(ticket.adapter)
        if not (sharers := pause.tickets if pause else self.sharers.get(ticket.adapter)):
            return tokens
        left = max([other.expected_tokens - other.made for other in islice(reversed(sharers), 8)])
        return 0.7 * max(0.0, tokens - max(left, 0.0)) + 0.2 * tokens / len(sharers)  # lengths are only guesses

    def backlog_s(self, now: float) -> float:
        return self._prefilled_s - now if self._prefilled_s > now else 0.0

    def step_s(self) -> float:
        """With no prompt in it."""
        return self.slowness * (self._rates.step_s + self._rates.context_token_s * self._context_tokens)

    def token_s(self, now: float) -> float:
        return time_per_token_s(self.step_s(), self.stalled(now))

    def stalled(self, now: float) -> float:
        """The share of its recent time that went on prompts and adapter loads."""
        return self._stalled * math.exp((self._changed_s - now) / _RECENT_S) if self.tickets else 0.0

    def add(self, ticket: Ticket, now: float) -> None:
        self._advance(now)
        stall_s = self.slowness * self.stall_s(ticket)
        kv_tokens, queued = self._kv_tokens(ticket, ticket.made), bool(self.prefilling)
        stay = _Stay(kv_tokens, ticket.context_tokens, stall_s, queued, now, ticket.made, self._meters())
        self.tickets[ticket] = stay
        self._cut_slice(ticket, ticket.made)
        if ticket.watched:
            self.prefilling.add(ticket)
        self.sequences += ticket.sequences
        self.kv_tokens += stay.kv_tokens
        self._context_tokens += stay.context_tokens
        self._stall(stall_s, now)
        if ticket.adapter not in self.paused:
            ticket.cached_tokens = self._prefixes.cached_tokens(ticket.blocks)
            ticket.tier = self.adapters.tier(ticket.adapter) if ticket.adapter else None
        self._prefill_tokens += self._new_tokens(ticket)
        self._adapter_loads += self._lacks(ticket.adapter)
        self._prefixes.add(ticket.blocks)
        if ticket.adapter:
            self.adapters.acquire(ticket.adapter, self.slots(ticket))
            self.sharers.setdefault(ticket.adapter, {})[ticket] = None
            if not ticket.pausable:
                self.fixed[ticket.adapter] += 1
            self._count_lone_slots()
            self._lifetimes.spend(self, ticket.adapter, self.lifetime_slots(ticket))

    def next_slice(self, ticket: Ticket, now: float) -> None:
        """It always goes on. If the KV cache is then overbooked, it waits in the engine and nothing new starts here."""
        self._advance(now)
        stay, made = self.tickets[ticket], int(ticket.slice_end)
        self.kv_tokens -= stay.kv_tokens
        stay.kv_tokens = self._kv_tokens(ticket, made)
        self.kv_tokens += stay.kv_tokens
        self._growing -= 1
        self._cut_slice(ticket, made)
        self._prefill_tokens += self._repeated_tokens(ticket)
        self._stall(self.slowness * self.repeat_s(ticket), now)

    def first_token(self, ticket: Ticket, now: float) -> None:
        if not self._end_prefill(ticket, now):
            return
        self._advance(now)
        stay = self.tickets[ticket]
        # Any other wait would be taken for slow prefill.
        if not (stay.queued or self.prefilling) and self.kv_tokens < 0.9 * self._most_kv_tokens:
            self._learn(ticket, 1.5 if len(self.tickets) > 1 else 1.0, now)  # it may have come in mid-step
        stay.since_s, stay.made, stay.meters = now, ticket.made, self._meters()

    def pause(self, adapter: str, now: float, due_s: float, limit_s: float) -> None:
        kept = {ticket: self.tickets[ticket].kv_tokens for ticket in self.sharers[adapter]}
        for ticket, kv_tokens in kept.items():
            self.remove(ticket, now, True)
            self.sequences += ticket.sequences
            self.kv_tokens += kv_tokens
        self.paused[adapter] = Pause(kept, due_s, limit_s)

    def resume(self, adapter: str, now: float) -> list[Ticket]:
        tickets = list(self.paused[adapter].tickets)
        for ticket in tickets:
            self.add(ticket, now)
            self._forget_paused(ticket)
        return tickets

    def remove(self, ticket: Ticket, now: float, completed: bool) -> None:
        if ticket not in self.tickets:
            return self._forget_paused(ticket)
        self._advance(now)
        stay = self.tickets[ticket]
        steps = (ticket.made - stay.made) / ticket.sequences
        if not self._end_prefill(ticket, now) and completed and steps >= (_FEWEST_STEPS if ticket.watched else 1):
            self._learn(ticket, steps, now)
        del self.tickets[ticket]
        self._growing -= ticket.slice_end < math.inf
        ticket.slice_end = math.inf
        self.sequences -= ticket.sequences
        self.kv_tokens -= stay.kv_tokens
        self._context_tokens -= stay.context_tokens
        if not self.tickets:
            self._context_tokens, self._prefilled_s = 0.0, now
        if ticket.adapter:
            self.adapters.release(ticket.adapter)
            del self.sharers[ticket.adapter][ticket]
            if not self.sharers[ticket.adapter]:
                del self.sharers[ticket.adapter]
            if not ticket.pausable:
                self.fixed -= Counter([ticket.adapter])
            self._count_lone_slots()

    def _forget_paused(self, ticket: Ticket) -> None:
        kept, self.lender = self.paused[ticket.adapter].tickets, None
        self.sequences -= ticket.sequences
        self.kv_tokens -= kept.pop(ticket)
        if not kept:
            del self.paused[ticket.adapter]

    def _new_tokens(self, ticket: Ticket) -> int:
        cached = self._prefixes.cached_tokens(ticket.blocks)
        if ticket.made and ticket.adapter in self.paused:
            return max(0, ticket.prompt_tokens - cached) + BLOCK_TOKENS + self._repeated_tokens(ticket)
        return max(0, ticket.prompt_tokens + ticket.made - (cached if cached >= _SHORTEST_PREFIX else 0))

    def _repeated_tokens(self, ticket: Ticket) -> int:
        if not self.capacity.prefix_cache:
            return ticket.prompt_tokens + ticket.made
        return 0 if self.capacity.answer_cache else ticket.made

    def _stall(self, seconds: float, now: float) -> None:
        self._prefilled_s = now + self.backlog_s(now) + seconds
        self._stalled += seconds / _RECENT_S

    def _lacks(self, adapter: str) -> bool:
        return bool(adapter) and adapter not in self.adapters.host

    def _kv_tokens(self, ticket: Ticket, made: int) -> int:
        """What the engine reserves for it, from the point where its answer has `made` tokens."""
        if not ticket.prompt_tokens:
            return 0
        answer = (
            self._slice_end(ticket, made) if self.capacity.reserves_max_tokens else made + int(ticket.expected_tokens)
        )
        return ticket.sequences * (ticket.prompt_tokens + answer)

    def _slice_end(self, ticket: Ticket, made: int) -> int:
        return slice_end(ticket.prompt_tokens, made, ticket.max_tokens, ticket.slice_tokens, self.capacity.answer_cache)

    def _cut_slice(self, ticket: Ticket, made: int) -> None:
        end = self._slice_end(ticket, made)
        ticket.slice_end = end if end < ticket.max_tokens else math.inf
        self._growing += end < ticket.max_tokens

    def _count_lone_slots(self) -> None:
        self.lone_slots = sum([1 / count**2 for count in self.adapters.running.values()])

    def _end_prefill(self, ticket: Ticket, now: float) -> bool:
        if ticket not in self.prefilling:
            return False
        self.prefilling.remove(ticket)
        if self.backlog_s(now) or self.prefilling:
            self._prefilled_s = now + math.fsum([self.tickets[other].stall_s for other in self.prefilling])
        return True

    def _learn(self, ticket: Ticket, steps: float, now: float) -> None:
        """Compare the time that the ticket's latest `steps` took with all that the worker was given meanwhile."""
        stay = self.tickets[ticket]
        if ticket.prompt_tokens and (seconds := now - stay.since_s) > 0:
            context_seconds, tokens, loads = (a - b for a, b in zip(self._meters(), stay.meters, strict=True))
            usage = Usage(steps, steps * context_seconds / seconds, tokens, loads)
            self.drift += 0.1 * self._rates.learn(usage, seconds / math.exp(self.drift))

    def _advance(self, now: float) -> None:
        if self.tickets:
            self._context_seconds += self._context_tokens * (now - self._changed_s)
        self._stalled = self.stalled(now)
        self._changed_s, self.lender = now, None

    def _meters(self) -> tuple[float, int, int]:
        return self._context_seconds, self._prefill_tokens, self._adapter_loads

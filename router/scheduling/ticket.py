"""What the scheduler knows of a request."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from router.core.request import DEFAULT_PRIORITY
from router.scheduling.residency import Tier

_TOPIC_BLOCKS = 16


@dataclass(eq=False, slots=True)
class Ticket:
    arrived_s: float
    prompt_tokens: int  # 0 where the cost is unknown: it is not a language model's work, or too large for any worker
    max_tokens: int
    sequences: int = 1  # beams, or the answers that a server makes for one request
    adapter: str = ""  # the version's key
    rank: int = 0  # its adapter's, where known
    blocks: Sequence[int] = ()  # from `hash_blocks`
    tenant: str = ""
    priority: int = DEFAULT_PRIORITY  # 1 is first
    deadline_s: float = math.inf
    watched: bool = True  # False where nothing is seen of the answer until it ends
    workers: frozenset[str] | None = None  # the only ones that have its adapter
    pinned: str | None = None  # the one worker that must run it, even if closed
    slice_tokens: int = 0  # the shortest slice of the answer that the engine is asked for; 0 asks for all at once
    may_pause: Callable[[], bool] = lambda: False  # whether, if stopped now, it could go on from there
    owner: Any = None  # the caller's own

    made: int = 0  # tokens so far, on every worker; the caller adds to it as they come
    last_s: float = 0.0  # when the latest came; the caller sets this too
    first_s: float = math.inf  # when the first came
    worker: str | None = None  # while it holds a lease, even if paused
    costs_s: dict[str, float] | None = None  # what the workers that could have taken it would have cost
    slice_end: float = math.inf  # when `made` reaches this, the caller calls `next_slice`
    tier: Tier | None = None  # where its adapter was when it got its worker
    cached_tokens: int = 0  # of its prompt, that we expect its latest worker to have

    # The scheduler's own, set anew by each `submit`
    expected_tokens: float = 0.0  # still to make
    stall_s: float = 0.0  # what its prompt and adapter take on the worker that has most of them
    order_s: float = 0.0  # its place among those that can still meet the target
    start_by_s: float = 0.0  # any later, and its first token misses the target
    overdue_s: float = 0.0  # from then on it goes before those
    pausable: bool = False  # as a rule; `may_pause` has the last word
    urgent: bool = False  # room is being cleared for it
    awaits: str | None = None  # a busy worker that is worth waiting for,
    review_s: float = 0.0  # and until when

    @property
    def context_tokens(self) -> float:
        """What each step of its answer will read, on average."""
        return self.sequences * (self.prompt_tokens + self.made + self.expected_tokens / 2)

    @property
    def topic(self) -> str | int:
        """Equal for tickets that want the same things cached: an adapter, or the start of a prompt."""
        return self.adapter or (self.blocks[min(_TOPIC_BLOCKS, len(self.blocks)) - 1] if self.blocks else "")

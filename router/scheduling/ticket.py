"""What the scheduler knows of a request."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from router.core.request import DEFAULT_PRIORITY
from router.scheduling.residency import Tier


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
    cached_tokens: int = 0  # of its prompt, that its latest worker should have, or says that it had

    # The scheduler's own, set anew by each `submit`
    prefix: Sequence[int] = ()  # every few of `blocks`, which is precise enough and cheaper to follow
    block_tokens: int = 0  # for each entry of `prefix`
    seen_blocks: int = 0  # how much of `prefix` an earlier request had
    seen_on: str = ""  # the worker that ran that request
    expected_tokens: float = 0.0  # still to make
    context_tokens: float = 0.0  # what each step of its answer will read, on average
    start_by_s: float = 0.0  # any later, and its first token misses the target
    order_s: float = 0.0  # its place among those that can still meet the target
    overdue_s: float = 0.0  # from then on, nothing that came later passes it
    overdue: bool = False
    hold_until_s: float = 0.0
    held: bool = False
    awaits: Any = None  # the warm worker that it waits for
    review_s: float = 0.0  # when to decide again whether it is held or waits
    pausable: bool = False  # as a rule; `may_pause` has the last word

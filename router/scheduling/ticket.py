"""What the scheduler knows of a request."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

DEFAULT_PRIORITY = 5


@dataclass(eq=False, slots=True)
class Ticket:
    arrived_s: float
    prompt_tokens: int  # 0 for work that is not a language model's, whose cost is unknown
    max_tokens: int
    sequences: int = 1  # beams, or the answers that a server makes for one request
    adapter: str = ""  # the version's key
    blocks: Sequence[int] = ()  # from `hash_blocks`
    tenant: str = ""
    priority: int = DEFAULT_PRIORITY  # 1 is first
    deadline_s: float = math.inf
    watched: bool = True  # False where nothing is seen of the answer until it ends
    workers: frozenset[str] | None = None  # the only ones that have its adapter
    pinned: str | None = None  # the one worker that must run it, even if closed
    owner: Any = None  # the caller's own

    made: int = 0  # tokens so far, on every worker; the caller adds to it as they come
    worker: str | None = None  # while it holds a lease
    costs_s: dict[str, float] | None = None  # what the workers that could have taken it would have cost

"""The one type that every API turns a call into, and that every backend can run."""

import hashlib
import math
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from router.core.adapter import Adapter
from router.core.errors import RequestError
from router.core.messages import Sampling
from router.core.passthrough import Passthrough

DEFAULT_PRIORITY = 5
MOST_SEQUENCES = 1024  # in one call: its prompts times its answers for each
SALT_HEADER = "x-router-cache-salt"  # Triton's protocol has no field for it


@dataclass(slots=True)
class Caller:
    """Who asks, and on what terms."""

    request_id: str = ""
    tenant: str = ""
    priority: int = DEFAULT_PRIORITY
    passes_priority: bool = False  # a server is told `priority`, in place of what the client asked for
    deadline_s: float = math.inf  # on time.monotonic's clock
    worker: str | None = None  # the one that must serve it
    traceparent: str | None = None
    model: str = ""  # the name that it called the model by
    cache_salt: str = ""  # the client's own, such as a router in front gives for each of its tenants

    @property
    def cache_scope(self) -> str:
        """Requests share cached prefixes only if this is equal. No salt leads out of a tenant."""
        if not (self.tenant or self.cache_salt):
            return ""
        return hashlib.sha256(ascii((self.tenant, self.cache_salt)).encode()).hexdigest()


@dataclass(slots=True)
class Generate:
    """One answer to a prompt of token ids. Every backend runs it, and its outputs are Deltas."""

    prompt: "array[int]"
    sampling: Sampling
    streamed: bool = False  # if not, the API gets one Delta, with the whole answer
    resumable_tokens: int = 0  # the longest answer so far that another worker could go on from
    model: str = ""  # which of an existing server's models; "" is its usual one
    fingerprint: tuple[int, ...] = ()  # of the tokenizer that made the prompt
    headers: Sequence[tuple[str, str | bytes]] = ()  # the client's, for an existing server
    needs_ids: bool = False  # if not, a Delta's tokens may tell only how many there were
    names: Mapping[str, str] = field(default_factory=dict)  # the client's for the fields of Sampling, for messages
    check_adapter: Callable[[str], None] = lambda name: None  # raises unless the client may use it


@dataclass(slots=True)
class Request:
    body: Generate | Passthrough
    caller: Caller
    adapter: Adapter | None = None
    prompt_tokens: int = 0  # an estimate for a prompt of text; 0 where it is not a language model's work
    max_tokens: int = 0
    sequences: int = 1
    blocks: Sequence[int] = ()  # from `hash_blocks`, salted with the caller's scope and the adapter's key
    watched: bool = True  # False where the router sees nothing of the answer until it ends
    slice_tokens: int = 0  # the shortest slice of the answer that the engine is asked for; 0 asks for all at once
    workers: frozenset[str] | None = None  # the only ones that have its model and its adapter
    pinned: str | None = None  # a sequence's worker, which serves it even while draining
    movable: bool = True  # False where no other worker may take over, as for a request that was told to stop
    size_bytes: int = 0  # what it holds while it waits
    light: bool = False  # it does no work on a GPU, so it needs no room in a batch
    internal: bool = False  # the router's own, so not counted
    on_count: Callable[[int], None] | None = None  # told the server's count of an estimated prompt


def slot_key(adapter: Adapter | None) -> str:
    """What the scheduler, and a worker's reports, know an adapter's version by."""
    return "" if adapter is None else str(adapter.weights.id) if adapter.weights else adapter.key


class Receiver(Protocol):
    """The API's end of a request."""

    def output(self, item: Any, worker: str) -> None:
        """What an item is depends on the request's body."""

    def end(self, error: RequestError | None) -> None:
        """Called once, and last, unless the API itself cancelled the request."""

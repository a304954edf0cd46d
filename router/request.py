"""The one type that every API turns a call into, and that every backend can run."""

import hashlib
import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import msgspec

from router.adapters.adapter import Adapter
from router.errors import RequestError
from router.messages import Delta, Sampling
from router.scheduling.ticket import DEFAULT_PRIORITY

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
        return hashlib.sha256(msgspec.json.encode([self.tenant, self.cache_salt])).hexdigest()


class Body(Protocol):
    """What a backend sends on. Each kind of backend has its own."""

    def can_continue(self) -> bool:
        """Whether its answer, if stopped now, could go on from there."""

    def rewind(self) -> bool:
        """Its worker was lost: get ready to go on at another, or return False if that could give a wrong answer."""


@dataclass(slots=True)
class Request:
    body: Body
    caller: Caller
    adapter: Adapter | None = None
    prompt_tokens: int = 0  # an estimate for existing servers; 0 where it is not a language model's prompt
    max_tokens: int = 0
    sequences: int = 1
    blocks: Sequence[int] = ()  # from `hash_blocks`, salted with the caller's scope and the adapter's key
    watched: bool = True  # False where the router sees nothing of the answer until it ends
    slice_tokens: int = 0  # the shortest slice of the answer that the engine is asked for; 0 asks for all at once
    workers: frozenset[str] | None = None  # the only ones that have its adapter
    pinned: str | None = None  # a sequence's worker, which serves it even while draining
    size_bytes: int = 0  # what it holds while it waits
    internal: bool = False  # the router's own, so not counted


def slot_key(adapter: Adapter | None) -> str:
    """What the scheduler, and a worker's reports, know an adapter's version by."""
    return "" if adapter is None else str(adapter.weights.id) if adapter.weights else adapter.key


class Receiver(Protocol):
    """The API's end of a request."""

    def output(self, item: Any, worker: str) -> None:
        """A Delta from our own workers; what else, each backend says."""

    def end(self, error: RequestError | None) -> None:
        """Called once, and last, unless the API itself cancelled the request."""


@dataclass(slots=True)
class Generation:
    """The body of a request to our own workers."""

    prompt: "array[int]"
    sampling: Sampling
    streamed: bool
    resumable_tokens: int  # the longest answer so far that another worker could go on from
    made: "array[int]" = field(default_factory=lambda: array("I"))
    held: Delta | None = None  # all of an unstreamed answer so far

    def can_continue(self) -> bool:
        return len(self.made) <= self.resumable_tokens

    def rewind(self) -> bool:
        if not self.can_continue():
            if self.streamed:
                return False
            self.made, self.held = array("I"), None
        return True

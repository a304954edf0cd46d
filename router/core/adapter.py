"""One version of an adapter, as the rest of the router sees it."""

from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from router.core.messages import Weights

Source = Literal["folder", "hub", "added", "inline"]


@dataclass(frozen=True, slots=True)
class Adapter:
    name: str  # for people: its name, or `task-7` for inline weights
    key: str  # what the scheduler tells versions apart by
    weights: Weights | None = None  # None: it lives on existing servers, and we know only its name
    is_peft: bool = True  # False: Triton's tensors and no base model to split them by, so only Triton can run it
    task_id: int | None = None  # what Triton servers know it by, if it has no weights here


class AdapterInfo(Struct, kw_only=True):
    """A line of `adapters list`. An adapter has no version, rank or size until it is first used."""

    name: str
    source: Source
    origin: str = ""  # what `adapters.hub` or `adapters add` gave as its source
    tenant: str | None = None  # of inline weights
    version: str | None = None
    rank: int | None = None
    bytes: int | None = None
    error: str | None = None

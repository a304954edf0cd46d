"""One version of an adapter, as the rest of the router sees it."""

from dataclasses import dataclass

from router.messages import Weights


@dataclass(frozen=True, slots=True)
class Adapter:
    name: str  # for people: its name, or `task-7` for inline weights
    key: str  # what the scheduler tells versions apart by
    weights: Weights | None = None  # None: it lives on existing servers, and we know only its name

"""The one interface between dispatch and a worker of any kind."""

from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from router.adapters.adapter import Adapter
from router.errors import RequestError
from router.messages import Hello, Report
from router.request import Request


@dataclass(frozen=True, slots=True)
class ServerLimits:
    """What an existing server says of itself. None means that it does not say."""

    max_batch_size: int | None = None
    kv_cache_tokens: int | None = None
    max_seq_len: int | None = None
    prefix_cache: bool | None = None
    gpu_slots: int | None = None
    max_rank: int | None = None
    reserves_max_tokens: bool = False  # it sets KV cache aside for the longest answer that a request allows
    version: str = ""


class Attempt(Protocol):
    """A request on one worker. `finish` and `lost` each end it; after that, or a cancel, nothing more is called."""

    id: int
    request: Request

    def output(self, item: Any, tokens: int) -> None:
        """Pass `item` to the API; None only counts the tokens."""

    def count_prompt(self, tokens: int) -> None:
        """The worker's own count replaces the estimate."""

    def finish(self, error: RequestError | None = None) -> None:
        """The worker answered, if only with a refusal."""

    def lost(self, reason: str, suspect: bool = True) -> None:
        """The worker failed, so the request may go to another. It is no suspect if it cannot have been the cause."""


class Watcher(Protocol):
    """Told how the worker is."""

    def up(self, hello: Hello | None = None) -> None:
        """It takes requests. Only our own workers have a Hello."""

    def down(self, reason: str, suspects: bool = True) -> None:
        """It is dead or hung. Its attempts are cancelled and lost, and if the supervisor runs it, it is replaced."""

    def pause(self, reason: str) -> None:
        """It takes no new requests until the next `up`, but may finish those that it has."""

    def report(self, report: Report) -> None: ...

    def offers(self, models: frozenset[str], adapters: frozenset[str] = frozenset()) -> None:
        """The names that another's server answers to. Clients may use them, and they outlast its being down."""

    def sized(self, limits: ServerLimits) -> None:
        """What another's server has room for. It may be told again at any time, and settings in the config win."""


class Backend(Protocol):
    async def run(self) -> None:
        """Connect, and keep the watcher informed, until cancelled."""

    def start(self, attempt: Attempt) -> None:
        """Never calls the attempt before it returns."""

    def cancel(self, attempt: Attempt) -> None:
        """Stop the work on the worker, and forget the attempt."""


@runtime_checkable
class TriesAdapters(Protocol):
    """A backend whose server can be asked whether an adapter suits it."""

    async def try_adapter(self, adapter: Adapter) -> bool:
        """Raises RequestError if the server refuses it, and returns False if the server cannot tell."""

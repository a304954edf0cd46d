"""The one interface between dispatch and a worker of any kind."""

from abc import ABC, abstractmethod
from array import array
from dataclasses import dataclass
from typing import Any, Protocol

from router.adapters.catalogue import Catalogue
from router.core.adapter import Adapter
from router.core.errors import RequestError
from router.core.messages import Hello, Pace, Report, ServerLimits, Warm
from router.core.request import Generate, Request
from router.model.language import LanguageModel
from router.plan import ModelPlan


class Progress(Protocol):
    """How far an answer has come. It outlasts an attempt, and only its kind of backend looks inside."""

    def can_resume(self) -> bool:
        """Whether another worker could go on from here exactly."""

    def can_pause(self) -> bool:
        """Whether that is also sure to work."""


@dataclass(slots=True)
class TokensMade:
    """The progress of an answer whose token ids the router sees."""

    ids: array[int]
    most: int  # the longest answer that can be resumed; -1 if none can

    def can_resume(self) -> bool:
        return len(self.ids) <= self.most

    can_pause = can_resume


class Attempt(Protocol):
    """A request on one worker. `finish` and `lost` each end it; after that, or a cancel, nothing more is called."""

    id: int
    request: Request
    progress: Any  # from `Backend.begin`

    def output(self, item: Any, tokens: int) -> None:
        """Pass `item` to the API; None only counts the tokens."""

    def count_prompt(self, tokens: int, cached: int | None = None) -> None:
        """The worker's own counts replace the estimates."""

    def move_on(self) -> bool:
        """Keep its next attempt to the workers that it has not tried, and say whether it can have one there."""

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
        """The names that an existing server answers to. Clients may use them, and they outlast its being down."""

    def sized(self, limits: ServerLimits) -> None:
        """What an existing server has room for. It may be told again at any time, and settings in the config win."""


class Backend(ABC):
    """Reaches one process or server. A process that replaces it gets a new backend."""

    @abstractmethod
    def __init__(self, address: str, watcher: Watcher, plan: ModelPlan, catalogue: Catalogue) -> None: ...

    @staticmethod
    def begin(request: Request) -> Progress:
        """The progress of a request that has not started."""
        return TokensMade(array("I"), request.body.resumable_tokens if isinstance(request.body, Generate) else -1)

    @abstractmethod
    async def run(self) -> None:
        """Connect, and keep the watcher informed, until cancelled."""

    @abstractmethod
    def start(self, attempt: Attempt) -> None:
        """Never calls the attempt before it returns."""

    @abstractmethod
    def cancel(self, attempt: Attempt) -> None:
        """Stop the work on the worker, and forget the attempt."""

    async def language_model(self, model: str) -> LanguageModel:
        """Asks an existing server, for a Generate with this `model`. Our own workers tell it in their Hello."""
        raise NotImplementedError

    async def try_adapter(self, adapter: Adapter) -> bool:
        """Raises RequestError if the worker refuses it, and returns False if it cannot tell."""
        return False

    def advise(self, advice: Warm | Pace) -> None:
        """Only our own workers can act on it."""
        return

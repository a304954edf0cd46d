"""What a worker needs of an engine.

Each engine's module has `load(spec: EngineSpec, tokenizer: Tokenizer) -> Engine | None`. It is called on the event
loop's thread and may block. Where every rank of a group runs the worker, only rank 0 gets an engine: on the others,
`load` does that rank's work for as long as the group lives, and then returns None. It raises SetupError for a cause
that the user can mend.
"""

from dataclasses import dataclass
from typing import Protocol

from router.messages import Failure, Job, Limits, Report, Warm


@dataclass(slots=True)
class Tokens:
    """What is new in one job."""

    id: int
    ids: list[int]  # an end token, when one was made, comes last
    finished: bool = False  # the engine has let go of the job
    logprobs: list[float] | None = None  # one for each of `ids`, from the model's own distribution
    alternatives: list[dict[int, float]] | None = None  # likewise: the likeliest tokens, best first
    cached_tokens: int | None = None  # with a job's first tokens: how many of those it was given needed no prefill
    beams: "list[Tokens] | None" = None  # beam search gives one finished Tokens: the best beam, holding the others


class Engine(Protocol):
    """Only `step` may take time. An exception from any method ends the worker, which is then replaced."""

    limits: Limits

    def start(self, job: Job) -> None:
        """The job is within `limits`. If there is no room or no slot for it now, it waits in the engine."""

    def cancel(self, job_id: int) -> None:
        """Stop the job and free what it holds. The id may be unknown; any later output for it is dropped."""

    def warm(self, command: Warm) -> None:
        """A hint: an engine that cannot load an adapter ahead of its requests does nothing."""

    async def step(self) -> list[Tokens | Failure]:
        """Wait for work, and return what one turn made. Returning, even with nothing, tells of progress."""

    def report(self) -> Report: ...

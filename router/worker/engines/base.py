"""What a worker needs of an engine.

Each engine's module has `load(spec: EngineSpec, tokenizer: Tokenizer) -> Engine | None`. It is called on the event
loop's thread and may block. Where every rank of a group runs the worker, only rank 0 gets an engine: on the others,
`load` does that rank's work for as long as the group lives, and then returns None. It raises SetupError for a cause
that the user can mend, and TryWithout for one that it knows how to avoid.
"""

from typing import Literal, Protocol

from router.core.messages import Failure, Job, Limits, Report, Warm
from router.model.answer import Tokens
from router.sizing.linears import Linears

Fault = Literal["adapters in decoding", "cancelled prefill"]


class TryWithout(Exception):
    """Ends this process. The next one finds the feature, and how it failed, in `EngineSpec.switched_off`."""

    def __init__(self, feature: str, how: str) -> None:
        super().__init__(f"starting again without {feature}; {how}")
        self.switched_off = {feature: how}


class Engine(Protocol):
    """Only `step` may take time. An exception from any method ends the worker, which is then replaced."""

    limits: Limits

    def linears(self) -> Linears:
        """The model's modules, by the names that an adapter's file must give them."""

    def known_cause(self, fault: Fault) -> str | None:
        """A feature that is on, and that is known to cause this fault."""

    def start(self, job: Job) -> None:
        """The job is within `limits`. If there is no room or no slot for it now, it waits in the engine."""

    def cancel(self, job_id: int) -> None:
        """Stop the job and free what it holds. The id may be unknown; any later output for it is dropped."""

    def warm(self, command: Warm) -> None:
        """A hint: an engine that cannot load an adapter ahead of its requests does nothing."""

    async def step(self) -> list[Tokens | Failure]:
        """Wait for work, and return what one turn made. Returning, even with nothing, tells of progress."""

    def report(self) -> Report: ...

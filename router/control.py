"""What the supervisor and the router say to each other."""

from typing import Literal

from msgspec import Struct

from router.plan import Plan

State = Literal["starting", "ready", "draining", "backoff", "failed"]


class ProcessState(Struct, kw_only=True):
    """A worker that the supervisor runs."""

    worker: str
    state: State = "starting"
    pid: int | None = None
    address: str | None = None  # a socket's path or a URL, new at each start; None while there is no process
    restarts: int = 0
    error: str | None = None  # why it last ended
    stale: bool = False  # it runs with settings that a reload has changed
    rank: int = 0  # the highest `Replace.rank` before it started
    leaving: bool = False  # a reload has removed it


class Drained(Struct, tag=True):
    """What an operator has taken out of service. The supervisor remembers it for the next router."""

    workers: list[str] = []  # an existing server by its URL, as a new router may number it differently
    router: bool = False


class Setup(Struct, tag=True, kw_only=True):
    """Sent to a new router, and again after a reload."""

    plan: Plan
    processes: list[ProcessState]
    drained: Drained
    run_folder: str
    admin_token: str


class Changed(Struct, tag=True):
    process: ProcessState


class Reloaded(Struct, tag=True):
    error: str | None = None


ToRouter = Setup | Changed | Reloaded


class Listening(Struct, tag=True):
    pass


class Refused(Struct, tag=True):
    """The router cannot work with the last Setup."""

    message: str


class Ready(Struct, tag=True):
    worker: str
    address: str


class Replace(Struct, tag=True):
    """End this process of the worker. Unless the worker is leaving, another is started."""

    worker: str
    address: str | None
    fault: str | None = None  # None: it was planned, so no backoff is due
    rank: int = 0  # from now on its processes must load adapters of this rank
    afresh: bool = False  # but first, go back to the planned slots, and try again what was switched off


class Reload(Struct, tag=True):
    pass


ToSupervisor = Listening | Refused | Ready | Replace | Drained | Reload

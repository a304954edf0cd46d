"""A call that goes on in the client's own protocol, so that the server's template, parsers and defaults apply."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

COMPLETIONS, CHAT, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/responses"

Headers = list[tuple[str, str]]  # names are in lower case
Value = TypeVar("Value", bound=str | bytes)

_ONE_HOP = frozenset(
    {"connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection", "http2-settings"}
    | {"te", "trailer", "transfer-encoding", "upgrade", "host", "expect", "accept-encoding", "content-length"}
)


def end_to_end(headers: Iterable[tuple[str, Value]], *also_dropped: str) -> list[tuple[str, Value]]:
    """Without those that describe one connection, or are meant for the router itself. Names are in lower case."""
    kept = []
    for pair in headers:
        name = pair[0]
        if name not in _ONE_HOP:
            if name not in also_dropped and name[:9] != "x-router-":
                kept.append(pair)
        elif name == "connection" and pair[1] != "keep-alive":
            also_dropped += tuple(str(pair[1]).lower().replace(" ", "").split(","))
            kept = [pair for pair in kept if pair[0] not in also_dropped]
    return kept


class Reader(Protocol):
    """The client's connection. While it is full, the server's stream is not read."""

    @property
    def full(self) -> bool: ...

    async def room(self) -> None: ...

    def put(self, message: bytes) -> None:
        """For what is no part of the answer, such as a keep-alive ping."""


class _NoReader:
    """For a call that the router reads itself."""

    full = False

    async def room(self) -> None:
        pass

    def put(self, message: bytes) -> None:
        pass


NO_READER: Reader = _NoReader()


class Head(NamedTuple):
    status: int
    headers: Headers
    streamed: bool


@dataclass(slots=True)
class OpenAiCall:
    """A stream's outputs are bytes that hold whole events. The backend fills in the last two fields."""

    route: str
    fields: dict[str, Any]  # the client's JSON, less any field that named the adapter
    model: str  # the name that the client gave, and is shown
    reader: Reader
    query: str = ""
    headers: Sequence[tuple[str, str]] = ()
    answers: int = 1  # how many the server will make
    exact: bool = False  # `model` is a name that servers list, so no other model will do
    check_adapter: Callable[[str], None] = lambda name: None  # raises unless the client may use it
    method: str = "POST"
    form: bool = False  # `fields` came as multipart/form-data, and go on as that
    unread: bytes | None = None  # a body that goes on as it came, in place of `fields`
    light: bool = False  # as in its Request
    head: Head | None = None
    ending: bytes | None = None  # an unstreamed answer, or the server's own error event


@dataclass(slots=True)
class TritonCall:
    """Its outputs are ModelStreamInferResponse messages."""

    message: bytes  # a ModelInferRequest, without adapter weights
    model: str
    reader: Reader | None = None
    version: str = ""
    headers: Sequence[tuple[str, str | bytes]] = ()
    unary: bool = False  # sent with ModelInfer, and not on a stream
    single: bool = False  # the client takes exactly one response
    wants_status: bool = False  # the client is told a model's error with its status code
    batch: tuple[int, ...] = ()  # the batch dimension that attached weights need
    rest: bytes | None = None  # sent in place of `message`, to go on with an answer that was cut
    sent: bool = False  # a server has it now
    stopped: bool = False  # its client has asked that server to stop it


Passthrough = OpenAiCall | TritonCall

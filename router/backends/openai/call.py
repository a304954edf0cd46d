"""The body of a request to OpenAI servers. It holds what must outlast one attempt."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from router.backends.openai.transcript import Transcript
from router.backends.reader import Reader
from router.errors import RequestError

COMPLETIONS, CHAT, RESPONSES = "/v1/completions", "/v1/chat/completions", "/v1/responses"

Headers = list[tuple[str, str]]  # names are in lower case


class Lost(Exception):
    """The server failed, so another may be tried."""

    def __init__(self, reason: str, suspect: bool = True) -> None:
        super().__init__(reason)
        self.suspect = suspect


class ServerError(RequestError):
    """A 500 or its like, which the request itself may have provoked."""


class Unable(RequestError):
    """This server cannot serve the request, though another might."""


class Head(NamedTuple):
    status: int
    headers: Headers
    streamed: bool


@dataclass(slots=True)
class Call:
    """A stream's outputs are bytes that hold whole events."""

    route: str
    query: str
    headers: Headers
    fields: dict[str, Any]  # the client's JSON, less any field that named the adapter
    model: str  # the name that the client gave, and is shown
    exact: bool  # it is a name that servers list for a model, so no other model will do
    check_adapter: Callable[[str], None]  # raises unless the client may use it
    reader: Reader
    transcript: Transcript
    move_on: Callable[[], bool] = field(init=False)  # steers it to servers not yet tried, if there are any
    head: Head | None = None
    takes_ids: Callable[[], bool] = lambda: True  # whether its server is known to go on from token ids
    failed_once: bool = False  # a server that seemed sound has answered it with an error of its own
    ending: bytes | None = None  # an unstreamed answer, or the server's own error event

    def can_continue(self) -> bool:
        return self.transcript.can_pause() and self.takes_ids()

    def rewind(self) -> bool:
        self.move_on()
        return not self.transcript.begun or self.transcript.can_resume()

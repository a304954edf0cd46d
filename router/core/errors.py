"""The two kinds of error that a user sees, and the one that leads to a retry."""

import logging
from collections.abc import Iterable
from difflib import get_close_matches
from enum import Enum


class SetupError(Exception):
    """A command cannot go on. The message says why and what to do, so it is shown without a traceback."""


class Code(Enum):
    """Named as gRPC names them; each API maps them to its own statuses."""

    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    UNAUTHENTICATED = 16


class RequestError(Exception):
    """Ends one request, and is told to its client."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


class Lost(Exception):
    """The server failed, so another may be tried."""

    def __init__(self, reason: str, suspect: bool = True) -> None:
        super().__init__(reason)
        self.suspect = suspect


def invalid(message: str) -> RequestError:
    return RequestError(Code.INVALID_ARGUMENT, message)


def for_client(error: Exception) -> RequestError:
    """Any other exception is a bug of ours, so it is logged, and the client learns nothing of it."""
    if isinstance(error, RequestError):
        return error
    logging.getLogger("router").error("a request failed", exc_info=error)
    return RequestError(Code.INTERNAL, "the router failed on this request; its log says why")


def quote(value: object, limit: int = 80) -> str:
    """A client's value, made short and safe to put in a message or a log."""
    text = repr(value)
    return text if len(text) <= limit else text[:limit] + "..."


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of a message about a name that is not among `choices`."""
    names = sorted(choices)
    close = get_close_matches(word, names, n=1)
    return f"did you mean {close[0]!r}?" if close else f"use one of: {', '.join(names)}"

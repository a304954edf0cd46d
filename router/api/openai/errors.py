"""Errors as OpenAI's clients expect them."""

from typing import Any

from router.core.errors import RequestError
from router.protocols.statuses import STATUSES
from router.transport.web import event

_TYPES = {401: "authentication_error", 403: "permission_error", 404: "not_found_error", 429: "rate_limit_error"}


def error_body(error: RequestError) -> dict[str, Any]:
    status = STATUSES[error.code]
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return {"error": {"message": error.message, "type": kind, "param": None, "code": error.code.name.lower()}}


def error_event(error: RequestError) -> bytes:
    """The SDK raises at an event that has `error`. Nothing may follow it, least of all [DONE]."""
    return event(error_body(error))

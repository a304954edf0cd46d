"""The HTTP status of each kind of error, and the reverse."""

from router.core.errors import Code

STATUSES = {
    Code.INVALID_ARGUMENT: 400,
    Code.UNAUTHENTICATED: 401,
    Code.PERMISSION_DENIED: 403,
    Code.NOT_FOUND: 404,
    Code.ALREADY_EXISTS: 409,
    Code.RESOURCE_EXHAUSTED: 429,
    Code.CANCELLED: 499,
    Code.UNKNOWN: 500,
    Code.INTERNAL: 500,
    Code.UNIMPLEMENTED: 501,
    Code.UNAVAILABLE: 503,
    Code.DEADLINE_EXCEEDED: 504,
}
_CODES = {status: code for code, status in STATUSES.items() if status in (401, 403, 404, 429, 501)}


def code_of(status: object) -> Code:
    """Of a server's error: its status, or the `code` in its event, which need not be a number."""
    if not isinstance(status, int):
        return Code.__members__.get(str(status).upper(), Code.INTERNAL)
    return _CODES.get(status, Code.INVALID_ARGUMENT if status < 500 else Code.INTERNAL)

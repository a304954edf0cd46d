"""What the HTTP APIs share: bodies, statuses and event streams."""

import asyncio
import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import msgspec

from router.core.errors import Code, RequestError, invalid, quote
from router.core.json import to_json
from router.protocols.statuses import STATUSES
from router.transport.http_server import HttpRequest, Response
from router.transport.outbox import Outbox, Template

MOST_JSON_BYTES = 64 << 20
_LARGE_BYTES = 256 << 10
_MOST_JSON_VALUES = 1_000_000
MOST_BODY_BYTES = 2**31 - 1  # with binary tensors: what a gRPC message can hold

_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
_NOT_ENCODED = ("", "identity", "utf-8")  # some clients put their charset in Content-Encoding
# JavaScript makes one by cutting a string within an emoji, and msgspec calls that "truncated".
_LONE_SURROGATE = re.compile(rb"(?<!\\)\\ud[89ab]\w\w(?!\\ud[c-f])", re.IGNORECASE)
_UNBUFFERED = "x-accel-buffering", "no"
JSON_TYPE = "content-type", "application/json"
EVENT_STREAM_HEADERS = {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache"}


class TooLarge(RequestError):
    pass


class WrongMethod(RequestError):
    allowed = ""


def json_response(body: object, status: int = 200, headers: Mapping[str, str] = {}) -> Response:
    return Response(to_json(body), status, [JSON_TYPE, *headers.items()])


def error_response(error: RequestError, body: object = None, headers: Mapping[str, str] = {}) -> Response:
    """The default body is Triton's."""
    status = 413 if isinstance(error, TooLarge) else STATUSES[error.code]
    own = _ERROR_HEADERS.get(status, {})
    if isinstance(error, WrongMethod):
        status, own = 405, {"Allow": error.allowed}
    return json_response(body or {"error": error.message}, status, {**own, **headers})


def check_method(http: HttpRequest, *allowed: str) -> None:
    if http.method.replace("HEAD", "GET") not in allowed:
        error = WrongMethod(Code.INVALID_ARGUMENT, "Method Not Allowed")
        error.allowed = ", ".join(allowed)
        raise error


def event(body: object) -> bytes:
    return b"data: %b\n\n" % to_json(body)


def event_template(sample: bytes) -> Template:
    """For events like `sample`, with a text in place of its last empty string."""
    return b"%b".join(sample.replace(b"%", b"%%").rsplit(b'""', 1)).__mod__, to_json


async def read_body(http: HttpRequest, most_bytes: int = MOST_JSON_BYTES) -> bytes:
    if (body := await http.read(most_bytes)) is None:
        raise _too_large(most_bytes)
    if body and (encoding := http.headers.get("content-encoding", "").lower()) not in _NOT_ENCODED:
        body = await asyncio.to_thread(_decompress, body, encoding, most_bytes)
        http.size_bytes = len(body)  # the queue counts what a request holds by this
    return await after_copying(body)


def _decompress(body: bytes, encoding: str, most_bytes: int) -> bytes:
    if encoding not in ("gzip", "x-gzip", "deflate"):
        raise invalid(f"the Content-Encoding {quote(encoding)} cannot be read; use gzip, deflate or none")
    headless = encoding == "deflate" and body[0] & 0xF != zlib.DEFLATED  # some clients leave zlib's header out
    reader = zlib.decompressobj(-zlib.MAX_WBITS if headless else zlib.MAX_WBITS | 32)  # 32 takes either header
    with suppress(zlib.error):
        if len(plain := reader.decompress(body, most_bytes + 1)) > most_bytes:
            raise _too_large(most_bytes)
        if reader.eof and not reader.unused_data:
            return plain
    raise invalid(f"the request's body is not one whole {encoding} stream, as its Content-Encoding says")


def _too_large(most_bytes: int) -> TooLarge:
    return TooLarge(Code.INVALID_ARGUMENT, f"the request's body is over the limit of {round(most_bytes / 2**20)} MiB")


async def after_copying(body: bytes) -> bytes:
    """A large body is copied several times on its way in. Other streams get a turn between the copies."""
    if len(body) > _LARGE_BYTES:
        await asyncio.sleep(0.001)
    return body


def parse_json(body: bytes, kind: Any = dict[str, Any], any_length: bool = False) -> Any:
    """Parsing holds up every stream, for a time that goes with the number of values."""
    if not any_length and len(body) > _MOST_JSON_VALUES and body.count(b",") > _MOST_JSON_VALUES:
        raise TooLarge(Code.INVALID_ARGUMENT, f"the request's JSON is over the limit of {_MOST_JSON_VALUES:,} values")
    try:
        return msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"), type=kind)
    except msgspec.ValidationError as error:
        raise invalid(f"the request is not valid: {str(error)[:300]}") from error
    except (ValueError, RecursionError) as error:
        why = "a string has half of a surrogate pair" if _LONE_SURROGATE.search(body) else error
        raise invalid(f"the request's body is not valid JSON: {why}") from error


async def stream(
    http: HttpRequest,
    headers: Iterable[tuple[str, str]],
    message: bytes | None,
    outbox: Outbox,
    encode_error: Callable[[RequestError], bytes],
) -> Response | None:
    """The caller has waited for the first `message`, so an error before it has a status. A later one is an event."""

    def frame(data: bytes | None) -> bytes:
        return b"%x\r\n%b\r\n" % (len(data), data) if data and http.is_http_1_1 else data or b""

    # An NGINX in front would otherwise hold tokens back.
    head = http.head(200, [*(pair for pair in headers if pair[0] != _UNBUFFERED[0]), _UNBUFFERED], None)
    if http.method == "HEAD":
        await http.write(head)
        return None
    await http.write(head + frame(message))
    outbox.socket = http.transport if http.is_http_1_1 else None
    last = b""
    try:
        while (message := await outbox.next()) is not None:
            await http.write(frame(message))
    except RequestError as error:
        last = frame(encode_error(error))
    await http.write(last + b"0\r\n\r\n" * http.is_http_1_1)
    return None

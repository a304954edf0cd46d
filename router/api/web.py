"""What the HTTP APIs share: bodies, statuses and event streams."""

import asyncio
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import msgspec
from aiohttp import web

from router.api.outbox import Outbox, Template
from router.core.errors import Code, RequestError, invalid, quote
from router.core.json import to_json
from router.protocols.statuses import STATUSES

MOST_JSON_BYTES = 64 << 20
_LARGE_BYTES = 256 << 10
_MOST_JSON_VALUES = 1_000_000
MOST_BODY_BYTES = 2**31 - 1  # with binary tensors: what a gRPC message can hold

_ERROR_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}
EVENT_STREAM_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache",
    "X-Accel-Buffering": "no",  # or an NGINX in front holds tokens back
}


class TooLarge(RequestError):
    pass


class WrongMethod(RequestError):
    allowed = ""


class EventResponse(web.StreamResponse):
    _send_headers_immediately = False  # the first event is at hand, and one write wakes the client once


def json_response(body: object, status: int = 200, headers: Mapping[str, str] | None = None) -> web.Response:
    return web.Response(body=to_json(body), status=status, headers=headers, content_type="application/json")


def error_response(error: RequestError, body: object = None) -> web.Response:
    """The default body is Triton's."""
    status = 413 if isinstance(error, TooLarge) else STATUSES[error.code]
    headers = _ERROR_HEADERS.get(status)
    if isinstance(error, WrongMethod):
        status, headers = 405, {"Allow": error.allowed}
    response = json_response(body or {"error": error.message}, status, headers)
    if status == 503:
        response.force_close()  # so that a balancer in front gives the retry to another router
    return response


def check_method(http: web.Request, *allowed: str) -> None:
    if http.method.replace("HEAD", "GET") not in allowed:
        error = WrongMethod(Code.INVALID_ARGUMENT, "Method Not Allowed")
        error.allowed = ", ".join(allowed)
        raise error


def event(body: object) -> bytes:
    return b"data: %b\n\n" % to_json(body)


def event_template(sample: bytes) -> Template:
    """For events like `sample`, with a text in place of its last empty string."""
    return b"%b".join(sample.replace(b"%", b"%%").rsplit(b'""', 1)).__mod__, to_json


async def read_body(request: web.Request, most_bytes: int = MOST_JSON_BYTES) -> bytes:
    """Decompresses it here, since aiohttp would refuse a bad one in plain text, before any API has seen the call."""
    body = await _read_as_sent(request, most_bytes)
    encoding = request.headers.get("Content-Encoding", "").lower()
    if body and encoding not in ("", "identity", "utf-8"):  # some clients put their charset there
        body = await asyncio.to_thread(_decompress, body, encoding, most_bytes)
        request.content.total_bytes = len(body)  # the queue counts what a request holds by this
    return body


async def _read_as_sent(request: web.Request, most_bytes: int) -> bytes:
    chunks: list[bytes] = []
    size = 0
    try:
        while (request.content_length or 0) <= most_bytes >= size:
            if not (chunk := await request.content.readany()):
                return await after_copying(b"".join(chunks))
            chunks.append(chunk)
            size += len(chunk)
    except web.RequestPayloadError as error:
        raise invalid("the request's body is not encoded as its headers say") from error
    raise _too_large(most_bytes)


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
        raise invalid(f"the request's body is not valid JSON: {error}") from error


async def stream(
    request: web.Request,
    response: web.StreamResponse,
    message: bytes | None,
    outbox: Outbox,
    encode_error: Callable[[RequestError], bytes],
) -> web.StreamResponse:
    """The caller has waited for the first `message`, so an error before it has a status. A later one is an event."""
    try:
        await response.prepare(request)
        chunked = response.headers.get("Transfer-Encoding") == "chunked"
        try:
            while message is not None:
                if message:
                    await response.write(message)
                    outbox.socket = request.transport if chunked else None
                message = await outbox.next()
        except RequestError as error:
            await response.write(encode_error(error))
    except ConnectionError:
        pass
    return response

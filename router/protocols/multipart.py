"""multipart/form-data, to and from the fields that a JSON body would have.

A form is written afresh for a server, so that its parser cannot find a field that ours did not.
"""

import re
import secrets
from dataclasses import dataclass
from typing import Any

import msgspec
from aiohttp.helpers import parse_mimetype

from router.core.errors import invalid, quote
from router.core.json import to_json
from router.protocols.openai_fields import OPTIONS

FORM = "multipart/form-data"

_MOST_PARTS = 1000  # Starlette's limit too
_MOST_HEAD_BYTES = 4096
_PARAMETER = re.compile(rb';[ \t]*(\w+)\*?=(?:"((?:[^"\\]|\\.)*)"|([^;\s"\\]+))')
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


@dataclass(slots=True)
class Upload:
    filename: bytes  # as it was quoted
    content_type: bytes
    content: memoryview


def read_form(body: bytes, content_type: str) -> dict[str, Any]:
    """A value is text or an Upload, or a list of them where a name is repeated. `stream` and options are as in JSON."""
    boundary = parse_mimetype(content_type).parameters.get("boundary", "").encode(errors="replace")
    parts = (b"\r\n" + body).split(b"\r\n--" + boundary, _MOST_PARTS + 1)
    if not boundary or len(parts) < 2 or not parts[-1].startswith(b"--"):
        raise invalid(f"the form must end with the boundary in its Content-Type, after at most {_MOST_PARTS} parts")
    values: dict[str, list[str | Upload]] = {}
    for name, value in map(_read_part, parts[1:-1]):
        values.setdefault(name, []).append(value)
    return {name: _read_field(name, each) for name, each in values.items()}


def _read_field(name: str, values: list[str | Upload]) -> Any:
    if len(values) > 1:
        if not name.endswith("[]") and any(isinstance(value, str) for value in values):
            raise invalid(f"the form has {quote(name)} more than once; the name of a list ends in []")
        return values
    if not isinstance(value := values[0], str):
        return value
    if name == "stream":
        return _BOOLEANS.get(value.lower(), value)
    try:
        return msgspec.json.decode(value, type=dict[str, Any]) if name in OPTIONS else value
    except (ValueError, RecursionError) as error:
        raise invalid(f"the form's field '{name}' must be a JSON object: {error}") from error


def _read_part(part: bytes) -> tuple[str, str | Upload]:
    end = part.find(b"\r\n\r\n", 0, _MOST_HEAD_BYTES)
    lines = (line.partition(b":") for line in part[: max(0, end)].splitlines())
    headers = {name.lower(): value.strip() for name, _, value in lines}
    found = _PARAMETER.findall(headers.get(b"content-disposition", b""))
    given = {key.lower(): quoted or bare for key, quoted, bare in found}
    if not re.fullmatch(r"[\w.\[\]-]+", name := given.get(b"name", b"").decode(errors="replace")):
        raise invalid(f"each part of a form needs a plain name in its Content-Disposition, not {quote(name)}")
    content = memoryview(part)[end + 4 :]
    if (filename := given.get(b"filename")) is not None:
        # Some parsers take a file that has no name for text.
        return name, Upload(filename or b"file", headers.get(b"content-type", b"application/octet-stream"), content)
    try:
        return name, str(content, "utf-8")
    except UnicodeDecodeError as error:
        raise invalid(f"the form's field {quote(name)} is not UTF-8; a file needs a `filename`") from error


def write_form(fields: dict[str, Any]) -> tuple[bytes, str]:
    """Returns the body and its Content-Type."""
    boundary = secrets.token_hex(16)
    pieces: list[bytes | memoryview] = []
    for name, values in fields.items():
        for value in values if isinstance(values, list) else [values]:
            pieces.append(f'--{boundary}\r\nContent-Disposition: form-data; name="{name}"'.encode())
            if isinstance(value, Upload):
                head = b'; filename="%b"\r\nContent-Type: %b\r\n\r\n' % (value.filename, value.content_type)
                pieces += (head, value.content, b"\r\n")
            else:
                pieces += (b"\r\n\r\n", value.encode() if isinstance(value, str) else to_json(value), b"\r\n")
    return b"".join([*pieces, f"--{boundary}--\r\n".encode()]), f"{FORM}; boundary={boundary}"

"""JSON out, and a client's values into typed fields."""

from typing import TypeVar

import msgspec

from router.core.errors import invalid

T = TypeVar("T")

to_json = msgspec.json.Encoder().encode


def convert(value: object, kind: type[T], what: str) -> T:
    try:
        return msgspec.convert(value, kind, str_keys=True)
    except msgspec.ValidationError as error:
        raise invalid(f"{what} is not valid: {str(error)[:300]}") from error

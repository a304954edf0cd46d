"""One model of a Triton repository, read from a config.pbtxt whose template may be only partly filled in."""

import re
from pathlib import Path
from typing import Any

import msgspec
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from router.core.errors import SetupError, quote

_BLANK = r"\$\{[^}\s]*\}"
# Strings and comments stay. A blank that is a field's value goes with the field; one in a list, with its comma.
_BLANKS = re.compile(
    rf"""(?P<kept>"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|#.*)"""
    rf"|\b\w+\s*:\s*{_BLANK}(?:\s*[,;])?|,\s*{_BLANK}|{_BLANK}(?:\s*,)?"
)


def is_set(value: object) -> bool:
    return value is not None and not (isinstance(value, str) and (not value.strip() or re.search(_BLANK, value)))


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise SetupError(f"{path} cannot be read as UTF-8 text: {error}") from error


class TritonModel:
    def __init__(self, path: Path) -> None:
        self.path, self.name = path, path.parent.name
        text = _BLANKS.sub(lambda found: found["kept"] or "\n" * found[0].count("\n"), read_text(path))
        try:
            self.config: Any = text_format.Parse(text, model_config_pb2.ModelConfig())
        except text_format.ParseError as error:
            raise SetupError(f"{path} is not a Triton model config: {str(error)[:300]}") from error
        values = {key: value.string_value.strip() for key, value in sorted(self.config.parameters.items())}
        self.parameters: dict[str, str] = {key: value for key, value in values.items() if is_set(value)}
        self.used: set[str] = set()
        versions = [folder for folder in path.parent.iterdir() if folder.name.isdecimal()]
        self.newest = max(versions, key=lambda folder: int(folder.name), default=path.parent / "1")

    def take[T](self, key: str, kind: type[T]) -> T | None:
        """A parameter's value, which from now on counts as carried over."""
        self.used.add(key)
        if (text := self.parameters.get(key)) is None:
            return None
        try:
            return msgspec.convert(text, kind, strict=False)
        except msgspec.ValidationError as error:
            wanted = {"int": "a whole number", "float": "a number", "bool": "true or false"}[kind.__name__]
            raise self.error(f"{key} is {quote(text)}, but must be {wanted}") from error

    def error(self, reason: str) -> SetupError:
        return SetupError(f"{self.path}: {reason}")

"""Finds tool calls in an answer, in the form that the model's template taught it."""

import json
import random
import re
import string
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum
from typing import Any, Protocol

import msgspec

Call = dict[str, Any]  # as a streamed delta gives it

_NAME_FIRST = re.compile(r"([\w.-]+)(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?")
_JSON = json.JSONDecoder()


class Style(Enum):
    """Each is the mark that opens a call."""

    HERMES = "<tool_call>"
    MISTRAL = "[TOOL_CALLS]"
    JSON = ""  # the whole answer is calls: Llama 3's way, and our guide's


def style_of(template: str) -> Style | None:
    if Style.MISTRAL.value in template:
        return Style.MISTRAL
    if Style.HERMES.value in template:  # some models fill the same tags with XML
        return None if "<function=" in template or "<arg_key>" in template else Style.HERMES
    return Style.JSON if "ipython" in template and '"parameters"' in template else None


class Reader(Protocol):
    called: bool

    def add(self, text: str, last: bool) -> tuple[str, list[Call]]:
        """What of the answer so far can now be given: content, and calls."""


@dataclass
class NamedCall:
    """A guide makes the answer one function's arguments."""

    name: str
    called: bool = False

    def add(self, text: str, last: bool) -> tuple[str, list[Call]]:
        call = {"index": 0, "function": {"arguments": text}} if self.called else _call(0, self.name, text)
        self.called = True
        return "", [call]


class CallFinder:
    """Text passes until a call opens. The rest is held to the end, where it proves to be calls or only text."""

    def __init__(self, style: Style, names: Collection[str], parallel: bool) -> None:
        self.called = False
        self._style = style
        self._names = names
        self._parallel = parallel
        self._unsure = ""
        self._held: list[str] = []
        self._spoke = False

    def add(self, text: str, last: bool) -> tuple[str, list[Call]]:
        content = ""
        if self._held:
            self._held.append(text)
        else:
            content = self._until_a_call(self._unsure + text)
        if not last:
            return content, []
        rest = self._unsure + "".join(self._held)
        try:
            found, after = self._parse(rest) if self._held else ([], rest)
            calls = [
                _call(index, name, msgspec.json.encode(given).decode()) for index, (name, given) in enumerate(found)
            ]
        except ValueError, RecursionError:
            return content + rest, []
        self.called = bool(calls)
        return content + after, calls if self._parallel else calls[:1]

    def _until_a_call(self, text: str) -> str:
        if mark := self._style.value:
            opens = (at := text.find(mark)) >= 0
            if not opens:
                at = len(text) - next((size for size in range(len(mark), 0, -1) if text.endswith(mark[:size])), 0)
            at = len(text[:at].rstrip())  # space before a call is not content
        else:
            opens = not self._spoke and text.lstrip().startswith(("{", "["))
            at = 0 if opens or not (self._spoke or text.strip()) else len(text)
        self._held, self._unsure = ([text[at:]], "") if opens else ([], text[at:])
        self._spoke |= at > 0
        return text[:at]

    def _parse(self, text: str) -> tuple[list[tuple[str, object]], str]:
        """The calls, and any text among them. Raises ValueError unless every call is whole."""
        calls, content, mark = [], "", self._style.value
        while text.strip():
            before, opened, text = text.partition(mark) if mark else ("", "{", text.lstrip().removeprefix(";"))
            content += before if before.strip() else ""
            if not opened:
                break
            text = text.lstrip()
            named = _NAME_FIRST.match(text) if self._style is Style.MISTRAL else None
            text = text[named.end() :].lstrip() if named else text
            value, end = _JSON.raw_decode(text)
            values = (
                [{"name": named[1], "arguments": value}] if named else value if isinstance(value, list) else [value]
            )
            calls += [self._read(one) for one in values or [None]]
            text = text[end:]
            if self._style is Style.HERMES:
                text = text.lstrip().removeprefix("</tool_call>")
        return calls, content

    def _read(self, call: object) -> tuple[str, object]:
        if isinstance(call, dict) and isinstance(name := call.get("name"), str):
            marked = self._style is not Style.JSON  # with no mark, any JSON answer could have a `name`
            arguments = call.get("arguments", call.get("parameters", {} if marked else None))
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
            if isinstance(arguments, dict) and name.isprintable() and (marked or name in self._names):
                return name, arguments
        raise ValueError("not a call")


def _call(index: int, name: str, arguments: str) -> Call:
    call_id = "".join(random.choices(string.ascii_letters + string.digits, k=9))  # Mistral's templates take no other
    return {"index": index, "id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}

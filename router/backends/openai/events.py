"""Reads a server's event stream just enough to count its tokens and to know how it ended."""

import re
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Struct

from router.backends.base import Attempt
from router.backends.openai.call import RESPONSES, Call, Lost
from router.backends.openai.transcript import Usage
from router.errors import Code, RequestError

DONE = b"data: [DONE]\n\n"

Rewrite = Callable[[bytes], bytes]

_LAST_OF_A_RESPONSE = ("response.completed", "response.incomplete", "response.failed")
_UNAVAILABLE = (502, 503, "unavailable")
_AT_THE_LIMIT = re.compile(rb'"finish_reason":\s*"length"')
_MOST_HELD_BYTES = 1 << 16


class _Delta(Struct, gc=False):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[msgspec.Raw] | None = None


class _Choice(Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None


class _Event(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    error: Any = None
    type: str | None = None  # this and the next: /v1/responses
    delta: str | None = None


class _Whole(Struct, gc=False):
    usage: Usage | None = None


# Only the fields above are built, and the rest is skipped. The event is relayed as the bytes that came.
_decode = msgspec.json.Decoder(_Event).decode


def usage_of(answer: bytes) -> Usage | None:
    try:
        return msgspec.json.decode(answer, type=_Whole).usage
    except ValueError:
        return None


def renaming(theirs: str, ours: str) -> Rewrite | None:
    """A quote inside a JSON string is escaped, so these patterns cannot match generated text."""
    if theirs == ours:
        return None
    old, new = msgspec.json.encode(theirs), b'"model":' + msgspec.json.encode(ours)
    tight, spaced = b'"model":' + old, b'"model": ' + old
    return lambda data: data.replace(tight, new).replace(spaced, new)


class Shortened(Exception):
    """The stream has reached a `max_tokens` that was set lower than the client's."""


class Relay:
    """One attempt's stream."""

    __slots__ = ("_attempt", "_call", "_held", "_part", "_shortened", "_transcript", "done", "flowing", "rewrite")

    def __init__(self, attempt: Attempt, call: Call, rewrite: Rewrite | None, shortened: bool = False) -> None:
        self._attempt = attempt
        self._shortened = shortened
        self._call = call
        self._transcript = call.transcript
        self.rewrite = rewrite
        self._part = b""  # of an event
        self._held = b""  # what came before the first token; while we hold it, the request can still start again
        self.flowing = False
        self.done = False

    def feed(self, data: bytes) -> bool:
        """Returns whether it held more than comments. Raises at an error event."""
        if self._part:
            data, self._part = self._part + data, b""
        if 13 in data:
            data = data.replace(b"\r\n", b"\n")
        events = data.split(b"\n\n")
        if part := events.pop():
            self._part, data = part, data[: -len(part)]
        if self._shortened and _AT_THE_LIMIT.search(data):
            raise Shortened
        transcript, alive = self._transcript, False
        before = transcript.events + transcript.finishes
        for event in events:
            if payload := event[5:] if event[:5] == b"data:" else event.partition(b"\ndata:")[2]:
                alive = True
                if error := self._note(payload):
                    self._fail(error, data[: data.index(event)], event, before)
        if data:
            self._deliver(data, before)
        return alive

    def end(self, clean: bool) -> None:
        """The body is over, with no [DONE]. Raises unless the answer is whole."""
        transcript = self._transcript
        if transcript.finishes < transcript.sequences or not (clean or transcript.usage or not transcript.wants_usage):
            raise Lost("its stream ended before the answer did")
        if not clean and self._call.route != RESPONSES:
            self._attempt.output(DONE, 0)

    def _note(self, payload: bytes) -> Any:
        transcript = self._transcript
        try:
            event = _decode(payload)
        except ValueError:
            if payload.strip() == b"[DONE]":
                self.done = True
            else:
                transcript.events += 1
            transcript.pieces = None
            return None
        for choice in event.choices or ():
            text = choice.text
            if text:
                if transcript.pieces is not None:
                    transcript.pieces.append(text)
            elif delta := choice.delta:
                text = delta.content or delta.reasoning_content or delta.reasoning or (delta.tool_calls and " ") or ""
            if text:
                transcript.events += 1
                transcript.characters += len(text)
            if choice.finish_reason:
                transcript.finishes += 1
        if event.type:
            transcript.events += bool(event.delta)
            transcript.characters += len(event.delta or "")
            transcript.finishes += event.type in _LAST_OF_A_RESPONSE
        if event.usage and transcript.finishes:
            transcript.usage = event.usage
        if not transcript.begun:
            transcript.first_event = payload
        return event.error

    def _deliver(self, data: bytes, before: int) -> None:
        transcript = self._transcript
        if not self.flowing:
            self._held += data
            nothing_new = transcript.events + transcript.finishes == before
            if nothing_new and not self.done and len(self._held) < _MOST_HELD_BYTES:
                return
            data, self._held = self._held, b""
            self.flowing = transcript.begun = True
        if self.rewrite:
            data = self.rewrite(data)
        told = transcript.tokens
        tokens = int(transcript.characters * transcript.tokens_per_character)
        transcript.tokens = tokens = tokens if tokens > transcript.events else transcript.events
        self._attempt.output(data, tokens - told)

    def _fail(self, error: Any, earlier: bytes, event: bytes, before: int) -> None:
        self._deliver(earlier, before)
        code = error.get("code") if isinstance(error, dict) else None
        if code in _UNAVAILABLE:
            raise Lost("it ended its stream as unavailable")
        self._call.ending, self._transcript.pieces = event + b"\n\n", None
        raise RequestError(Code.INTERNAL, "the server ended its stream with an error")

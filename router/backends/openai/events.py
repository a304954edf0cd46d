"""Reads a server's event stream just enough to count its tokens and to know how it ended."""

import re
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Struct

from router.backends.base import Attempt
from router.backends.openai.resume import Continuation
from router.backends.openai.transcript import Transcript, Usage
from router.backends.server import Lost
from router.core.errors import Code, RequestError
from router.core.passthrough import RESPONSES

DONE = b"data: [DONE]\n\n"

Rewrite = Callable[[bytes], bytes]

_LAST_OF_A_RESPONSE = ("response.completed", "response.incomplete", "response.failed")
_UNAVAILABLE = (502, 503, "unavailable")
_SERVER_ERRORS = (500, 504, "internal", None)
_IDS = re.compile(rb'token_ids": ?\[[^\]]*\]')  # a quote inside a JSON string is escaped, so this cannot match text
_MOST_HELD_EVENTS = 64
_A_TOKEN = "call"  # stands for a piece of a tool call, in the count of characters


class ServerError(RequestError):
    """A 500 or its like, which the request itself may have provoked."""


class _Delta(Struct, gc=False):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[msgspec.Raw] | None = None


class _Choice(Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: msgspec.Raw = msgspec.Raw()  # in a completion


class _Usage(Usage, gc=False):
    input_tokens: int | None = None  # this and the next: /v1/responses
    output_tokens: int | None = None


class _Timings(Struct, gc=False):
    cache_n: int = 0
    prompt_n: int = 0
    predicted_n: int = 0


class _Whole(Struct, gc=False):
    usage: _Usage | None = None
    timings: _Timings | None = None  # llama.cpp's
    response: "_Whole | None" = None

    def counts(self) -> Usage | None:
        if usage := self.usage:
            return Usage(usage.prompt_tokens or usage.input_tokens, usage.completion_tokens or usage.output_tokens)
        if timings := self.timings:
            return Usage(timings.cache_n + timings.prompt_n, timings.predicted_n)
        return self.response.counts() if self.response else None


class _Event(_Whole, gc=False):
    choices: list[_Choice] | None = None
    prompt_token_ids: msgspec.Raw = msgspec.Raw()  # in a chat
    error: Any = None
    type: str | None = None  # this and the next: /v1/responses
    delta: str | None = None


# Only the fields above are built, and the rest is skipped. The event is relayed as the bytes that came.
_decode = msgspec.json.Decoder(_Event).decode


def usage_of(answer: bytes) -> Usage | None:
    try:
        return msgspec.json.decode(answer, type=_Whole).counts()
    except ValueError:
        return None


def _renaming(theirs: str, ours: str) -> Rewrite | None:
    """A quote inside a JSON string is escaped, so these patterns cannot match generated text."""
    if theirs == ours:
        return None
    old, new = msgspec.json.encode(theirs), b'"model":' + msgspec.json.encode(ours)
    tight, spaced = b'"model":' + old, b'"model": ' + old
    return lambda data: data.replace(tight, new).replace(spaced, new)


class Relay:
    """One attempt's stream."""

    __slots__ = (
        *("_attempt", "_call", "_continuation", "_held", "_hides_usage", "_part", "_transcript"),
        *("done", "flowing", "hides_ids", "rename"),
    )

    def __init__(
        self, attempt: Attempt, transcript: Transcript, fields: dict[str, Any], rest: Continuation | None
    ) -> None:
        """`fields` are those that the server gets."""
        self._attempt = attempt
        self._call = call = transcript.call
        self._transcript = transcript
        self._continuation = rest
        self.hides_ids = fields.get("return_token_ids") != call.fields.get("return_token_ids")
        self._hides_usage = fields.get("stream_options") != call.fields.get("stream_options")
        self.rename = _renaming(fields.get("model", call.model), call.model)
        self._part = b""  # of an event
        # Events with no text wait for one that has some. Until the first token, that lets the request start again,
        # and after it, a resumed answer can take back the tokens of a half-made character.
        self._held: list[bytes] = []
        self.flowing = False
        self.done = False

    @property
    def stopped(self) -> bool:
        return bool(self._continuation and self._continuation.stopped)

    def feed(self, data: bytes) -> bool:
        """Returns whether it held more than comments. Raises at an error event."""
        if self._part:
            data = self._part + data
        if 13 in data:
            data = data.replace(b"\r\n", b"\n")
        events = data.split(b"\n\n")
        self._part = events.pop()
        if self._continuation:
            events = self._continuation.rewrite(events)
        transcript, held, ready, alive = self._transcript, self._held, 0, False
        try:
            for event in events:
                if payload := event[5:] if event[:5] == b"data:" else event.partition(b"\ndata:")[2]:
                    alive = True
                    if (urgent := self._note(event, payload)) is None:
                        continue
                elif not (urgent := self.flowing and len(held) == ready) and event[:1] == b":":
                    transcript.pinged = True
                    self._call.reader.put(event + b"\n\n")  # a keep-alive ping must not wait with the held events
                    continue
                held.append(event)
                if urgent or len(held) - ready > _MOST_HELD_EVENTS:
                    ready, transcript.sent_ids = len(held), len(transcript.ids)
                    self.flowing = transcript.begun = True
        finally:
            if ready:
                self._held, held[ready:] = held[ready:], (b"",)
                self._deliver(b"\n\n".join(held))
        return alive

    def end(self, clean: bool) -> None:
        """The body is over, with no [DONE]. Raises unless the answer is whole."""
        transcript = self._transcript
        if transcript.finishes < self._call.answers or not (clean or transcript.usage or not transcript.wants_usage):
            raise Lost("its stream ended before the answer did")
        if not clean and self._call.route != RESPONSES:
            self._attempt.output(DONE, 0)

    def _note(self, whole: bytes, payload: bytes) -> bool | None:
        """Returns whether the client must get the event at once, or None if it is not for the client."""
        transcript = self._transcript
        try:
            event = _decode(payload)
        except ValueError:
            self.done = payload.strip() == b"[DONE]"
            transcript.events += not self.done
            transcript.resumable = False
            return True
        if event.error:
            self._fail(event.error, whole)
        if not transcript.begun:
            self._note_start(event, payload)
        urgent = False
        for choice in event.choices or ():
            if choice.finish_reason == "abort":
                raise Lost("it aborted the request")
            text, ids = choice.text, choice.token_ids
            if delta := choice.delta:
                text = delta.content
                if parsed := delta.reasoning_content or delta.reasoning or (delta.tool_calls and _A_TOKEN):
                    text, transcript.resumable = parsed, False  # the state of the server's parser is not in the ids
            if ids:
                transcript.ids += ids
                urgent |= not transcript.resumable  # trtllm-serve gives ids in place of text
            if text:
                urgent = True
                transcript.events += 1
                transcript.characters += len(text)
                if not (ids and transcript.prompt_ids):
                    transcript.resumable = False
                elif transcript.resumable:
                    transcript.pieces.append(text)
                    if len(ids) == 1:  # a server gives no text for a token that ends within a character
                        transcript.whole_ids = len(transcript.ids)
            if choice.finish_reason:
                urgent = True
                transcript.finishes += 1
        if event.type:
            urgent = bool(event.delta) or event.type in _LAST_OF_A_RESPONSE
            transcript.events += bool(event.delta)
            transcript.characters += len(event.delta or "")
            transcript.finishes += event.type in _LAST_OF_A_RESPONSE
        if transcript.finishes:
            transcript.usage = event.counts() or transcript.usage
            return None if self._hides_usage and event.usage and not event.choices else True
        return urgent or (self.flowing and not transcript.resumable)

    def _note_start(self, event: _Event, payload: bytes) -> None:
        transcript = self._transcript
        transcript.first_event = payload
        for holder in (event, *(event.choices or ())):
            if transcript.resumable and (ids := bytes(holder.prompt_token_ids))[:1] == b"[":
                transcript.prompt_ids = ids
                self._attempt.count_prompt(ids.count(b",") + 1)

    def _deliver(self, data: bytes) -> None:
        transcript = self._transcript
        if self.hides_ids:
            data = _IDS.sub(b'token_ids":null', data)  # as vLLM has it when it is not asked
        if self.rename:
            data = self.rename(data)
        told = transcript.tokens
        tokens = transcript.sent_ids or int(transcript.characters * transcript.tokens_per_character)
        transcript.tokens = tokens = tokens if tokens > transcript.events else transcript.events
        self._attempt.output(data, tokens - told)

    def _fail(self, error: Any, event: bytes) -> None:
        code = error.get("code") if isinstance(error, dict) else None
        if code in _UNAVAILABLE:
            raise Lost("it ended its stream as unavailable")
        self._call.ending = event + b"\n\n"
        kind = ServerError if code in _SERVER_ERRORS else RequestError
        raise kind(Code.INTERNAL, "the server ended its stream with an error")

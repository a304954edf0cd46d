"""Reads a server's event stream just enough to count its tokens and to know how it ended."""

import re
from collections.abc import Callable
from typing import Any

import msgspec

from router.backends.base import Attempt
from router.backends.openai.resume import Continuation
from router.backends.openai.transcript import Transcript
from router.core.errors import Lost, RequestError
from router.core.passthrough import RESPONSES
from router.protocols.openai_events import TEXT_KEYS, Choice, Event, Usage, decode_event, texts_in, usage_of
from router.protocols.statuses import code_of

DONE = b"data: [DONE]\n\n"

Rewrite = Callable[[bytes], bytes]

_LAST_OF_A_RESPONSE = ("response.completed", "response.incomplete", "response.failed")
_UNAVAILABLE = (502, 503, "unavailable")
_SERVER_ERRORS = (500, 504, "internal", None)
_IDS = re.compile(rb'token_ids": ?\[[^\]]*\]')  # a quote inside a JSON string is escaped, so this cannot match text
_MOST_HELD_EVENTS = 64
# An event of one text and its ids, in three parts: before the text, between it and the ids, and after them.
_FORM = re.compile(rb'(.*"(?:text|content|reasoning\w*)": ?)"(?:[^"\\]|\\.)+"(.*"token_ids": ?\[)[^]]+(\].*\n\n)')
_decode_text = msgspec.json.Decoder(str).decode


class ServerError(RequestError):
    """A 500 or its like, which the request itself may have provoked."""


def _renaming(theirs: str, ours: str) -> Rewrite | None:
    """A quote inside a JSON string is escaped, so these patterns cannot match generated text."""
    if theirs == ours:
        return None
    old, new = msgspec.json.encode(theirs), b'"model":' + msgspec.json.encode(ours)
    tight, spaced = b'"model":' + old, b'"model": ' + old
    return lambda data: data.replace(tight, new).replace(spaced, new)


def _text(quoted: bytes) -> str:
    try:
        return _decode_text(quoted)
    except ValueError:
        return ""


class Relay:
    """One attempt's stream."""

    __slots__ = (
        *("_attempt", "_call", "_form", "_held", "_hides_usage", "_part", "_transcript"),
        *("done", "flowing", "hides_ids", "rename", "rest"),
    )

    def __init__(
        self, attempt: Attempt, transcript: Transcript, fields: dict[str, Any], rest: Continuation | None
    ) -> None:
        """`fields` are those that the server gets."""
        self._attempt = attempt
        self._call = call = transcript.call
        self._transcript = transcript
        self.rest = rest
        self.hides_ids = fields.get("return_token_ids") != call.fields.get("return_token_ids")
        self._hides_usage = fields.get("stream_options") != call.fields.get("stream_options")
        self.rename = _renaming(fields.get("model", call.model), call.model)
        self._part = b""  # of an event
        # Events with no text wait for one that has some. Until the first token, that lets the request start again,
        # and after it, a resumed answer can take back the tokens of a half-made character.
        self._held: list[bytes] = []
        self._form: tuple[bytes, bytes, bytes, bytes, str] | None = None  # see `_learn_form`
        self.flowing = False
        self.done = False

    def usage_of(self, answer: bytes) -> Usage | None:
        return usage_of(answer)

    def feed(self, data: bytes) -> bool:
        """Returns whether it held more than comments. Raises at an error event."""
        transcript = self._transcript
        if self._form and not (self._part or self._held):
            before, between, after, shown, kind = self._form
            quoted, _, token = data[len(before) : -len(after)].rpartition(between)
            if token.isdigit() and data.startswith(before) and data.endswith(after) and (text := _text(quoted)):
                transcript.ids.append(int(token))
                transcript.sent_ids = transcript.tokens = transcript.sent_ids + 1
                transcript.characters += len(text)
                transcript.pieces.append((transcript.sent_ids, kind, text))
                self._attempt.output(shown % quoted if self.hides_ids else self._shown(data), 1)
                return True
        if self._part:
            data = self._part + data
        if 13 in data:
            data = data.replace(b"\r\n", b"\n")
        events = data.split(b"\n\n")
        self._part = events.pop()
        if self.rest:
            events = self.rest.rewrite(events)
        held, ready, alive = self._held, 0, False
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
            event = decode_event(payload)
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
            urgent |= self._note_choice(choice, whole)
        if event.type:
            urgent = bool(event.delta) or event.type in _LAST_OF_A_RESPONSE
            transcript.events += bool(event.delta)
            transcript.characters += len(event.delta or "")
            transcript.finishes += event.type in _LAST_OF_A_RESPONSE
        if transcript.finishes:
            self._note_counts(event)
            return None if self._hides_usage and event.usage and not event.choices else True
        return urgent or (self.flowing and not transcript.resumable)

    def _note_counts(self, event: Event) -> None:
        """llama.cpp counts each of several answers apart, as it ends. Other servers give totals."""
        counts, before = event.counts(), self._transcript.usage
        if counts and before and event.timings and self._call.answers > 1:
            if not (event.usage or any(choice.finish_reason for choice in event.choices or ())):
                return
            counts.completion_tokens = (counts.completion_tokens or 0) + (before.completion_tokens or 0)
        self._transcript.usage = counts or before

    def _note_choice(self, choice: Choice, event: bytes) -> bool:
        if choice.finish_reason == "abort":
            raise Lost("it aborted the request")
        transcript, ids = self._transcript, choice.token_ids or ()
        texts = texts_in(choice.delta or {"text": choice.text})
        if ids:
            transcript.ids += ids
        if choice.finish_reason:
            transcript.finishes += 1
        if transcript.resumable and (texts or ids) and not (ids and transcript.prompt_ids):
            transcript.resumable = False
        transcript.events += bool(texts)
        for kind, text, _, _ in texts:
            transcript.characters += len(text)
            if transcript.resumable:
                transcript.pieces.append((len(transcript.ids), kind, text))
                transcript.parsed |= kind not in ("content", "text")
        if len(ids) != 1 or len(texts) != 1:  # a server gives no text for a special token, or for part of a character
            transcript.plain_from = transcript.characters
        elif transcript.resumable and transcript.begun and not (self._form and self._form[-1] == kind):
            self._learn_form(event + b"\n\n", kind)
        return bool(texts or choice.finish_reason or (ids and not transcript.resumable))  # trtllm-serve: ids or text

    def _learn_form(self, event: bytes, kind: str) -> None:
        """Most events differ from the one before only in their text and their id, so `feed` need not decode them."""
        if kind in TEXT_KEYS and not self.rest and (parts := _FORM.fullmatch(event)):
            before, between, after = parts.groups()
            shown = self._shown(before).replace(b"%", b"%%") + b"%b" + self._shown(between + after).replace(b"%", b"%%")
            self._form = before, between, after, shown, kind

    def _note_start(self, event: Event, payload: bytes) -> None:
        transcript = self._transcript
        transcript.first_event = payload
        for holder in (event, *(event.choices or ())):
            if transcript.resumable and (ids := bytes(holder.prompt_token_ids))[:1] == b"[":
                transcript.prompt_ids = ids
                self._attempt.count_prompt(ids.count(b",") + 1)

    def _shown(self, data: bytes) -> bytes:
        if self.hides_ids:
            data = _IDS.sub(b'token_ids":null', data)  # as vLLM has it when it is not asked
        return self.rename(data) if self.rename else data

    def _deliver(self, data: bytes) -> None:
        transcript = self._transcript
        told = transcript.tokens
        tokens = transcript.sent_ids or int(transcript.characters * transcript.tokens_per_character)
        transcript.tokens = tokens = tokens if tokens > transcript.events else transcript.events
        self._attempt.output(self._shown(data), tokens - told)

    def _fail(self, error: Any, event: bytes) -> None:
        code = error.get("code") if isinstance(error, dict) else None
        if code in _UNAVAILABLE:
            raise Lost("it ended its stream as unavailable")
        self._call.ending = event + b"\n\n"
        kind = ServerError if code in _SERVER_ERRORS else RequestError
        raise kind(code_of(code), "the server ended its stream with an error")

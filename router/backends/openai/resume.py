"""Continues a streamed completion, after a pause or on another server, so that the client sees one answer."""

from typing import Any

import msgspec

from router.backends.openai.call import COMPLETIONS, Call, Lost
from router.backends.openai.connection import Connection
from router.backends.openai.events import DONE, usage_of
from router.errors import Code, RequestError

_LEAST_UNCOUNTED = 64


class CannotContinue(RequestError):
    def __init__(self, why: str) -> None:
        super().__init__(Code.UNAVAILABLE, f"the answer was interrupted, and the server that was to go on {why}")


class Continuation:
    """We have no tokenizer, and an event may hold several tokens, so the server is asked to count them."""

    def __init__(self, call: Call, fields: dict[str, Any]) -> None:
        if call.transcript.pieces is None:
            raise CannotContinue("sent an event that cannot be read")
        self._call = call
        self._first = msgspec.json.decode(call.transcript.first_event)
        self._original = fields
        self._text = "".join(call.transcript.pieces)
        self.made = call.transcript.events  # the least that it can be
        self.fields = fields | {"prompt": fields["prompt"] + self._text}

    def uncounted(self) -> dict[str, Any] | None:
        """A request for the tokens that are surely left, since none is under a byte. Its end may cut a stop string."""
        left = self._original["max_tokens"] - len(self._text.encode())
        return self.fields | {"max_tokens": left} if left >= _LEAST_UNCOUNTED and not self.fields.get("stop") else None

    async def count(self, connection: Connection) -> None:
        # One after the other, so that with a prefix cache these and the request itself share one prefill.
        await self.count_prompt(connection)
        self._note_length(await self._length(connection, self.fields))
        self.fields["max_tokens"] = self._original["max_tokens"] - self.made

    async def count_prompt(self, connection: Connection) -> None:
        transcript = self._call.transcript
        transcript.prompt_tokens = transcript.prompt_tokens or await self._length(connection, self._original)

    def rewrite(self, events: bytes) -> bytes:
        return b"".join(self._rewrite(event) + b"\n\n" for event in events.split(b"\n\n")[:-1])

    def last_events(self) -> bytes:
        """For an answer that was cut just as it reached max_tokens."""
        choice = {"index": 0, "text": "", "logprobs": None, "finish_reason": "length"}
        events: list[dict[str, Any]] = [{"choices": [choice], "usage": None}]
        if self._call.transcript.wants_usage:
            events.append({"choices": [], "usage": {"completion_tokens": self.fields["max_tokens"]}})
        return b"".join(b"data: %b\n\n" % msgspec.json.encode(self._first | event) for event in events) + DONE

    async def _length(self, connection: Connection, fields: dict[str, Any]) -> int:
        probe = {name: value for name, value in fields.items() if name != "stream_options"}
        status, body = await connection.fetch(
            COMPLETIONS, probe | {"stream": False, "max_tokens": 1}, self._call.headers
        )
        if status in (429, 502, 503):
            raise Lost(f"it answered {status}", suspect=status != 429)
        if status != 200 or not (usage := usage_of(body)) or usage.prompt_tokens is None:
            raise CannotContinue(f"did not count the tokens so far (status {status})")
        return usage.prompt_tokens

    def _note_length(self, tokens: int) -> None:
        """Of the prompt and the text so far."""
        self.made = max(self.made, tokens - self._call.transcript.prompt_tokens)

    def _rewrite(self, event: bytes) -> bytes:
        try:
            body = msgspec.json.decode(event.removeprefix(b"data:"), type=dict[str, Any])
        except ValueError:
            return event
        body |= {name: self._first[name] for name in ("id", "created") if name in self._first}
        body["model"] = self._call.model
        if isinstance(usage := body.get("usage"), dict):
            self._note_length(usage.get("prompt_tokens") or 0)
            made = (usage.get("completion_tokens") or 0) + self.made
            prompt = self._call.transcript.prompt_tokens
            body["usage"] = {"prompt_tokens": prompt, "completion_tokens": made, "total_tokens": prompt + made}
        return b"data: " + msgspec.json.encode(body)

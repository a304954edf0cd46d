"""Goes on with a stream from its token ids, after a pause or on another server, so that the client sees one answer."""

from typing import Any

import msgspec

from router.backends.openai.connection import Connection
from router.backends.openai.transcript import Transcript
from router.backends.server import Lost
from router.core.errors import Code, RequestError
from router.core.passthrough import CHAT
from router.model.detokenizer import StopStrings

Json = dict[str, Any]

_PART_OF_A_CHARACTER = "\ufffd"
_CONTEXT_TOKENS = 8  # a token's text can depend on those before it


class CannotContinue(RequestError):
    def __init__(self, why: str) -> None:
        super().__init__(Code.UNAVAILABLE, f"the answer was interrupted, and cannot be continued exactly: {why}")


class Continuation:
    """The rest of an answer. The router applies its stop strings, since one may have begun before the cut."""

    def __init__(self, transcript: Transcript, fields: Json) -> None:
        self._call = call = transcript.call
        self._transcript = transcript
        self._fields = fields
        self._chat = call.route == CHAT
        first = msgspec.json.decode(transcript.first_event)
        self._head = {name: first[name] for name in ("id", "object", "created", "model") if name in first}
        self._head["model"] = call.model
        self._prompt: list[int] = msgspec.json.decode(transcript.prompt_ids)
        self._stops = StopStrings(transcript.stops, keep=False)
        self.stopped = False  # by a stop string
        self._made = 0  # tokens of the answer, with those from before the cut
        self._offset = 0  # of the first new token, in characters
        self._echoed = False  # the server has shown that it took the ids
        self._aligned = True  # the ids are known to end with a whole character

    async def request(self, connection: Connection) -> Json:
        transcript = self._transcript
        if transcript.stops or transcript.whole_ids < len(transcript.ids):
            await self._align(connection)
        self._made, self._offset = len(transcript.ids), transcript.characters + len(self._stops.held)
        fields = {name: value for name, value in self._fields.items() if name != "stop"}
        for name in ("max_tokens", "max_completion_tokens"):
            if fields.get(name) is not None:
                fields[name] = max(1, fields[name] - self._made)  # where both are given, only one is the limit
        ids = self._prompt + transcript.ids
        fields |= {"kv_transfer_params": {"prompt_token_ids": ids}} if self._chat else {"prompt": ids}
        return fields | {"return_token_ids": True}

    def rewrite(self, events: list[bytes]) -> list[bytes]:
        """Makes the new server's events follow on from the old one's."""
        rewritten = []
        for event in events:
            try:
                body = msgspec.json.decode(event.removeprefix(b"data:"), type=Json)
            except ValueError:
                body = {}
            if "choices" not in body:
                rewritten.append(event)
            elif self._follow_on(body):
                rewritten.append(_event(body | self._head))
                if self.stopped:
                    usage = [_event(self._head | {"choices": [], "usage": self._usage()})]
                    return [*rewritten, *(usage if self._transcript.wants_usage else ()), b"data: [DONE]"]
        return rewritten

    async def _align(self, connection: Connection) -> None:
        """Takes back the ids of a half-made character, and finds the text that was held back for a stop string.

        Given a prompt that ends in mid-character, vLLM sends the whole prompt as the start of its answer.
        """
        transcript, context = self._transcript, self._prompt[-_CONTEXT_TOKENS:]
        ids = transcript.ids
        text = await self._detokenize(connection, context + ids)
        while text and text.endswith(_PART_OF_A_CHARACTER) and len(ids) > transcript.whole_ids:
            if transcript.shows_tokens:
                raise CannotContinue("it was cut within a character")
            ids.pop()
            transcript.sent_ids = len(ids)
            text = await self._detokenize(connection, context + ids)
        self._aligned = text is not None
        if transcript.stops:
            sent = (await self._detokenize(connection, context) or "") + "".join(transcript.pieces)
            if text is None or not text.startswith(sent):
                raise CannotContinue("the text that was held back for its stop strings is not known")
            self._stops.held = text[len(sent) :]

    async def _detokenize(self, connection: Connection, ids: list[int]) -> str | None:
        body = {"model": self._fields["model"], "tokens": ids}
        status, answer = await connection.fetch("/detokenize", body, self._call.headers)
        if status in (429, 500, 502, 503):
            raise Lost(f"it answered /detokenize with {status}", suspect=False)
        return str(msgspec.json.decode(answer)["prompt"]) if status == 200 else None

    def _follow_on(self, body: Json) -> bool:
        """Changes an event in place, and returns whether the client should get it."""
        choice = body["choices"][0] if body["choices"] else {}
        if not self._echoed:
            holder = body if self._chat else choice
            if holder.get("prompt_token_ids") != self._prompt + self._transcript.ids:
                raise CannotContinue("the server did not take its token ids")
            self._echoed, holder["prompt_token_ids"] = True, None
        self._made += len(choice.get("token_ids") or ())
        if body.get("usage"):
            body["usage"] = self._usage()
        if not choice:
            return True
        content, key = (choice["delta"], "content") if self._chat else (choice, "text")
        content.pop("role", None)
        if text := content.get(key) or "":
            self._check_first(text)
        if self._transcript.stops and (text or choice.get("finish_reason")):
            content[key], stop = self._stops.add(text)
            if stop:
                self.stopped = True
                choice |= {"finish_reason": "stop", "stop_reason": stop}
            elif choice.get("finish_reason"):
                content[key] += self._stops.held
        if offsets := (choice.get("logprobs") or {}).get("text_offset"):
            offsets[:] = [offset + self._offset for offset in offsets]
        return bool(text or choice.get("token_ids") or choice.get("finish_reason"))

    def _check_first(self, text: str) -> None:
        """Where the server has no /detokenize, only its first text shows a cut within a character."""
        if not self._aligned and not text.isascii():
            if _PART_OF_A_CHARACTER in text or "".join(self._transcript.pieces) in text:
                raise CannotContinue("it was cut within a character")
        self._aligned = True

    def _usage(self) -> Json:
        prompt = len(self._prompt)
        return {"prompt_tokens": prompt, "completion_tokens": self._made, "total_tokens": prompt + self._made}


def _event(body: Json) -> bytes:
    return b"data: " + msgspec.json.encode(body)

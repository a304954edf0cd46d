"""Goes on with a stream from its token ids, after a pause or on another server, so that the client sees one answer."""

import re
from collections import defaultdict
from typing import Any, cast

import msgspec

from router.backends.openai.transcript import LANDMARK_CHARACTERS, Transcript
from router.core.errors import Code, Lost, RequestError
from router.core.passthrough import CHAT
from router.model.detokenizer import StopStrings
from router.protocols.openai_events import texts_in, usage_json
from router.transport.http_client import Connection

Json = dict[str, Any]

_PART_OF_A_CHARACTER = "\ufffd"
_DIFFERS = "the next server did not repeat what had been sent"
_END_OF_A_SPECIAL_TOKEN = re.compile(r"[>\]]")  # /detokenize spells those out, though streams leave them out
_CONTEXT_TOKENS = 8  # a token's text can depend on those before it


class CannotContinue(RequestError):
    def __init__(self, why: str) -> None:
        super().__init__(Code.UNAVAILABLE, f"the answer was interrupted, and cannot be continued exactly: {why}")


class Continuation:
    """The rest of an answer, from a server that is given its first `start` ids as part of the prompt.

    The server must make the other ids again, with the text that the client already has for them. That also proves that
    its parsers are in the right state. Nothing reaches the client until it has, so another start can still be tried.
    """

    def __init__(self, transcript: Transcript, fields: Json, start: int) -> None:
        self._call = call = transcript.call
        self._transcript = transcript
        self._fields = fields
        self._chat = call.route == CHAT
        first = msgspec.json.decode(transcript.first_event)
        self._head = {name: first[name] for name in ("id", "object", "created", "model") if name in first}
        self._head["model"] = call.model
        self._prompt: list[int] = msgspec.json.decode(transcript.prompt_ids)
        self._start = self._made = start  # the second counts the answer's tokens, with those from before the cut
        self._ids_to_repeat = transcript.ids[start:]
        self._text_to_repeat: dict[str, str] = defaultdict(str)  # by kind
        for end, kind, text in transcript.pieces:
            if end > start:
                self._text_to_repeat[kind] += text
        # With nothing to repeat, a parser shows its state by giving the first new token as the same kind of text.
        unproven = transcript.parsed and start and not self._text_to_repeat
        self._next_kind = transcript.pieces[-1][1] if unproven else ""
        # The router applies the stop strings, since one may have begun before the cut.
        self._stops = StopStrings(transcript.stops, keep=False) if start and transcript.stops else None
        self.stopped = False  # by one of them
        self._offset = transcript.characters - sum(map(len, self._text_to_repeat.values()))  # of the first token made
        self._echoed = False  # the server has shown that it took the ids
        self._aligned = True  # the ids are known to end with a whole character

    async def request(self, connection: Connection) -> Json:
        transcript, fields = self._transcript, self._fields | {"return_token_ids": True}
        if not self._start:
            return fields
        if self._next_kind:
            text = await self._detokenize(connection, transcript.ids[: self._start]) or ""
            if not text.endswith(transcript.latest_text):
                raise CannotContinue("the server's parser had held some of its text back")
        elif not transcript.parsed and (self._chat or self._stops or transcript.plain_from == transcript.characters):
            await self._align(connection)
        fields = {name: value for name, value in fields.items() if name not in ("stop", "min_tokens")}
        for name in ("max_tokens", "max_completion_tokens"):
            if fields.get(name) is not None:
                fields[name] = max(1, fields[name] - self._start)  # where both are given, only one is the limit
        ids = self._prompt + transcript.ids[: self._start]
        return fields | ({"kv_transfer_params": {"prompt_token_ids": ids}} if self._chat else {"prompt": ids})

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
        """Takes back the ids of a half-made character, and finds the text that the server was holding back.

        Given a prompt that ends in mid-character, vLLM sends the whole prompt as the start of its answer.
        """
        transcript, ids = self._transcript, self._transcript.ids
        fewest = transcript.pieces[-2][0] if len(transcript.pieces) > 1 else 0
        while (text := await self._detokenize(connection, ids)) and text[-1] == _PART_OF_A_CHARACTER:
            if transcript.shows_tokens or len(ids) <= fewest + 1:
                raise CannotContinue("it was cut within a character")
            ids.pop()
            self._start = self._made = transcript.sent_ids = len(ids)
            transcript.pieces[-1:] = [(len(ids), kind, piece) for _, kind, piece in transcript.pieces[-1:]]
        self._aligned = text is not None
        if self._stops:
            self._stops.held = self._held_back(text or "", await self._detokenize(connection, []) or "")
            self._offset += len(self._stops.held)
        elif text and self._chat and transcript.pieces:  # even with no tools, a parser holds the "<" of a possible tag
            _, found, held = text.rpartition(transcript.latest_text)
            if found and held and not _END_OF_A_SPECIAL_TOKEN.search(held):
                self._stops = StopStrings([], keep=False)
                self._stops.held = held

    def _held_back(self, text: str, context: str) -> str:
        """The end of `text`, which the client has not been sent in case it begins a stop string."""
        transcript, most = self._transcript, max(map(len, self._transcript.stops)) - 1
        sent = context + transcript.text
        held = text[len(sent) :]
        as_expected = len(held) == most or any(stop.startswith(held) for stop in transcript.stops)  # vLLM; a router
        if text.startswith(sent) and (as_expected or not _END_OF_A_SPECIAL_TOKEN.search(held)):
            return held
        # The answer has special tokens, so look for the last of its text that is known to have none.
        plain = transcript.characters - transcript.plain_from - most
        ends = [end for end in range(max(0, len(text) - most), len(text) + 1) if text.endswith(sent[-plain:], 0, end)]
        if plain < LANDMARK_CHARACTERS or len(ends) != 1:
            raise CannotContinue("the text that was held back for its stop strings is not known")
        return text[ends[0] :]

    async def _detokenize(self, connection: Connection, ids: list[int]) -> str | None:
        """The text of `ids`, after the last of the prompt's."""
        body = {"model": self._fields["model"], "tokens": self._prompt[-_CONTEXT_TOKENS:] + ids}
        status, answer = await connection.fetch("/detokenize", body, self._call.headers)
        if status in (429, 500, 502, 503):
            raise Lost(f"it answered /detokenize with {status}", suspect=False)
        decoded = msgspec.json.decode(answer) if status == 200 else {}
        return cast(str | None, decoded.get("prompt", decoded.get("text")))  # vLLM's name, and SGLang's

    def _follow_on(self, body: Json) -> bool:
        """Changes an event in place, and returns whether the client should get it."""
        choice = body["choices"][0] if body["choices"] else {}
        if not self._echoed:
            holder = body if self._chat else choice
            if holder.get("prompt_token_ids") != self._prompt + self._transcript.ids[: self._start]:
                raise CannotContinue("the server did not take its token ids")
            self._echoed, holder["prompt_token_ids"] = True, None
        self._made += len(choice.get("token_ids") or ())
        if body.get("usage") and self._start:
            body["usage"] = self._usage()
        if not choice:
            return True
        content, key = (choice["delta"], "content") if self._chat else (choice, "text")
        content.pop("role", None)
        if not self._drop_repeated(choice, content):
            return False
        if text := content.get(key) or "":
            self._check_first(text)
        if self._stops and (text or choice.get("finish_reason")):
            content[key], stop = self._stops.add(text)
            if stop:
                self.stopped = True
                choice |= {"finish_reason": "stop", "stop_reason": stop}
            elif choice.get("finish_reason"):
                content[key] += self._stops.held
        if offsets := (choice.get("logprobs") or {}).get("text_offset"):
            offsets[:] = [offset + self._offset if offset >= 0 else offset for offset in offsets]
        return True

    def _drop_repeated(self, choice: Json, content: Json) -> bool:
        """Takes what the client already has out of a choice, and returns whether anything is left."""
        ids, due = choice.get("token_ids") or [], self._text_to_repeat
        if repeated := min(len(ids), len(self._ids_to_repeat)):
            ids, self._ids_to_repeat = _past_common_start(ids, self._ids_to_repeat)
            choice["token_ids"] = ids
            for entries in (choice.get("logprobs") or {}).values():
                del (entries or [])[:repeated]
        for kind, text, holder, key in texts_in(content):
            if kind in due:
                holder[key], due[kind] = _past_common_start(text, due[kind])
        for call in content.get("tool_calls") or ():
            if f"name {call.get('index')}" in due:  # the client has its name, and knows it by the first server's id
                call.pop("id", None)
                call.pop("type", None)
                call["function"] = {key: text for key, text in (call.get("function") or {}).items() if text}
        kinds = [kind for kind, *_ in texts_in(content)]
        if not (ids or kinds or choice.get("finish_reason")):
            return False
        if self._ids_to_repeat or any(due.values()):
            raise CannotContinue(_DIFFERS)
        if self._next_kind and self._next_kind not in kinds and (kinds or not choice.get("finish_reason")):
            raise CannotContinue("the server's parser may not go on where it was")
        self._next_kind = ""
        return True

    def _check_first(self, text: str) -> None:
        """Where the server has no /detokenize, only its first text shows a cut within a character."""
        if not self._aligned and not text.isascii():
            if _PART_OF_A_CHARACTER in text or self._transcript.text in text:
                raise CannotContinue("it was cut within a character")
        self._aligned = True

    def _usage(self) -> Json:
        return usage_json(len(self._prompt), self._made)


def _past_common_start(new: Any, old: Any) -> tuple[Any, Any]:
    size = min(len(new), len(old))
    if new[:size] != old[:size]:
        raise CannotContinue(_DIFFERS)
    return new[size:], old[size:]


def _event(body: Json) -> bytes:
    return b"data: " + msgspec.json.encode(body)

"""Answers in OpenAI's wire format, whole or as events."""

import random
import time
from dataclasses import dataclass
from typing import Any, ClassVar

from router.api.openai.fields import Fields
from router.chat.tool_calls import Reader
from router.core.errors import RequestError
from router.core.json import to_json
from router.core.messages import Delta
from router.protocols.openai_events import usage_json
from router.transport.outbox import Outbox, Template
from router.transport.web import event, event_template

_DONE = b"data: [DONE]\n\n"
_LEAST_LOGPROB = -9999.0  # JSON has no infinity

Json = dict[str, Any]


@dataclass(slots=True)
class Choice:
    echo: str = ""
    reader: Reader | None = None
    prompt_ids: list[int] | None = None  # set if the client wants token ids
    begun: bool = False
    offset: int = 0  # of the next token, in characters


class Reply:
    """A `Format` for `Answers`."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    piece_object: ClassVar[str]

    def __init__(self, fields: Fields, model: str, prompt_tokens: int, choices: list[Choice]) -> None:
        self.outbox = Outbox()
        self.worker = ""  # the first to answer
        self._choices = choices
        self._head = {
            "id": f"{self.id_prefix}-{random.getrandbits(128):032x}",
            "object": self.piece_object if fields.stream else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        self._prompt_tokens = prompt_tokens
        self._made_tokens = 0
        self._ends_with_usage = fields.stream_options.include_usage
        self._always_usage = fields.stream_options.continuous_usage_stats

    def piece(self, index: int, delta: Delta, worker: str, last: bool, unseen: int) -> tuple[bytes, Template | None]:
        self._made_tokens += unseen + len(delta.tokens)
        choice = self._choices[index]
        self.worker = self.worker or worker
        data = self._event([self._choice(index, delta, streamed=True)])
        choice.begun = True
        if last and self._ends_with_usage:
            data += event(self._head | {"choices": [], "usage": self._usage()})
        if delta.finish or delta.logprobs is not None or choice.reader or choice.prompt_ids or self._always_usage:
            return data + _DONE if last else data, None
        return data, event_template(self._event([_choice(index, self._only_text(""), None)]))

    def whole(self, answers: list[Delta], worker: str) -> bytes:
        self.worker, self._made_tokens = worker, sum(len(answer.tokens) for answer in answers)
        choices = [self._choice(index, answer, streamed=False) for index, answer in enumerate(answers)]
        return to_json(self._body(choices) | {"usage": self._usage()})

    def end(self, error: RequestError | None) -> None:
        self.outbox.close(error)

    def _content(self, choice: Choice, delta: Delta, streamed: bool) -> Json:
        raise NotImplementedError

    def _only_text(self, text: str) -> Json:
        raise NotImplementedError

    def _choice(self, index: int, delta: Delta, streamed: bool) -> Json:
        choice = self._choices[index]
        content = self._content(choice, delta, streamed)
        called = delta.finish == "stop" and choice.reader and choice.reader.called
        if choice.prompt_ids:
            content["token_ids"] = delta.tokens
            if not choice.begun:
                content["prompt_token_ids"] = choice.prompt_ids
        return _choice(index, content, "tool_calls" if called else delta.finish)

    def _event(self, choices: list[Json]) -> bytes:
        usage = {"usage": self._usage()} if self._always_usage else {"usage": None} if self._ends_with_usage else {}
        return event(self._body(choices) | usage)

    def _body(self, choices: list[Json]) -> Json:
        return self._head | {"choices": choices}

    def _usage(self) -> Json:
        return usage_json(self._prompt_tokens, self._made_tokens)


class CompletionReply(Reply):
    id_prefix, whole_object, piece_object = "cmpl", "text_completion", "text_completion"

    def _only_text(self, text: str) -> Json:
        return {"text": text}

    def _content(self, choice: Choice, delta: Delta, streamed: bool) -> Json:
        content = self._only_text(delta.text if choice.begun else choice.echo + delta.text)
        if (entries := delta.logprobs) is not None:
            offsets = []
            for entry in entries:
                offsets.append(choice.offset)
                choice.offset += len(entry.token)
            # The chosen token is always among the top ones. Where two have one text, the likelier stands.
            tops = [{e.token: e.logprob} | dict(reversed(e.alternatives)) for e in entries]
            content["logprobs"] = {
                "tokens": [entry.token for entry in entries],
                "token_logprobs": [max(entry.logprob, _LEAST_LOGPROB) for entry in entries],
                "top_logprobs": [{token: max(p, _LEAST_LOGPROB) for token, p in top.items()} for top in tops],
                "text_offset": offsets,
            }
        return content


class ChatReply(Reply):
    id_prefix, whole_object, piece_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _only_text(self, text: str) -> Json:
        return {"delta": {"content": text}}

    def _body(self, choices: list[Json]) -> Json:
        """vLLM gives a chat's prompt beside its choices, and not in each."""
        prompts = [choice.pop("prompt_token_ids") for choice in choices if "prompt_token_ids" in choice]
        return super()._body(choices) | ({"prompt_token_ids": prompts[0]} if prompts else {})

    def _content(self, choice: Choice, delta: Delta, streamed: bool) -> Json:
        text, calls = choice.reader.add(delta.text, bool(delta.finish)) if choice.reader else (delta.text, [])
        message: Json = {} if choice.begun else {"role": "assistant"}
        message["content"] = text if text or not calls else None
        if calls:
            message["tool_calls"] = calls
            for call in () if streamed else calls:
                del call["index"]
        content = {"delta" if streamed else "message": message}
        if delta.logprobs is not None:
            entries = [
                _logprob(entry.token, entry.logprob) | {"top_logprobs": [_logprob(*top) for top in entry.alternatives]}
                for entry in delta.logprobs
            ]
            content["logprobs"] = {"content": entries}
        return content


def _choice(index: int, content: Json, finish: str | None) -> Json:
    return {"index": index, "logprobs": None} | content | {"finish_reason": finish}


def _logprob(token: str, logprob: float) -> Json:
    known = "\ufffd" not in token  # a token that is part of a character has lost its bytes
    return {"token": token, "logprob": max(logprob, _LEAST_LOGPROB), "bytes": list(token.encode()) if known else None}

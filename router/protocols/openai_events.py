"""The parts of an OpenAI server's answers that the router reads. Decoding builds these, and skips the rest."""

from typing import Any, TypedDict

import msgspec
from msgspec import Struct

TEXT_KEYS = ("content", "text", "reasoning", "reasoning_content")


class Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None


class _Function(TypedDict, total=False):
    name: str | None
    arguments: str | None


class _Call(TypedDict, total=False):
    index: int
    function: _Function | None


class _Delta(TypedDict, total=False):
    content: str | None
    reasoning: str | None
    reasoning_content: str | None
    tool_calls: list[_Call] | None


class Choice(Struct, gc=False):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None
    token_ids: list[int] | None = None
    prompt_token_ids: msgspec.Raw = msgspec.Raw()  # in a completion


class _Details(Struct, gc=False):
    cached_tokens: int | None = None


class _Usage(Usage, gc=False):
    prompt_tokens_details: _Details | None = None
    input_tokens: int | None = None  # this and the next: /v1/responses
    output_tokens: int | None = None


class _Timings(Struct, gc=False):
    cache_n: int = 0
    prompt_n: int = 0
    predicted_n: int = 0


class _Whole(Struct, gc=False):
    usage: _Usage | None = None
    timings: _Timings | None = None  # llama.cpp's
    response: _Whole | None = None

    def counts(self) -> Usage | None:
        if usage := self.usage:
            prompt, made = usage.prompt_tokens or usage.input_tokens, usage.completion_tokens or usage.output_tokens
            return Usage(prompt, made, details.cached_tokens if (details := usage.prompt_tokens_details) else None)
        if timings := self.timings:
            return Usage(timings.cache_n + timings.prompt_n, timings.predicted_n, timings.cache_n)
        return self.response.counts() if self.response else None


class Event(_Whole, gc=False):
    choices: list[Choice] | None = None
    prompt_token_ids: msgspec.Raw = msgspec.Raw()  # in a chat
    error: Any = None
    type: str | None = None  # this and the next: /v1/responses
    delta: str | None = None


decode_event = msgspec.json.Decoder(Event).decode


def usage_json(prompt_tokens: int, made_tokens: int) -> dict[str, int]:
    total = prompt_tokens + made_tokens
    return {"prompt_tokens": prompt_tokens, "completion_tokens": made_tokens, "total_tokens": total}


def usage_of(answer: bytes) -> Usage | None:
    try:
        return msgspec.json.decode(answer, type=_Whole).counts()
    except ValueError:
        return None


def texts_in(delta: Any) -> list[tuple[str, str, dict[str, str], str]]:
    """Each text in a chat's delta or a completion's choice: its kind, the text, and the object and key that hold it."""
    found = []
    for key, value in delta.items():
        if value and key in TEXT_KEYS:
            found.append((key, value, delta, key))
        elif value and key == "tool_calls":
            for call in value:
                function = call.get("function") or {}
                found += [(f"{k} {call.get('index')}", text, function, k) for k, text in function.items() if text]
    return found

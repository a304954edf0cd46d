"""Reads a call's size from its JSON. The body is unchecked: the server judges it."""

from collections.abc import Iterator
from typing import Any

from router.api.admit import Size
from router.core.json import to_json
from router.core.passthrough import CHAT, COMPLETIONS, RESPONSES

_UNSTATED_MAX_TOKENS = 1024
_MEDIA_CHARACTERS = 2048  # an image counts as about 500 tokens, whatever its size in bytes


def size_of(route: str, body: dict[str, Any], size_bytes: int) -> Size:
    size = Size(_prompts(route, body), max_tokens=1, cached=False, size_bytes=size_bytes, route=route)
    if route in (COMPLETIONS, CHAT, RESPONSES):
        stated = _count(body, "max_completion_tokens", "max_tokens", "max_output_tokens", "n_predict")
        size.max_tokens, size.rows, size.cached = stated or _UNSTATED_MAX_TOKENS, len(size.prompts), True
    size.sequences = max(answers_of(body, size), _count(body, "best_of"))
    size.watched = bool(body.get("stream"))
    return size


def answers_of(body: dict[str, Any], size: Size) -> int:
    return size.rows * (_count(body, "n") or 1)


def _count(body: dict[str, Any], *names: str) -> int:
    return next((value for name in names if type(value := body.get(name)) is int and value > 0), 0)


def _prompts(route: str, body: dict[str, Any]) -> list[str | list[int]]:
    if route == RESPONSES or "messages" in body:
        tools = to_json(body["tools"]).decode() if body.get("tools") else ""
        return [tools + "".join(_texts([body.get("instructions"), body.get("messages") or body.get("input")]))]
    given = body.get("prompt") or body.get("input") or body.get("documents") or ""
    prompts = given if isinstance(given, list) and not isinstance(given[0], int) else [given]
    return [prompt if isinstance(prompt, str) or _is_tokens(prompt) else "" for prompt in prompts]


def _is_tokens(prompt: object) -> bool:
    return isinstance(prompt, list) and set(map(type, prompt)) == {int} and min(prompt) >= 0 and max(prompt) < 2**32


def _texts(conversation: list[Any]) -> Iterator[str]:
    """In reading order, so that a conversation's next turn starts with the same text."""
    left = conversation[::-1]
    while left:
        if isinstance(part := left.pop(), str):
            yield part
        elif isinstance(part, list):
            left += reversed(part)
        elif isinstance(part, dict) and "role" in part:
            left += (to_json(calls).decode() if (calls := part.get("tool_calls")) else "", part.get("content"))
            left.append(part["role"])
        elif isinstance(part, dict):
            text = part.get("text")
            yield text if isinstance(text, str) else str(hash(to_json(part))).ljust(_MEDIA_CHARACTERS)

"""Reads a call's size from its JSON. The body is unchecked: the server judges it."""

from collections.abc import Iterator
from typing import Any

from router.api.admit import Size
from router.core.json import to_json
from router.protocols.openai_fields import LIMITS, PROMPTS
from router.protocols.openai_routes import GENERATING, MEDIA, METHODS

_UNSTATED_MAX_TOKENS = 1024
_MEDIA_CHARACTERS = 2048  # an image counts as about 500 tokens, whatever its size in bytes


def size_of(route: str, body: dict[str, Any]) -> Size:
    if route in MEDIA or route not in METHODS:
        return Size()  # its text says nothing of its work
    size = Size(_prompts(route, body), max_tokens=1, cached=False, route=route)
    if route in GENERATING:
        stated = _count(body, *LIMITS) or _count(body.get("sampling_params"), *LIMITS)
        size.max_tokens, size.rows, size.cached = stated or _UNSTATED_MAX_TOKENS, len(size.prompts), True
    size.sequences = max(answers_of(body, size), _count(body, "best_of"))
    size.watched = bool(body.get("stream"))
    return size


def answers_of(body: dict[str, Any], size: Size) -> int:
    return size.rows * (_count(body, "n") or 1)


def _count(options: Any, *names: str) -> int:
    for value in filter(None, map(options.get, names)) if isinstance(options, dict) else ():
        if type(value) is int and value > 0:
            return value
    return 0


def _prompts(route: str, body: dict[str, Any]) -> list[str | list[int]]:
    if route.endswith("/responses") or "messages" in body:
        tools = to_json(body["tools"]).decode() if body.get("tools") else ""
        system = body.get("instructions") or body.get("system")
        return [tools + "".join(_texts([system, body.get("messages") or body.get("input")]))]
    given: Any = next(filter(None, map(body.get, PROMPTS)), "")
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

"""Estimates a call's size for the scheduler, with no tokenizer. The body is unchecked: the server judges it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from router.api.web import to_json
from router.backends.openai.call import CHAT, COMPLETIONS, RESPONSES
from router.scheduling.prefixes import CHARACTERS_PER_TOKEN

_UNSTATED_MAX_TOKENS = 1024
_MOST_TOKENS, _MOST_SEQUENCES = 1 << 17, 1024  # so that an absurd request goes on to be refused, and does not wait
_MEDIA_CHARACTERS = 2048  # an image counts as about 500 tokens, whatever its size in bytes
_MEMORY = 0.98
_SHORT_CHARACTERS = 256


@dataclass(slots=True)
class Ratio:
    """Tokens to a character, over the latest requests.

    A short text is mostly the chat template's tokens, so it tells what is added to every text, and not the ratio.
    """

    tokens: float = 256.0
    characters: float = 256.0 * CHARACTERS_PER_TOKEN
    added_tokens: float = 0.0

    @property
    def value(self) -> float:
        return self.tokens / self.characters

    def learn(self, characters: int, tokens: int) -> None:
        if characters >= _SHORT_CHARACTERS:
            self.tokens = _MEMORY * self.tokens + max(tokens - self.added_tokens, tokens / 2)
            self.characters = _MEMORY * self.characters + characters
        elif characters:
            self.added_tokens += (1 - _MEMORY) * (max(0, tokens - characters * self.value) - self.added_tokens)


@dataclass(slots=True)
class Ratios:
    prompt: dict[str, Ratio] = field(default_factory=lambda: defaultdict(Ratio))  # by route
    answer: Ratio = field(default_factory=Ratio)


class Size:
    def __init__(self, route: str, body: dict[str, Any], ratio: Ratio) -> None:
        generates = route in (COMPLETIONS, CHAT, RESPONSES)
        prompts = _prompts(route, body)
        self.characters = sum(len(prompt) for prompt in prompts if isinstance(prompt, str))
        tokens = self.characters * ratio.value + sum(len(prompt) for prompt in prompts if isinstance(prompt, list))
        tokens += ratio.added_tokens if self.characters else 0
        batch = len(prompts) if generates else 1
        self.prefix = prompts[0] if generates else ""
        self.prompt_tokens = max(1, round(tokens / batch))
        self.answers = batch * (_count(body, "n") or 1)
        self.sequences = min(_MOST_SEQUENCES, max(self.answers, _count(body, "best_of")))
        stated = _count(body, "max_completion_tokens", "max_tokens", "max_output_tokens", "n_predict")
        self.max_tokens = min(_MOST_TOKENS, stated or _UNSTATED_MAX_TOKENS) if generates else 1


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

"""Estimates how many tokens a text has, where there is no tokenizer to ask."""

from dataclasses import dataclass

CHARACTERS_PER_TOKEN = 4  # until something has been learnt

_MEMORY = 0.98
_SHORT_CHARACTERS = 256


@dataclass(slots=True)
class TokenRatio:
    """Tokens to a character, over the latest requests.

    A short text is mostly the chat template's tokens, so it tells what is added to every text, and not the ratio.
    """

    tokens: float = 256.0
    characters: float = 256.0 * CHARACTERS_PER_TOKEN
    added_tokens: float = 0.0

    @property
    def value(self) -> float:
        return self.tokens / self.characters

    def estimate(self, characters: int) -> float:
        return characters * self.value + self.added_tokens

    def learn(self, characters: int, tokens: int) -> None:
        if characters >= _SHORT_CHARACTERS:
            self.tokens = _MEMORY * self.tokens + max(tokens - self.added_tokens, tokens / 2)
            self.characters = _MEMORY * self.characters + characters
        elif characters:
            self.added_tokens += (1 - _MEMORY) * (max(0, tokens - characters * self.value) - self.added_tokens)

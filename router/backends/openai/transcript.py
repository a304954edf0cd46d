"""What a client has been sent of a stream, and whether another server could soundly go on from there."""

from dataclasses import dataclass
from typing import Any

from msgspec import Struct

# A list of the harmless, since any field that we do not know may be a guide or a penalty.
_CARRIED_OVER = {
    *("model", "prompt", "max_tokens", "stream", "stream_options", "user", "priority", "cache_salt", "lora"),
    *("temperature", "top_p", "top_k", "min_p", "logit_bias", "stop", "stop_token_ids", "ignore_eos"),
}
_NEUTRAL = {
    "n": 1,
    "best_of": 1,
    "repetition_penalty": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "min_tokens": 0,
    "echo": False,
    "use_beam_search": False,
}
_MOST_STOP_CHARACTERS = 4096


class Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


@dataclass(slots=True)
class Transcript:
    fields: dict[str, Any]
    sequences: int
    tokens_per_character: float
    pieces: list[str] | None  # the text so far; None where it cannot be continued
    first_event: bytes = b""
    begun: bool = False
    events: int = 0  # with text, so each has a token at least
    characters: int = 0
    tokens: int = 0  # as told to the scheduler
    finishes: int = 0
    usage: Usage | None = None
    prompt_tokens: int = 0  # by a server's count, once the answer has had to be continued

    @property
    def wants_usage(self) -> bool:
        options = self.fields.get("stream_options")
        return isinstance(options, dict) and bool(options.get("include_usage"))

    def can_continue(self) -> bool:
        fields = self.fields
        if self.pieces is None or self.finishes:
            return False
        # Servers differ in their default for max_tokens, so what is left of it would be a guess.
        if not isinstance(fields.get("prompt"), str) or type(fields.get("max_tokens")) is not int:
            return False
        if any(value not in (None, _NEUTRAL.get(name)) for name, value in fields.items() if name not in _CARRIED_OVER):
            return False
        return not (fields.get("stop") and _may_span_the_cut(fields["stop"], "".join(self.pieces)))


def _may_span_the_cut(stop: object, text: str) -> bool:
    """A server looks for stop strings in its own answer only, not in the prompt."""
    words = [str(word) for word in (stop if isinstance(stop, list) else [stop])]
    if sum(map(len, words)) > _MOST_STOP_CHARACTERS:
        return True
    return any(text.endswith(word[:size]) for word in words for size in range(1, len(word)))

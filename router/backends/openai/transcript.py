"""What a client has been sent of a stream, and whether a server could go on from there exactly."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct

from router.core.passthrough import CHAT, COMPLETIONS, OpenAiCall

# A list of the harmless, since any field that we do not know may be a guide or a penalty.
_CARRIED_OVER = {
    *("model", "prompt", "messages", "max_tokens", "max_completion_tokens", "stream", "stream_options", "lora"),
    *("user", "metadata", "store", "priority", "cache_salt", "prompt_cache_key", "safety_identifier"),
    *("temperature", "top_p", "top_k", "min_p", "logit_bias", "repetition_penalty"),
    *("stop", "stop_token_ids", "ignore_eos", "logprobs", "top_logprobs", "return_token_ids"),
    *("chat_template_kwargs", "add_generation_prompt", "continue_final_message", "add_special_tokens"),
}
_NEUTRAL = {
    "n": 1,
    "best_of": 1,
    "presence_penalty": 0,
    "frequency_penalty": 0,
    "min_tokens": 0,
    "echo": False,
    "use_beam_search": False,
    "skip_special_tokens": True,
    "include_stop_str_in_output": False,
    "response_format": {"type": "text"},
    "tools": [],
    "tool_choice": "none",
}
_MOST_STOP_CHARACTERS = 4096  # the router matches them in a resumed answer, on its event loop


class Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


@dataclass(slots=True)
class Transcript:
    """The progress of a call to OpenAI servers."""

    call: OpenAiCall
    resumable: bool = field(init=False)  # its request allows it, and so does everything in the stream so far
    takes_ids: Callable[[], bool] = lambda: True  # whether its server is known to go on from token ids
    tokens_per_character: float = 0.0  # for a server that gives no counts until the end
    failed_once: bool = False  # a server that seemed sound has answered it with an error of its own
    pinged: bool = False  # the client has a stream's status and headers, though none of the answer
    first_event: bytes = b""
    prompt_ids: bytes = b""  # as JSON, since few are ever needed
    ids: list[int] = field(default_factory=list)
    sent_ids: int = 0  # the rest are of events that are held back
    whole_ids: int = 0  # this many are known to end with a whole character
    pieces: list[str] = field(default_factory=list)  # of the text, while it is resumable
    begun: bool = False
    events: int = 0  # with text, so each has a token at least
    characters: int = 0
    tokens: int = 0  # as told to the scheduler
    finishes: int = 0
    usage: Usage | None = None

    def __post_init__(self) -> None:
        call = self.call
        self.resumable = call.route in (COMPLETIONS, CHAT) and call.answers == 1 and is_resumable(call.fields)

    @property
    def wants_usage(self) -> bool:
        options = self.call.fields.get("stream_options")
        return isinstance(options, dict) and bool(options.get("include_usage"))

    @property
    def shows_tokens(self) -> bool:
        """Whether the client would see it if a token were made twice."""
        logprobs = self.call.fields.get("logprobs")
        return (logprobs is not None and logprobs is not False) or bool(self.call.fields.get("return_token_ids"))

    @property
    def stops(self) -> list[str]:
        stop = self.call.fields.get("stop") or []
        return [str(word) for word in (stop if isinstance(stop, list) else [stop]) if word]

    def can_resume(self) -> bool:
        return not self.begun or self._can_go_on()

    def _can_go_on(self) -> bool:
        return self.resumable and not self.finishes and sum(map(len, self.stops)) <= _MOST_STOP_CHARACTERS

    def can_pause(self) -> bool:
        """A resume after a failure is worth a try, but one after a pause must be sure to work."""
        if not (self._can_go_on() and self.takes_ids()) or self.call.fields.get("stop"):
            return False
        return self.whole_ids == self.sent_ids or not self.shows_tokens


def is_resumable(fields: dict[str, Any]) -> bool:
    """Whether a server would go on in the same way if the tokens made so far were part of the prompt."""
    if not fields.get("stream"):
        return False
    for name in fields.keys() - _CARRIED_OVER:
        if fields[name] not in (None, _NEUTRAL.get(name)) and not (name == "seed" and fields.get("temperature") == 0):
            return False
    limits = {type(fields.get(name)) for name in ("max_tokens", "max_completion_tokens")}
    if limits - {int, type(None)}:
        return False
    if not isinstance(messages := fields.get("messages"), list):
        return type(fields.get("max_tokens")) is int  # what is left of a server's default would be a guess
    contents = [message.get("content") for message in messages if isinstance(message, dict)]
    parts = [part for content in contents if isinstance(content, list) for part in content]
    return all(isinstance(part, dict) and part.get("type") == "text" for part in parts)  # ids do not hold an image

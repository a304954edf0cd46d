"""What a client has been sent of a stream, and whether a server could go on from there exactly."""

from collections.abc import Callable
from dataclasses import dataclass, field

from router.core.passthrough import CHAT, COMPLETIONS, OpenAiCall
from router.protocols.openai_events import TEXT_KEYS, Usage
from router.protocols.openai_requests import is_extendable, is_repeatable

_MOST_STOP_CHARACTERS = 4096  # the router matches them in a resumed answer, on its event loop
_TRIES = 3  # from each start, since a sampled answer may repeat its last tokens one time and not another
LANDMARK_CHARACTERS = 8  # enough to find the end of the text that was sent, in the text of its ids

Piece = tuple[int, str, str]  # how many ids had come with it, its kind, and its text


@dataclass(slots=True)
class Transcript:
    """The progress of a call to OpenAI servers."""

    call: OpenAiCall
    resumable: bool = field(init=False)  # its request allows it, and so does everything in the stream so far
    extendable: bool = field(init=False)  # the ids made so far can be given as part of the prompt
    parsed: bool = field(init=False)  # its text passes through a parser, which may hold some back or depend on the past
    takes_ids: Callable[[], bool] = lambda: True  # whether its server is known to go on from token ids
    tokens_per_character: float = 0.0  # for a server that gives no counts until the end
    failed_once: bool = False  # a server that seemed sound has answered it with an error of its own
    pinged: bool = False  # the client has a stream's status and headers, though none of the answer
    first_event: bytes = b""
    prompt_ids: bytes = b""  # as JSON, since few are ever needed
    ids: list[int] = field(default_factory=list)
    sent_ids: int = 0  # the rest are of events that are held back
    pieces: list[Piece] = field(default_factory=list)  # while it is resumable
    begun: bool = False
    events: int = 0  # with text, so each has a token at least
    characters: int = 0
    plain_from: int = 0  # since this character, each token has had an event of its own, with text
    tokens: int = 0  # as told to the scheduler
    finishes: int = 0
    usage: Usage | None = None

    def __post_init__(self) -> None:
        self.read_fields()

    def read_fields(self) -> None:
        call, fields = self.call, self.call.fields
        one_stream = call.route in (COMPLETIONS, CHAT) and call.answers == 1 and bool(fields.get("stream"))
        self.extendable = one_stream and is_extendable(fields) and sum(map(len, self.stops)) <= _MOST_STOP_CHARACTERS
        self.resumable = self.extendable or (one_stream and is_repeatable(fields))
        self.parsed = bool(fields.get("tools"))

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

    @property
    def text(self) -> str:
        return "".join(text for _, _, text in self.pieces)

    @property
    def latest_text(self) -> str:
        return "".join(text for _, kind, text in self.pieces[-4:] if kind == self.pieces[-1][1])

    def can_resume(self) -> bool:
        return not self.begun or (self.resumable and not self.finishes)

    def can_pause(self) -> bool:
        """A resume after a failure is worth a try, but one after a pause must be sure to work."""
        if self.parsed or self.finishes or not (self.resumable and self.extendable and self.takes_ids()):
            return False
        needed = max(map(len, self.stops)) + LANDMARK_CHARACTERS if self.stops else int(self.shows_tokens)
        return not self.begun or self.characters - self.plain_from >= needed

    def starts(self) -> list[int]:
        """How many of the answer's ids to give the next server, best first. It must make the others again."""
        if not (self.begun and self.extendable) or (self.parsed and self.stops):
            return [0]
        replay = [0] * is_repeatable(self.call.fields)
        if not self.parsed:
            return [self.sent_ids, *replay]
        if not self.shows_tokens:  # the client knows nothing of ids whose text the parser still held
            self.sent_ids = self.pieces[-1][0] if self.pieces else 0
        # A parser never reads calls in the prompt, so it must see them all again.
        first_call = next((end for end, kind, _ in self.pieces if kind not in TEXT_KEYS), self.sent_ids + 1)
        ends = sorted({0, *(end for end, _, _ in self.pieces if end < first_call)}, reverse=True)
        return ends[:3] * _TRIES + replay

"""Turns an answer's tokens into pieces of text that join to exactly what one decode would give."""

from router.model.tokenizer import Tokenizer

_PART_OF_A_CHARACTER = "\ufffd"
_MOST_CONTEXT_TOKENS = 8
_MOST_UNREAD_TOKENS = 64  # past this the bytes are invalid, not incomplete


class Detokenizer:
    """Decodes each token after the one before it, since alone it can lose a space or be part of a character."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], skip_special_tokens: bool) -> None:
        self._decode = tokenizer.decode
        self._skip = skip_special_tokens
        self._read: list[int] = []
        self._read_length = 0
        self._unread: list[int] = []
        for count in range(1, _MOST_CONTEXT_TOKENS + 1):
            text = self._decode(prompt[-count:], self._skip)
            if text and _PART_OF_A_CHARACTER not in text:
                self._read, self._read_length = prompt[-count:], len(text)
                break

    def add(self, tokens: list[int]) -> str:
        self._unread += tokens
        text = self.rest()
        if not text or text[-1] == _PART_OF_A_CHARACTER:
            if len(tokens) > 1:  # all but their last few may be readable
                del self._unread[-len(tokens) :]
                return "".join(self.add([token]) for token in tokens)
            if len(self._unread) < _MOST_UNREAD_TOKENS:
                return ""
        if text:
            self._read = self._unread
            self._read_length = len(self._decode(self._read, self._skip))
        self._unread = []
        return text

    def rest(self) -> str:
        """What is still held back."""
        return self._decode(self._read + self._unread, self._skip)[self._read_length :] if self._unread else ""


class StopStrings:
    """Holds back text that may be the start of a stop string, until it is clear whether it is."""

    def __init__(self, stops: list[str], keep: bool) -> None:
        self._stops = stops
        self._initials = {stop[0] for stop in stops}
        self._keep = keep
        self.held = ""

    def add(self, piece: str) -> tuple[str, str | None]:
        """Return the text to deliver, and the stop string that ended it, if one did."""
        text, self.held = self.held + piece, ""
        if found := [(at + len(stop), at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            end, start, stop = min(found)
            return text[: end if self._keep else start], stop
        for at, character in enumerate(text):
            if character in self._initials and any(stop.startswith(text[at:]) for stop in self._stops):
                self.held = text[at:]
                return text[:at], None
        return text, None

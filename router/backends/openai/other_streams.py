"""Streams in other formats than OpenAI's. Each piece goes to the client as it comes, so none can be resumed."""

import re
from contextlib import suppress
from typing import Any

import msgspec

from router.backends.openai.events import Relay
from router.core.errors import Lost
from router.protocols.openai_events import Usage
from router.protocols.openai_fields import OUTPUT_COUNTS, PROMPT_COUNTS
from router.protocols.openai_routes import MARKED_STREAMS

# A quote inside a JSON string is escaped, so these cannot match generated text.
_COUNT = re.compile(rb'"(\w{1,30}_(?:tokens|evaluated|predicted|count|n))": ?(\d{1,9})')
_LAST = re.compile(rb'^ ?\[DONE\]|"type": ?"(message_stop|response\.(completed|incomplete|failed))"')
_ABORTED = re.compile(rb'"finish_reason": ?("abort"|\{"type": ?"abort"(?!.*"status_code": ?4))')  # 4xx: a refusal


class OtherRelay(Relay):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.opaque = False  # it has no events
        self._counts: dict[bytes, bytes] = {}
        self._latest = b""

    def usage_of(self, answer: bytes) -> Usage:
        """With what earlier pieces of the answer have told."""
        self._counts.update(_COUNT.findall(answer))
        return Usage(self._count(PROMPT_COUNTS), self._count(OUTPUT_COUNTS))

    def _count(self, ways: tuple[tuple[str, ...], ...]) -> int | None:
        return next(filter(None, (sum(int(self._counts.get(name.encode(), 0)) for name in way) for way in ways)), None)

    def feed(self, data: bytes) -> bool:
        if not self.opaque:
            return super().feed(data)
        self._latest, self.flowing, self._transcript.begun = data, True, True
        self._attempt.output(data, 0)
        return True

    def end(self, clean: bool) -> None:
        if self._call.route in MARKED_STREAMS and not self.opaque:
            whole = bool(_LAST.search(self._latest))
        else:  # llama.cpp's events say whether more are to come
            whole = clean and (self.opaque or (self.flowing and b'"stop":false' not in self._latest))
        if not whole:
            raise Lost("its stream ended before the answer did")
        self._transcript.usage = self.usage_of(self._latest)

    def _note(self, whole: bytes, payload: bytes) -> bool:
        if b'"error"' in payload:
            with suppress(ValueError):
                if error := msgspec.json.decode(payload, type=dict[str, Any]).get("error"):
                    self._fail(error, whole)
        if _ABORTED.search(payload):
            raise Lost("it aborted the request")
        self._counts.update(_COUNT.findall(payload))
        self._latest = payload
        self._transcript.events += 1
        return True

"""The answers that one call asked for, on their way to its client."""

from collections.abc import Callable
from typing import Protocol

from router.core.errors import RequestError
from router.core.messages import Delta
from router.core.request import Request
from router.dispatch.live import LiveRequest
from router.dispatch.pool import Pool
from router.transport.outbox import Outbox, Template

_NO_TEMPLATE: tuple[Callable[[bytes], bytes] | None, Callable[[str], bytes]] = None, str.encode


class Format(Protocol):
    """An API's wire format. `index` counts the call's requests."""

    def piece(self, index: int, delta: Delta, worker: str, last: bool, unseen: int) -> tuple[bytes, Template | None]:
        """Made only when the connection can take it. `last` is true once, for the call's last piece.

        A template makes this worker's further pieces but the last, where only their text differs. `unseen` counts
        the tokens of those since the last call.
        """

    def whole(self, answers: list[Delta], worker: str) -> bytes:
        """In place of pieces, for a call that has one response."""

    def end(self, error: RequestError | None) -> None:
        """Every message is in the outbox, though perhaps not made yet."""


class Answers:
    __slots__ = ("_running", "_tracks", "form", "outbox", "share", "unwritten", "whole")

    def __init__(self, pool: Pool, requests: list[Request], outbox: Outbox, form: Format, whole: bool) -> None:
        """Submits the requests: all of them, or, if it raises, none."""
        self.outbox = outbox
        self.form = form
        self.whole = whole
        self.share = pool.config.share_messages
        self.unwritten = self._running = len(requests)
        self._tracks: list[_Track] = []
        try:
            for index, request in enumerate(requests):
                self._tracks.append(_Track(self, index, pool, request))
        except RequestError:
            self.cancel()
            raise

    def cancel(self) -> None:
        """The client is gone, or has had all."""
        tracks, self._tracks = self._tracks, []  # leaves no cycle to collect
        for track in tracks:
            track.live.cancel()

    def stop(self) -> None:
        """End each answer where it is."""
        for track in self._tracks:
            if track.live.ended_s is None:
                track.live.cancel()
                last = track.live.held or Delta(0, [], "")
                last.finish = "cancelled"
                track.output(last, track.live.workers[-1] if track.live.workers else "")
                track.end(None)

    def track_ended(self, error: RequestError | None) -> None:
        self._running -= 1
        if error:
            self.cancel()
        elif self._running:
            return
        elif self.whole:
            self.outbox.put(self.form.whole([track.pending[0] for track in self._tracks], self._tracks[0].worker))
        self.form.end(error)


class _Track:
    __slots__ = ("_answers", "_escape", "_index", "_outbox", "_unseen", "_wrap", "live", "pending", "worker")

    def __init__(self, answers: Answers, index: int, pool: Pool, request: Request) -> None:
        self._answers = answers
        self._index = index
        # Most of a token's cost is in cache misses, so all that it needs is kept here.
        self._outbox = answers.outbox
        self._wrap, self._escape = _NO_TEMPLATE
        self._unseen = 0
        self.pending: list[Delta] = []
        self.worker = ""
        self.live: LiveRequest = pool.submit(request, self)

    def output(self, delta: Delta, worker: str) -> None:
        if worker is not self.worker:
            self.worker, self._wrap = worker, None
        elif self._wrap and self._outbox.direct and not delta.finish:
            self._unseen += len(delta.tokens)
            return self._outbox.put(self._wrap(self._escape(delta.text)))
        answers = self._answers
        if self.pending and answers.share:
            self.pending[-1].absorb(delta)
        else:
            self.pending.append(delta)
            if not answers.whole:
                answers.outbox.put(self._make)

    def end(self, error: RequestError | None) -> None:
        self._answers.track_ended(error)

    def _make(self) -> bytes:
        answers, delta = self._answers, self.pending.pop(0)
        if delta.finish:
            answers.unwritten -= 1
        elif self._wrap:
            self._unseen += len(delta.tokens)
            return self._wrap(self._escape(delta.text))
        piece, template = answers.form.piece(self._index, delta, self.worker, not answers.unwritten, self._unseen)
        (self._wrap, self._escape), self._unseen = template or _NO_TEMPLATE, 0
        return piece

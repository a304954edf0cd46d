"""The answers that one call asked our own workers for, on their way to its client."""

from collections.abc import Callable
from typing import Protocol, cast

from router.api.outlet import Outlet, Template
from router.dispatch.flight import Flight
from router.dispatch.pool import Pool
from router.errors import RequestError
from router.messages import Delta
from router.request import Generation, Request

_NO_TEMPLATE: tuple[Callable[[bytes], bytes] | None, Callable[[str], bytes]] = None, str.encode


class Format(Protocol):
    """An API's wire format. `index` counts the call's requests."""

    def piece(self, index: int, delta: Delta, worker: str, last: bool) -> tuple[bytes, Template | None]:
        """Made only when the connection can take it. `last` is true once, for the call's last piece.

        A template makes this worker's further pieces but the last, where only their text differs.
        """

    def count(self, tokens: int) -> None:
        """Those in pieces that a template made."""

    def whole(self, answers: list[Delta], worker: str) -> bytes:
        """In place of pieces, for a call that has one response."""

    def end(self, error: RequestError | None) -> None:
        """Every message is in the outlet, though perhaps not made yet."""


class Answers:
    __slots__ = ("_running", "_tracks", "form", "outlet", "share", "unwritten", "whole")

    def __init__(self, pool: Pool, requests: list[Request], outlet: Outlet, form: Format, whole: bool) -> None:
        """Submits the requests: all of them, or, if it raises, none."""
        self.outlet = outlet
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
            track.flight.cancel()

    def stop(self) -> None:
        """End each answer where it is."""
        for track in self._tracks:
            if track.flight.ended_s is None:
                track.flight.cancel()
                last = cast(Generation, track.flight.request.body).held or Delta(0, [], "")
                last.finish = "cancelled"
                track.output(last, track.flight.workers[-1] if track.flight.workers else "")
                track.end(None)

    def track_ended(self, error: RequestError | None) -> None:
        self._running -= 1
        if error:
            self.cancel()
        elif self._running:
            return
        elif self.whole:
            self.outlet.put(self.form.whole([track.pending[0] for track in self._tracks], self._tracks[0].worker))
        self.form.end(error)


class _Track:
    __slots__ = ("_answers", "_escape", "_index", "_outlet", "_uncounted", "_wrap", "flight", "pending", "worker")

    def __init__(self, answers: Answers, index: int, pool: Pool, request: Request) -> None:
        self._answers = answers
        self._index = index
        # Most of a token's cost is in cache misses, so all that it needs is kept here.
        self._outlet = answers.outlet
        self._wrap, self._escape = _NO_TEMPLATE
        self._uncounted = 0
        self.pending: list[Delta] = []
        self.worker = ""
        self.flight: Flight = pool.submit(request, self)

    def output(self, delta: Delta, worker: str) -> None:
        if worker is not self.worker:
            self.worker, self._wrap = worker, None
        elif self._wrap and self._outlet.direct and not delta.finish:
            self._uncounted += len(delta.tokens)
            return self._outlet.put(self._wrap(self._escape(delta.text)))
        answers = self._answers
        if self.pending and answers.share:
            self.pending[-1].absorb(delta)
        else:
            self.pending.append(delta)
            if not answers.whole:
                answers.outlet.put(self._make)

    def end(self, error: RequestError | None) -> None:
        self._answers.track_ended(error)

    def _make(self) -> bytes:
        answers, delta = self._answers, self.pending.pop(0)
        if delta.finish:
            answers.unwritten -= 1
            answers.form.count(self._uncounted)
        elif self._wrap:
            self._uncounted += len(delta.tokens)
            return self._wrap(self._escape(delta.text))
        piece, template = answers.form.piece(self._index, delta, self.worker, not answers.unwritten)
        self._wrap, self._escape = template or _NO_TEMPLATE
        return piece

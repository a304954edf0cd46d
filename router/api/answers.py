"""The answers that one call asked our own workers for, on their way to its client."""

from typing import Protocol, cast

from router.api.outlet import Outlet
from router.dispatch.flight import Flight
from router.dispatch.pool import Pool
from router.errors import RequestError
from router.messages import Delta
from router.request import Generation, Request


class Format(Protocol):
    """An API's wire format. `index` counts the call's requests."""

    def piece(self, index: int, delta: Delta, worker: str, last: bool) -> bytes:
        """Made only when the connection can take it. `last` is true once, for the call's last piece."""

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
        """The client is gone."""
        for track in self._tracks:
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
    __slots__ = ("_answers", "_index", "flight", "pending", "worker")

    def __init__(self, answers: Answers, index: int, pool: Pool, request: Request) -> None:
        self._answers = answers
        self._index = index
        self.pending: list[Delta] = []
        self.worker = ""
        self.flight: Flight = pool.submit(request, self)

    def output(self, delta: Delta, worker: str) -> None:
        answers = self._answers
        if answers.outlet.direct and not delta.finish:
            return answers.outlet.put(answers.form.piece(self._index, delta, worker, False))
        self.worker = worker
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
        return answers.form.piece(self._index, delta, self.worker, not answers.unwritten)

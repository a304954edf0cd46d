"""A line for each request: in the router's log, and in the file that `log.requests` names."""

import logging
import math
import os
import time
from collections.abc import Sequence
from typing import BinaryIO

import msgspec

from router.core.errors import SetupError, quote
from router.observe.record import FAULTS, Record
from router.observe.spool import Spool

log = logging.getLogger(__name__)

_WARN_EVERY_S = 5.0


class RequestLines:
    """An error's text can quote a prompt, so only its code is told."""

    def __init__(self) -> None:
        self._warned_s: dict[tuple[str, str], float] = {}
        self._untold: dict[tuple[str, str], int] = {}

    def add(self, record: Record) -> None:
        level, more = logging.DEBUG, ""
        if record.outcome in FAULTS:
            kind, now = (record.model, record.outcome), time.monotonic()
            if now - self._warned_s.get(kind, -math.inf) < _WARN_EVERY_S:
                self._untold[kind] = self._untold.get(kind, 0) + 1
            else:
                level, self._warned_s[kind] = logging.WARNING, now
                if untold := self._untold.pop(kind, 0):
                    more = f" (and {untold} more since the last such warning)"
        if log.isEnabledFor(level):
            log.log(level, "%s%s", _line(record), more, extra={"request_id": record.id, "worker": record.worker})


def _line(record: Record) -> str:
    adapter = f" with adapter {quote(record.adapter)}" if record.adapter else ""
    attempts = f", on {' then '.join(record.attempts)}" if record.attempts[1:] else ""
    return (
        f"request {record.id} to {record.model}{adapter}: {record.outcome} after {record.total_s:.3f} s, "
        f"{record.wait_s:.3f} s of it queued; {record.prompt_tokens} tokens in, {record.output_tokens} out{attempts}"
    )


class RequestFile:
    def __init__(self, path: str) -> None:
        self._path = path
        try:
            self._open().close()
        except OSError as error:
            fix = "name a file in a folder that exists, and that this user may write to"
            raise SetupError(f"log.requests: cannot write to {path}: {error.strerror}; {fix}") from error
        self.spool: Spool[tuple[Record, Sequence[int]]] = Spool("log.requests", self._write)

    def _open(self) -> BinaryIO:
        return open(self._path, "ab", opener=lambda path, flags: os.open(path, flags, 0o600))

    def _write(self, batch: list[tuple[Record, Sequence[int]]]) -> None:
        lines = [msgspec.structs.asdict(record) | {"blocks": list(blocks)} for record, blocks in batch]
        with self._open() as file:  # anew each time, so that it can be rotated by renaming it
            file.write(msgspec.json.Encoder().encode_lines(lines))

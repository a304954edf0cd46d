"""One line for each event: readable on a terminal, or JSON."""

import json
import logging
import re
from datetime import UTC, datetime

from router.config.schema import Log

_FIELDS = ("worker", "rank", "request_id")  # from a record's `extra`
_CONTROL = re.compile(r"\x1b\[[\d;]*m|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        worker, rank = getattr(record, "worker", None), getattr(record, "rank", None)
        label = f"[{worker}{'' if rank is None else f' rank {rank}'}] " if worker else ""
        level = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        return f"{self.formatTime(record, '%H:%M:%S')} {level}{label}{_CONTROL.sub('', super().format(record))}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = {name: getattr(record, name) for name in _FIELDS if getattr(record, name, None) is not None}
        return json.dumps(
            {"time": time, "level": record.levelname.lower(), "message": super().format(record), **fields}
        )


def set_up_logging(settings: Log) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if settings.format == "json" else _Text())
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("router").setLevel(settings.level.upper())

"""The router's status, for a terminal."""

from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

_COLOURS = {"ready": "green", "starting": "yellow", "draining": "yellow", "backoff": "red", "failed": "red"}
_COLUMNS = {"id": "Worker", "state": "State", "pid": "PID", "gpus": "GPUs", "url": "URL", "in_flight": "In flight"}
_COLUMNS |= {"served": "Served", "restarts": "Restarts", "adapter_tiers": "Adapters"}
_MOST_NAMES = 8


def table(headers: Iterable[str], rows: Iterable[Sequence[object]]) -> Table:
    result = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for header in headers:
        result.add_column(header, overflow="fold")
    for row in rows:
        result.add_row(*(cell if isinstance(cell, Text) else plain(cell) for cell in row))
    return result


def plain(value: object, style: str = "") -> Text:
    """Never read as markup, nor as a terminal's escape codes."""
    text = "" if value is None else str(value)
    return Text(
        "".join(character if character.isprintable() or character == "\n" else "?" for character in text), style
    )


def worker_table(workers: list[dict[str, Any]]) -> Table:
    """Columns that are empty for every worker are left out."""
    cells = {key: [_cell(key, worker.get(key)) for worker in workers] for key in _COLUMNS}
    shown = {key: column for key, column in cells.items() if any(column)}
    return table((_COLUMNS[key] for key in shown), zip(*shown.values(), strict=True))


def status_view(status: dict[str, Any]) -> Group:
    state = status["closed"] or ("ready" if status["ready"] else "not ready")
    head = plain(f"Router {status['router_pid']} is {state}, with {status['queued']} queued\n", "bold")
    errors = [plain(f"{worker['id']}: {worker['error']}", "red") for worker in status["workers"] if worker["error"]]
    advice = [plain(f"{model['name']}: {model['advice']}", "yellow") for model in status["models"] if model["advice"]]
    return Group(head, worker_table(status["workers"]), *errors, *advice)


def _cell(key: str, value: Any) -> Text:
    if key == "adapter_tiers" and value:
        return plain("\n".join(f"{tier}: {_some(value[tier])}" for tier in ("gpu", "host", "disk") if value[tier]))
    return plain(",".join(map(str, value)) if key == "gpus" else value, _COLOURS[value] if key == "state" else "")


def _some(names: list[str]) -> str:
    return ", ".join(names[:_MOST_NAMES]) + (f" and {len(names) - _MOST_NAMES} more" if names[_MOST_NAMES:] else "")

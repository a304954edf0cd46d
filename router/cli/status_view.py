"""The router's status, for a terminal."""

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

_COLOURS = {"ready": "green", "starting": "yellow", "draining": "yellow", "backoff": "red", "failed": "red"}
_COLUMNS = {"id": "Worker", "state": "State", "pid": "PID", "gpus": "GPUs", "url": "URL", "in_flight": "In flight"}
_COLUMNS |= {"served": "Served", "restarts": "Restarts", "slots": "Slots", "adapter_tiers": "Adapters"}
_LIMITS = {"max_batch_size": "batch of {:,}", "kv_cache_tokens": "KV cache of {:,} tokens"}
_LIMITS |= {"max_seq_len": "context of {:,} tokens", "gpu_slots": "{} adapter slots", "max_rank": "rank up to {}"}
_MOST_NAMES = 8
_PLACES = {"gpu": ", already on the GPU", "host": ", loaded from host memory", "disk": ", loaded from disk"}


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


def worker_table(workers: list[dict[str, Any]], brief: bool = False) -> Table:
    """Columns that are empty for every worker are left out."""
    workers = [worker | {"slots": _slots(worker)} for worker in workers]
    cells = {key: [_cell(key, worker.get(key), brief) for worker in workers] for key in _COLUMNS}
    shown = {key: column for key, column in cells.items() if any(column)}
    return table((_COLUMNS[key] for key in shown), zip(*shown.values(), strict=True))


def status_view(status: dict[str, Any], brief: bool = False) -> Group:
    """`brief` counts adapters in place of naming them, so that each worker keeps to one line of a live screen."""
    state = status["closed"] or ("ready" if status["ready"] else "not ready")
    head = plain(f"Router {status['router_pid']} is {state}, with {status['queued']} queued\n", "bold")
    errors = [plain(f"{worker['id']}: {worker['error']}", "red") for worker in status["workers"] if worker["error"]]
    advice = [plain(f"{model['name']}: {model['advice']}", "yellow") for model in status["models"] if model["advice"]]
    details = () if brief else (*_server_limits(status["workers"]), *_self_tests(status["workers"]))
    return Group(head, worker_table(status["workers"], brief), *errors, *advice, *details)


def self_test_lines(result: dict[str, Any]) -> list[Text]:
    lines = [plain(f"switched off: {feature}; {how}", "yellow") for feature, how in result["switched_off"].items()]
    lines += [plain(f"passed: {check}") for check in result["passed"]]
    lines += [
        plain(f"not checked, as no prompt is long enough or time is short: {check}") for check in result["skipped"]
    ]
    lines += [plain(f"refuses {feature}: {why}") for feature, why in result["refused"].items()]
    lines.append(plain(f"reused after a cancel: {result['reused_after_cancel']}"))
    return lines + [plain(f"an adapter's first use: {_ms(result['adapter_load_s'])}")] * bool(result["adapter_load_s"])


def _server_limits(workers: list[dict[str, Any]]) -> Iterator[Text]:
    """Once for the existing servers that have the same."""
    alike: dict[str, list[str]] = {}
    for worker in workers:
        known = [form.format(worker[key]) for key, form in _LIMITS.items() if worker.get(key)]
        if (cache := worker.get("prefix_cache")) is not None:
            known.append(f"prefix cache {'on' if cache else 'off'}")
        if known and not worker.get("self_test"):
            alike.setdefault(", ".join(known), []).append(worker["id"])
    return (plain(f"Limits of {_some(names)}: {known}") for known, names in alike.items())


def _self_tests(workers: list[dict[str, Any]]) -> Iterator[Text]:
    """Once for a model's workers that found the same, with the times of the first."""
    alike: dict[str, list[dict[str, Any]]] = {}
    for worker in workers:
        if result := worker.get("self_test"):
            found = worker["model"], result["switched_off"], result["passed"], result["reused_after_cancel"]
            alike.setdefault(str(found), []).append(worker)
    for group in alike.values():
        result = group[0]["self_test"]
        yield plain(f"\nSelf-test of {_some([worker['id'] for worker in group])} ({result['seconds']:.1f} s)", "bold")
        yield from (Text("  ") + line for line in self_test_lines(result))


def request_view(requests: list[dict[str, Any]]) -> Group:
    """The first in full; the others only share its id."""
    one = requests[0]
    facts = {
        "Arrived": time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(one["time"])),
        "Tenant": one["tenant"],
        "Waited": _ms(one["wait_s"]),
        "Worker": ", then ".join(one["attempts"]),
        "Adapter": one["adapter"] + _PLACES.get(one["adapter_tier"], ""),
        "Prompt": f"{one['prompt_tokens']:,} tokens, about {one['cached_tokens']:,} cached",
        "First token": _ms(one["first_token_s"]),
        "Made": f"{one['output_tokens']:,} tokens, by {_ms(one['total_s'])}",
        "Targets": {True: "met", False: "missed", None: ""}[one["within_target"]],
    }
    parts: list[Text | Table] = [plain(f"Request {one['id']} to {one['model']}: {one['outcome']}", "bold")]
    parts += [plain(f"{name:<13}{value}") for name, value in facts.items() if value]
    if costs := one["costs_s"]:
        show = _ms if one["policy"] == "cost" else "{:g}".format
        rows = [(w, show(costs[w]), "chosen" if w == one["worker"] else "") for w in sorted(costs, key=costs.get)]
        parts += [plain(""), table(("Worker with room", f"Cost (policy: {one['policy']})", ""), rows)]
    if requests[1:]:
        parts.append(plain("\nEarlier requests had this id too; --json shows them.", "yellow"))
    return Group(*parts)


def _ms(seconds: float | None) -> str:
    return "" if seconds is None else f"{seconds * 1000:,.1f} ms"


def _cell(key: str, value: Any, brief: bool) -> Text:
    if key == "adapter_tiers" and value:
        if brief:
            return plain(", ".join(f"{len(value[tier])} {tier}" for tier in ("gpu", "host") if value[tier]))
        return plain("\n".join(f"{tier}: {_some(value[tier])}" for tier in ("gpu", "host", "disk") if value[tier]))
    return plain(",".join(map(str, value)) if key == "gpus" else value, _COLOURS[value] if key == "state" else "")


def _slots(worker: dict[str, Any]) -> str:
    return f"{worker['gpu_slots']} of rank {worker['slot_rank']}" if worker.get("slot_rank") else ""


def _some(names: list[str]) -> str:
    return ", ".join(names[:_MOST_NAMES]) + (f" and {len(names) - _MOST_NAMES} more" if names[_MOST_NAMES:] else "")

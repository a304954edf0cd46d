"""Scores as a table and as a plot."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path

from rich import box
from rich.table import Table

from router.core.errors import SetupError
from router.simulation.sizing import SHARE, Score


def table(scores: Sequence[Score], adapters: bool) -> Table:
    first = scores[0]
    open_loop = not (first.agents or first.batch_s)
    title = f"{first.requests} requests at {first.rate:.3g} a second" if open_loop else first.load
    columns: list[tuple[bool, str, Callable[[Score], str]]] = [
        (True, "GPUs", lambda one: str(one.gpus)),
        (adapters, "Slots", lambda one: str(one.slots)),
        (True, "Policy", lambda one: one.policy),
        (not open_loop, "Turns a\nminute", lambda one: f"{one.turns_per_minute:.0f}"),
        (True, "Within\ntargets", lambda one: f"{one.met:.1%}"),
        (True, "First token\np50" if open_loop else "Wait\np50", lambda one: _seconds(one.first_token_p50_s)),
        (open_loop, "p99", lambda one: _seconds(one.first_token_p99_s)),
        (True, "max", lambda one: _seconds(one.first_token_max_s)),
        (bool(first.batch_s), "Takes", lambda one: _seconds(one.batch_s or 0)),
        (not first.batch_s, "Holds", lambda one: "[green]yes" if one.holds else "[red]no"),
        (open_loop and first.capacity is not None, "Capacity\n(a second)", lambda one: f"{one.capacity:.1f}"),
        (not open_loop and first.capacity is not None, "Capacity\n(agents)", lambda one: str(one.capacity)),
    ]
    shown = {name: cell for show, name, cell in columns if show}
    result = Table(title=f"Simulated: {title}", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for name in shown:
        result.add_column(name, justify="left" if name == "Policy" else "right", no_wrap=name == "Policy")
    for one in scores:
        result.add_row(*(cell(one) for cell in shown.values()))
    return result


def _seconds(seconds: float) -> str:
    return "unserved" if math.isinf(seconds) else f"{seconds:.2f} s"


def plot(scores: Sequence[Score], adapters: bool, path: Path) -> None:
    from matplotlib.figure import Figure  # half a second, which a run with no plot is spared

    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes, (label, height, needed) = figure.subplots(), _measure(scores[0])
    for policy, slots in dict.fromkeys((one.policy, one.slots) for one in scores):
        line = [one for one in scores if (one.policy, one.slots) == (policy, slots)]
        name = f"{policy}, {slots} slots" if adapters else policy
        axes.plot([one.gpus for one in line], [height(one) for one in line], "o-", label=name)
    if needed:
        axes.axhline(needed, color="grey", linestyle=":", label="needed")
    axes.set_title(f"Simulated: {scores[0].load}" if scores[0].capacity is None else "Simulated capacity")
    axes.set_ylabel(label)
    axes.set(xlabel="GPUs", xticks=sorted({one.gpus for one in scores}), ylim=(0, None))
    axes.legend()
    try:
        figure.savefig(path, dpi=150)
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot write the plot to {path}: {error}") from error


def _measure(first: Score) -> tuple[str, Callable[[Score], float], float | None]:
    """What to plot: its label, its value, and the value that is needed."""
    if first.capacity is not None:
        label = "Agents" if first.agents else "Requests a second"
        return label, lambda one: one.capacity or 0, first.agents or first.rate
    if first.batch_s:
        return "Turns a minute", lambda one: one.turns_per_minute, None
    return "Requests within the targets (%)", lambda one: 100 * one.met, 100 * SHARE

"""Scores as a table and as a plot."""

import math
from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.table import Table

from router.core.errors import SetupError
from router.simulation.sizing import SHARE, Score


def table(scores: Sequence[Score], adapters: bool) -> Table:
    searched = scores[0].capacity is not None
    title = f"Simulated: {scores[0].requests} requests at {scores[0].rate:.3g} a second"
    result = Table(title=title, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    names = ["GPUs", *["Slots"] * adapters, "Policy", "Within\ntargets", "First token\np50", "p99", "max", "Holds"]
    for name in [*names, *["Capacity\n(a second)"] * searched]:
        result.add_column(name, justify="left" if name == "Policy" else "right", no_wrap=name == "Policy")
    for one in scores:
        waits_s = (one.first_token_p50_s, one.first_token_p99_s, one.first_token_max_s)
        result.add_row(
            str(one.gpus),
            *[str(one.slots)] * adapters,
            one.policy,
            f"{one.met:.1%}",
            *("unserved" if math.isinf(wait_s) else f"{wait_s:.2f} s" for wait_s in waits_s),
            "[green]yes" if one.holds else "[red]no",
            *[f"{one.capacity or 0:.1f}"] * searched,
        )
    return result


def plot(scores: Sequence[Score], adapters: bool, path: Path) -> None:
    from matplotlib.figure import Figure  # half a second, which a run with no plot is spared

    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes, searched = figure.subplots(), scores[0].capacity is not None
    for policy, slots in dict.fromkeys((one.policy, one.slots) for one in scores):
        line = [one for one in scores if (one.policy, one.slots) == (policy, slots)]
        heights = [(one.capacity or 0) if searched else 100 * one.met for one in line]
        axes.plot([one.gpus for one in line], heights, "o-", label=f"{policy}, {slots} slots" if adapters else policy)
    axes.axhline(scores[0].rate if searched else 100 * SHARE, color="grey", linestyle=":", label="needed")
    axes.set_title("Simulated capacity" if searched else f"Simulated, at {scores[0].rate:.3g} requests a second")
    axes.set_ylabel("Requests a second" if searched else "Requests within the targets (%)")
    axes.set(xlabel="GPUs", xticks=sorted({one.gpus for one in scores}), ylim=(0, None))
    axes.legend()
    try:
        figure.savefig(path, dpi=150)
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot write the plot to {path}: {error}") from error

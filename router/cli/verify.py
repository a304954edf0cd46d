"""`trtllm-router verify`"""

import json
from typing import Any

import click

from router.cli.admin_client import AdminClient, with_admin

_VERDICTS = {
    "passed": (0, "Passed: no answer differs by more than rounding."),
    "corrupt": (1, "CORRUPT: answers differ by more than rounding."),
    "inconclusive": (3, "Inconclusive: no corruption was shown, but see above."),
}


@click.command()
@click.option("--model", help="Needed where there are several.")
@click.option("--adapter", "adapters", multiple=True, help="May be repeated.  [default: up to 8, those in use first]")
@click.option("--prompt-tokens", type=int, help="Of the long prompt.  [default: up to 16384; 512 on a CPU]")
@click.option("--max-tokens", type=int, help="Of each answer.  [default: 24]")
@click.option("--concurrency", type=int, help="Requests at once on each worker.  [default: 16]")
@click.option("--tolerance", type=float, help="The change in log probability that counts as rounding.  [default: 0.5]")
@click.option("--json", "as_json", is_flag=True, help="Print the admin API's answer.")
@with_admin
def verify(admin: AdminClient, model: str | None, as_json: bool, **options: Any) -> None:
    """Check that every worker answers alike, alone and under load.

    Exits with 1 on corruption, and with 3 if something is suspect or could not be checked.
    """
    given = {name: value for name, value in options.items() if value is not None}
    result = admin.call("POST", "verify", given, model=model)
    if as_json:
        click.echo(json.dumps(result, indent=2))
    else:
        _show(result)
    raise SystemExit(_VERDICTS[result["verdict"]][0])


def _show(result: dict[str, Any]) -> None:
    from rich.console import Console

    from router.cli.status_view import table

    rows = [
        (
            each["worker"],
            "under load" if each["against"] == each["worker"] else f"with {each['against']}",
            *map(str, each["outcomes"].values()),
            f"{each['largest_drift']:.3f}",
        )
        for each in result["comparisons"]
    ]
    Console().print(table(("Worker", "Compared", "Same", "Rounding", "Unexplained", "Corrupt", "Drift"), rows))
    lines = list(result["notes"])
    for finding in result["findings"]:
        lines.append(
            f"{finding['worker'] or result['model']}, {finding['kind'].replace('_', ' ')}: {finding['message']}"
        )
        if finding["got"] is not None:
            lines += [f"    expected {finding['expected']!r}", f"    got      {finding['got']!r}"]
    lines += [f"Try: {advice}" for advice in result["advice"]]
    click.echo("\n".join([*lines, _VERDICTS[result["verdict"]][1]]))

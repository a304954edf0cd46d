"""The commands that look at a running router, or change it."""

import json
import os
import time
from contextlib import suppress
from urllib.parse import quote

import click

from router.cli.admin_client import AdminClient, with_admin
from router.core.errors import SetupError

_json_option = click.option("--json", "as_json", is_flag=True, help="Print the admin API's answer.")
_model_option = click.option("--model", help="Needed where there are several.")


@click.command()
@click.option("--watch", is_flag=True, help="Update it every second.")
@_json_option
@with_admin
def status(admin: AdminClient, watch: bool, as_json: bool) -> None:
    """Show the workers, their load and their adapters."""
    first = admin.call("GET", "status")
    if as_json:
        return click.echo(json.dumps(first, indent=2))
    from rich.console import Console

    from router.cli.status_view import plain, status_view

    if not watch:
        return Console().print(status_view(first))
    from rich.live import Live

    with suppress(KeyboardInterrupt), Live(status_view(first, brief=True), auto_refresh=False) as live:
        while True:
            live.refresh()
            time.sleep(1)
            try:
                live.update(status_view(admin.call("GET", "status"), brief=True))
            except SetupError as error:
                live.update(plain(error, "red"))


@click.command()
@click.argument("request_id")
@_json_option
@with_admin
def why(admin: AdminClient, request_id: str, as_json: bool) -> None:
    """Show how long a recent request waited, where it went, and the costs that were compared."""
    found = admin.call("GET", f"requests/{quote(request_id, safe='')}")
    if as_json:
        return click.echo(json.dumps(found, indent=2))
    from rich.console import Console

    from router.cli.status_view import request_view

    Console().print(request_view(found["requests"]))


@click.command()
@click.argument("workers", nargs=-1)
@click.option("--undo", is_flag=True, help="Put them back in service.")
@with_admin
def drain(admin: AdminClient, workers: tuple[str, ...], undo: bool) -> None:
    """Stop giving requests to WORKERS, or to the whole router, and wait for the last."""
    admin.call("POST", "drain", {"workers": workers, "undo": undo})
    click.echo(f"{', '.join(workers) or 'The router'}: {'back in service' if undo else 'drained; --undo reverses it'}")


@click.command()
@click.argument("workers", nargs=-1)
@with_admin
def restart(admin: AdminClient, workers: tuple[str, ...]) -> None:
    """Drain and replace WORKERS, or all of them, one at a time."""
    admin.call("POST", "restart", {"workers": workers})
    click.echo(f"{', '.join(workers) or 'All workers'}: restarted")


@click.command()
@with_admin
def reload(admin: AdminClient) -> None:
    """Read the config again and apply it, or refuse it and keep the old one."""
    admin.call("POST", "reload")
    click.echo("Reloaded")


@click.command()
@with_admin
def token(admin: AdminClient) -> None:
    """Print the admin token of the router on this host."""
    if admin.token is None:
        raise SetupError("this user runs no router on that port; --metrics-port says where it is")
    click.echo(admin.token)


@click.group()
def adapters() -> None:
    """List, add and remove LoRA adapters."""


@adapters.command("list")
@_model_option
@_json_option
@with_admin
def list_adapters(admin: AdminClient, model: str | None, as_json: bool) -> None:
    """Show every adapter. One has a version and a rank once it has been used."""
    models = admin.call("GET", "adapters", model=model)
    if as_json:
        return click.echo(json.dumps(models, indent=2))
    from rich.console import Console

    from router.cli.status_view import table

    rows = [
        (name, one["name"], one["source"], one["tenant"], (one["version"] or "")[:12], one["rank"], one["error"])
        for name, entries in models.items()
        for one in entries
    ]
    Console().print(table(("Model", "Adapter", "Source", "Tenant", "Version", "Rank", "Error"), rows))


@adapters.command()
@click.argument("name")
@click.argument("source")
@_model_option
@with_admin
def add(admin: AdminClient, name: str, source: str, model: str | None) -> None:
    """Keep a copy of SOURCE, a PEFT folder on the router's host or a hub name, as NAME."""
    source = os.path.abspath(source) if os.path.isdir(source) else source
    added = admin.call("POST", "adapters", {"name": name, "source": source}, model=model)
    click.echo(f"Added {name}, version {added['version'][:12]}")


@adapters.command()
@click.argument("name")
@_model_option
@with_admin
def remove(admin: AdminClient, name: str, model: str | None) -> None:
    """Remove an adapter that was added. Its running requests finish."""
    admin.call("DELETE", f"adapters/{quote(name, safe='')}", model=model)
    click.echo(f"Removed {name}")


COMMANDS = (status, why, drain, restart, reload, adapters, token)

"""What `serve` and `check` do."""

import asyncio
import fcntl
import json
import logging
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from rich.console import Console

from router.cli.plan_json import plan_json
from router.cli.plan_view import show_plan
from router.cli.sources import read_config
from router.cli.status_view import worker_table
from router.config.schema import Config, Log
from router.config.state import ADMIN_TOKEN_VARIABLE, admin_file
from router.core.errors import SetupError
from router.logs import set_up_logging
from router.plan import Plan
from router.supervisor.launch import check_launchers, check_port
from router.supervisor.planning import make_plan
from router.supervisor.supervisor import Supervisor

log = logging.getLogger(__name__)

_LONGEST_FOLDER_BYTES = 92  # a socket's whole path must fit in 104


def check(options: dict[str, Any], as_json: bool) -> None:
    plan = _plan(_read(options), Console(quiet=as_json))
    if as_json:
        print(json.dumps(plan_json(plan), indent=2))


def serve(options: dict[str, Any]) -> None:
    config = _read(options)
    for name in ("http_port", "grpc_port", "metrics_port"):  # before a download that may take an hour
        check_port(config.listen.host, getattr(config.listen, name), f"--{name.replace('_', '-')}")
    console = Console(quiet=config.log.format == "json")
    plan = _plan(config, console)
    token = os.environ.get(ADMIN_TOKEN_VARIABLE) or secrets.token_urlsafe(32)

    async def supervise(run_folder: Path) -> None:
        supervisor = Supervisor(plan, partial(read_config, options), run_folder, token)
        await supervisor.run(lambda: _announce(supervisor, console))

    with _run_folder() as run_folder, _published(config, token):
        asyncio.run(supervise(run_folder))


def _read(options: dict[str, Any]) -> Config:
    set_up_logging(Log(format=options["log_format"] or "text"))
    config = read_config(options)
    set_up_logging(config.log)
    return config


def _plan(config: Config, console: Console) -> Plan:
    for model in config.models.values():
        if model.model and not Path(model.model).is_dir():
            log.info("looking for %s in the cache, or on the hub", model.model)
    plan = make_plan(config)
    check_launchers(plan)
    show_plan(plan, console)
    return plan


@contextmanager
def _run_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="trtllm-router-") as folder:
        if len(os.fsencode(folder)) > _LONGEST_FOLDER_BYTES:
            raise SetupError(f"{folder} is too long a path for a Unix socket; set TMPDIR to a shorter one")
        lock = os.open(folder, os.O_RDONLY)
        try:
            with suppress(OSError):  # not every file system has locks
                fcntl.flock(lock, fcntl.LOCK_SH)  # or systemd-tmpfiles clears it out after ten days
            yield Path(folder)
        finally:
            os.close(lock)


@contextmanager
def _published(config: Config, token: str) -> Iterator[None]:
    """Lets this user's other commands find the router."""
    path = admin_file(config.listen.metrics_port)
    entry = {"url": _url(config, config.listen.metrics_port), "token": token, "cert": config.tls and config.tls.cert}
    try:
        path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        with open(path, "w", opener=partial(os.open, mode=0o600)) as file:
            json.dump(entry, file)
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}; set XDG_STATE_HOME to a writable folder") from error
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


def _url(config: Config, port: int) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(config.listen.host, config.listen.host)
    return f"http{'s' if config.tls else ''}://{f'[{host}]' if ':' in host else host}:{port}"


def _announce(supervisor: Supervisor, console: Console) -> None:
    config, first = supervisor.plan.config, supervisor.plan.models[0]
    workers = [
        {"id": name, "model": m.model.name, "gpus": m.plan.gpus, "state": m.process.state, "pid": m.process.pid}
        for name, m in supervisor.members.items()
    ]
    if workers:
        console.print("", worker_table(workers), "", sep="\n")
    http = _url(config, config.listen.http_port)
    log.info("serving HTTP on %s and gRPC on %s", http, config.listen.address(config.listen.grpc_port))
    log.info("the dashboard is at %s", _url(config, config.listen.metrics_port))
    body = json.dumps({"text_input": "Machine learning is", "max_tokens": 20})
    example = {"openai": f"curl {http}/v1/models", "triton": f"curl -X POST {http}/v2/repository/index"}.get(
        first.engine, f"curl -X POST {http}/v2/models/{first.name}/generate -d '{body}'"
    )
    key = ' -H "authorization: Bearer $KEY"' if config.keys else ""
    console.print(f"\nTry it:\n  {example}{key}\n", markup=False, highlight=False, soft_wrap=True)

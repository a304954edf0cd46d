"""What `doctor` does: serves one worker for a few minutes, tries it as clients would, and writes a report."""

import json
import os
import platform
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import click
import msgspec
from msgspec.structs import replace

from router import __version__
from router.cli.admin_client import AdminClient
from router.cli.doctor_checks import CHECKS, Client, Refused
from router.cli.sources import read_config
from router.cli.status_view import self_test_lines
from router.config.schema import Adapters, Config, Listen, Model, Queue
from router.config.state import ADMIN_TOKEN_VARIABLE
from router.core.errors import SetupError
from router.plan import Plan
from router.supervisor.planning import make_plan

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LOG_LINES = 50
_SECRET = re.compile(r'("\w*(?:token|key|secret|password)": )"(?:[^"\\]|\\.)*"', re.IGNORECASE)
_VERSIONS = """
import contextlib, importlib.metadata, platform
print("Python", platform.python_version(), end="")
for name in ("tensorrt_llm", "torch", "transformers", "mpi4py"):
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        print(",", name, importlib.metadata.version(name), end="", flush=True)
import mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
print(",", *MPI.get_vendor()[:1], ".".join(map(str, MPI.get_vendor()[1])))
"""


def doctor(options: dict[str, Any]) -> bool:
    """Returns whether all went well. The report is standard output, and grows line by line."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that its router is stopped too
    if any(options[source] for source in ("model", "config", "model_repository")):
        name, settings = _own_model(read_config(options))
    else:
        name, settings = _own_model(
            read_config(options | {"model": SMALL_MODEL, "engine": options["engine"] or "trtllm"})
        )
        if settings.engine == "trtllm":  # in short chunks, its prompts are long enough to be cancelled in prefill
            settings.engine_args = {"max_num_tokens": 1024}
    _say("router", f"{__version__} on {platform.platform()}, as {'a user' if os.getuid() else 'root'}")
    _say("worker", _versions(settings))
    with tempfile.TemporaryDirectory(prefix="trtllm-doctor-") as folder:
        config, switched_off = _alone(name, settings, Path(folder)), []
        try:
            with _serving(config, Path(folder)) as client:
                switched_off, sound = list(client.worker()["self_test"]["switched_off"]), _run_checks(client)
        except SetupError as error:
            _say("FAILED", str(error))
            sound = False
        if not sound:
            click.echo("\n".join(["The log's last lines:", *_last_lines(Path(folder, "log"))]))
    but = f", but it runs without {', '.join(switched_off)}" if switched_off else ""
    click.echo(f"No check failed{but}." if sound else "Something failed. Please paste this report into a bug.")
    return sound


def _last_lines(log: Path) -> list[str]:
    """Each once, without its time, as a failed start is repeated."""
    stamped = re.findall(r"^\d\d:\d\d:\d\d (.*)", log.read_text(errors="replace"), re.MULTILINE)
    return list({re.sub(r"\d+", "", line): line for line in stamped}.values())[-_LOG_LINES:]


def _own_model(config: Config) -> tuple[str, Model]:
    own = {name: settings for name, settings in config.models.items() if settings.model and settings.engine != "sim"}
    if not own:
        raise SetupError("`doctor` checks the router's own workers on a real model: `engine: trtllm` or `torch`")
    first, *others = own
    if others:
        click.echo(f"Checking {first} only; give a config with one model to check another.", err=True)
    return first, own[first]


def _versions(settings: Model) -> str:
    with suppress(OSError, subprocess.SubprocessError):  # planning says what is wrong with the interpreter
        command, env = [settings.python or sys.executable, "-c", _VERSIONS], os.environ | settings.env
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=60).stdout.strip()
    return "unknown"


def _alone(name: str, settings: Model, folder: Path) -> Config:
    """One worker, on ports and with a store of its own, so that a router beside it is left in peace."""
    with ExitStack() as held:
        ports = [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(3)]
    listen = Listen(http_port=ports[0], grpc_port=ports[1], metrics_port=ports[2])
    queue = Queue(timeout_s=settings.start_timeout_s, no_worker_s=settings.start_timeout_s)

    def config_with(adapters: Adapters | None) -> Config:
        adapters = adapters and replace(adapters, store=str(folder / "store"))
        model = replace(settings, replicas=1, adapters=adapters)
        return Config(models={name: model}, listen=listen, queue=queue)

    try:  # with adapters wherever they can be on, so that the self-test tries them
        plan = make_plan(config_with(settings.adapters or Adapters()))
    except SetupError:
        plan = make_plan(config_with(settings.adapters))
    _describe(plan)
    return plan.config


def _describe(plan: Plan) -> None:
    (model,), names = plan.models, [gpu.name for gpu in plan.gpus]
    spec = model.spec
    assert spec
    _say("GPUs", ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names)) or "none")
    kind = "built engine" if spec.shape.build else spec.shape.model_type
    layout = f"tensor parallel {spec.tensor_parallel}, pipeline parallel {spec.pipeline_parallel}"
    _say("model", f"{model.name} ({kind}, {spec.shape.dtype}) on {spec.engine}, {layout}")
    if spec.engine_args:
        _say("arguments", _SECRET.sub(r'\1"..."', json.dumps(spec.engine_args)))


@contextmanager
def _serving(config: Config, folder: Path) -> Iterator[Client]:
    (folder / "router.yaml").write_bytes(msgspec.yaml.encode(config))
    admin = AdminClient(config.listen.metrics_port, f"http://127.0.0.1:{config.listen.metrics_port}")
    admin.token = os.urandom(16).hex()
    env = os.environ | {"XDG_STATE_HOME": str(folder), ADMIN_TOKEN_VARIABLE: admin.token}
    with (folder / "log").open("w") as log:
        command = [sys.executable, "-m", "router", "serve", "--config", str(folder / "router.yaml")]
        process = subprocess.Popen(command, env=env, stdout=log, stderr=log)
    try:
        start_s = time.monotonic()
        while not _is_ready(admin):
            if process.poll() is not None:
                raise SetupError("the worker did not start")
            time.sleep(0.2)
        _say("ok", f"starts, in {time.monotonic() - start_s:.0f} s")
        yield Client(f"http://127.0.0.1:{config.listen.http_port}", next(iter(config.models)), admin)
    finally:
        process.terminate()
        process.wait()


def _is_ready(admin: AdminClient) -> bool:
    with suppress(SetupError):
        return bool(admin.call("GET", "status")["ready"])
    return False


def _run_checks(client: Client) -> bool:
    worker, sound = client.worker(), True
    slots = f"{worker['gpu_slots']} slots of rank {worker['slot_rank']}" if worker["gpu_slots"] else "no adapters"
    _say("limits", f"{worker['kv_cache_tokens']} KV tokens, {worker['host_kv_cache_tokens']} on the host, {slots}")
    for line in self_test_lines(worker["self_test"]):
        _say("self-test", line.plain)
    for what, check in CHECKS.items():
        try:
            _say("ok", what + (f": {detail}" if (detail := check(client)) else ""))
        except Refused as refusal:
            _say("refused", f"{what}: {refusal}")
        except (SetupError, OSError) as error:
            _say("FAILED", f"{what}: {error}")
            sound = False
    return sound


def _say(label: str, text: str) -> None:
    click.echo(f"{label:<10}{text}")

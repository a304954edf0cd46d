"""`serve`, `check` and `doctor`, and the options that say what to serve."""

from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

import click

_PORT = click.IntRange(1, 65535)
_COUNT = click.IntRange(min=1)
_MODEL_OPTIONS = [
    click.argument("model", required=False),
    click.option("--config", type=click.Path(path_type=Path), help="A YAML file, in place of MODEL."),
    click.option("--model-repository", type=click.Path(path_type=Path), help="A Triton repository, in place of MODEL."),
    click.option("--name", help="The model's name.  [default: the last part of MODEL]"),
    click.option(
        "--engine", type=click.Choice(["trtllm", "torch", "sim"]), help="[default: trtllm with GPUs, else torch]"
    ),
    click.option(
        "--python",
        metavar="PATH",
        help="The workers' interpreter, such as TensorRT-LLM's.  [default: $TRTLLM_ROUTER_PYTHON, or the router's]",
    ),
    click.option("--replicas", type=_COUNT, help="Workers.  [default: as many as the GPUs hold, or 2 with no GPU]"),
    click.option("--tensor-parallel", type=_COUNT, help="GPUs, or CPU ranks, for each worker."),
    click.option("--pipeline-parallel", type=_COUNT, help="Pipeline stages for each worker."),
    click.option("--adapter-dir", help="A folder of LoRA adapters, each in a folder named after it."),
    click.option("--tokenizer", help="A hub name or a folder.  [default: the model's own]"),
    click.option("--trust-remote-code", is_flag=True, default=None, help="Run Python code that comes with the model."),
]
_SERVER_OPTIONS = [
    click.option("--host", help="[default: 127.0.0.1]"),
    click.option("--http-port", type=_PORT, help="[default: 8000]"),
    click.option("--grpc-port", type=_PORT, help="[default: 8001]"),
    click.option("--metrics-port", type=_PORT, help="Also carries /admin/ and the dashboard.  [default: 8002]"),
    click.option("--log-format", type=click.Choice(["text", "json"]), help="[default: text]"),
]


def _options(options: list[Any]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    return lambda command: reduce(lambda inner, option: option(inner), reversed(options), command)


@click.command()
@_options(_MODEL_OPTIONS + _SERVER_OPTIONS)
def serve(**options: Any) -> None:
    """Serve MODEL: a hub name, a checkpoint folder or a built engine folder."""
    from router.cli import serving

    serving.serve(options)


@click.command()
@_options(_MODEL_OPTIONS + _SERVER_OPTIONS)
@click.option("--json", "as_json", is_flag=True, help="Print the plan as JSON.")
def check(as_json: bool, **options: Any) -> None:
    """Show the placement and the memory plan, and start nothing."""
    from router.cli import serving

    serving.check(options, as_json)


@click.command()
@_options(_MODEL_OPTIONS)
def doctor(**options: Any) -> None:
    """Check this install on one worker, and print a report for a bug.

    With no MODEL, it runs a small one from the hub on TensorRT-LLM. Exits with 1 if a check fails.
    """
    from router.cli.doctor import doctor

    raise SystemExit(not doctor(options))

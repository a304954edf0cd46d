"""Makes the config from MODEL, --config or --model-repository. Options override what a file says."""

import logging
import os
import re
from pathlib import Path
from typing import Any

import click
import msgspec

from router.config.load import load_config, parse_config
from router.config.repository import read_repository
from router.config.schema import Config
from router.core.errors import SetupError

log = logging.getLogger(__name__)

_LISTEN = ("host", "http_port", "grpc_port", "metrics_port")
_MODEL = ("engine", "python", "replicas", "tensor_parallel", "pipeline_parallel", "tokenizer", "trust_remote_code")


def read_config(options: dict[str, Any]) -> Config:
    given = {name: value for name, value in options.items() if value is not None}
    data = _read_source(given)
    data["listen"] = data.get("listen", {}) | {key: given[key] for key in _LISTEN if key in given}
    if "log_format" in given:
        data["log"] = data.get("log", {}) | {"format": given["log_format"]}
    if for_a_model := [key for key in (*_MODEL, "adapter_dir", "name") if key in given]:
        if len(data["models"]) > 1 and ("config" in given or "name" in given):
            raise SetupError(f"--{for_a_model[0].replace('_', '-')} is for one model, and there are several")
        data["models"] = {given.get("name", name): _overridden(model, given) for name, model in data["models"].items()}
    config = parse_config(data)
    for model in config.models.values():
        if model.model and not model.python:
            model.python = os.environ.get("TRTLLM_ROUTER_PYTHON") or None
    return config


def _read_source(given: dict[str, Any]) -> dict[str, Any]:
    if sum(source in given for source in ("model", "config", "model_repository")) != 1:
        raise click.UsageError("give one of MODEL, --config FILE and --model-repository DIR")
    if "model" in given:
        name = re.sub(r"[^\w.+-]", "-", Path(given["model"]).absolute().name, flags=re.ASCII).lstrip(".+-")
        return {"models": {name or "model": {"model": given["model"]}}}
    if "config" in given:
        return dict(msgspec.to_builtins(load_config(given["config"])))
    config, dropped = read_repository(given["model_repository"], given.get("engine"))
    for line in dropped:
        log.warning("not carried over: %s", line)
    return dict(msgspec.to_builtins(config))


def _overridden(model: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    model = model | {key: given[key] for key in _MODEL if key in given}
    if "adapter_dir" in given:
        model["adapters"] = (model.get("adapters") or {}) | {"dir": given["adapter_dir"]}
    return model

"""What a worker's interpreter has installed, found without importing TensorRT-LLM or torch."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import Any

from msgspec import Struct

from router.config.schema import Model
from router.core.errors import SetupError
from router.model import releases
from router.plan import EngineSpec
from router.sizing import lora_pool

_FAILURES = OSError, subprocess.SubprocessError, ValueError, IndexError
_PROBE = """
import importlib.metadata as metadata, importlib.util as util, json
specs = filter(None, map(util.find_spec, ["msgspec", "tensorrt_llm", "torch", "transformers", "peft"]))
versions = [found.version for found in metadata.distributions(name="tensorrt_llm")]
print(json.dumps([{spec.name: spec.origin for spec in specs if spec.origin}, versions[0] if versions else ""]))
"""
# Without torch, transformers is imported in a second. This runs no code that comes with the model.
_CLASS_DEFAULTS = """
import json, sys
sys.modules["torch"] = None
from transformers import CONFIG_MAPPING
config = json.load(sys.stdin)
print(json.dumps(CONFIG_MAPPING[config["model_type"]].from_dict(config).get_text_config().to_dict(), default=str))
"""


class Library(Struct, kw_only=True):
    """How TensorRT-LLM will use memory. For another engine, all are false."""

    mended: bool = False  # `releases.MENDED` or newer
    cuda_graphs: bool = False  # they stay on beside adapters
    keeps_gpu_copies: bool = False  # of every adapter that it has ever loaded
    keeps_host_copies: bool = False


class Installed(Struct):
    python: str
    packages: dict[str, str]  # name -> its __init__.py
    trtllm_version: str

    @property
    def loads_built_engines(self) -> bool:
        return releases.parse(self.trtllm_version) < releases.WITHOUT_BUILT_ENGINES

    def has_architecture(self, model_type: str) -> bool:
        """Both real engines read a checkpoint's config through transformers."""
        origin = self.packages.get("transformers")
        return bool(origin and model_type and (Path(origin).parent / "models" / model_type.replace("-", "_")).is_dir())


def find_installed(settings: Model) -> Installed:
    return _probe(*_interpreter(settings))


def find_library(spec: EngineSpec, settings: Model) -> Library:
    if spec.engine != "trtllm":
        return Library()
    mended = releases.parse(find_installed(settings).trtllm_version) >= releases.MENDED
    graphs = lora_pool.keeps_cuda_graphs(spec, mended)
    return Library(mended=mended, cuda_graphs=graphs, keeps_gpu_copies=not mended, keeps_host_copies=True)


def class_defaults(settings: Model, config_file: Path) -> dict[str, Any]:
    """The language model's config as the worker's transformers completes it; empty if it cannot."""
    return _class_defaults(*_interpreter(settings), config_file.read_bytes())


def missing_packages(settings: Model, names: list[str]) -> list[str]:
    missing = [name for name in names if name not in find_installed(settings).packages]
    if missing:
        _probe.cache_clear()  # the user may install them and reload
    return missing


def _interpreter(settings: Model) -> tuple[str, str]:
    return settings.python or sys.executable, (os.environ | settings.env).get("PYTHONPATH", "")


@cache
def _probe(python: str, path: str) -> Installed:
    try:
        return Installed(python, *_run(python, path, _PROBE))
    except _FAILURES as error:
        cause = error.strerror if isinstance(error, OSError) else "it does not answer as Python does"
        raise SetupError(f"`python`: {python} cannot be used ({cause}); give the path of an interpreter") from error


@cache
def _class_defaults(python: str, path: str, config: bytes) -> dict[str, Any]:
    try:
        return dict(_run(python, path, _CLASS_DEFAULTS, config))
    except _FAILURES:
        return {}


def _run(python: str, path: str, program: str, stdin: bytes = b"") -> Any:
    env = os.environ | {"PYTHONPATH": path}
    done = subprocess.run([python, "-c", program], env=env, input=stdin, capture_output=True, timeout=60, check=True)
    return json.loads(done.stdout.splitlines()[-1])

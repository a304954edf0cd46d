"""What a worker's interpreter has installed, found without importing any of it."""

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path

from msgspec import Struct

from router.config.schema import Model
from router.errors import SetupError
from router.model import releases

_PROBE = """
import importlib.metadata as metadata, importlib.util as util, json
specs = filter(None, map(util.find_spec, ["tensorrt_llm", "torch", "transformers", "peft", "mpi4py"]))
versions = [found.version for found in metadata.distributions(name="tensorrt_llm")]
print(json.dumps([{spec.name: spec.origin for spec in specs if spec.origin}, versions[0] if versions else ""]))
"""


class Installed(Struct):
    python: str
    packages: dict[str, str]  # name -> its __init__.py
    trtllm_version: str

    @property
    def loads_built_engines(self) -> bool:
        return releases.parse(self.trtllm_version) < releases.WITHOUT_BUILT_ENGINES

    @property
    def leaks_adapters(self) -> bool:
        return releases.parse(self.trtllm_version) < releases.MENDED

    def has_architecture(self, model_type: str) -> bool:
        """Both real engines read a checkpoint's config through transformers."""
        origin = self.packages.get("transformers")
        return bool(origin and model_type and (Path(origin).parent / "models" / model_type.replace("-", "_")).is_dir())


def find_installed(settings: Model) -> Installed:
    return _probe(settings.python or sys.executable, (os.environ | settings.env).get("PYTHONPATH", ""))


def missing_packages(settings: Model, names: list[str]) -> list[str]:
    missing = [name for name in names if name not in find_installed(settings).packages]
    if missing:
        _probe.cache_clear()  # the user may install them and reload
    return missing


@cache
def _probe(python: str, path: str) -> Installed:
    try:
        environment = os.environ | {"PYTHONPATH": path}
        done = subprocess.run([python, "-c", _PROBE], env=environment, capture_output=True, timeout=60, check=True)
        return Installed(python, *json.loads(done.stdout.splitlines()[-1]))
    except (OSError, subprocess.SubprocessError, ValueError, IndexError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it does not answer as Python does"
        raise SetupError(f"`python`: {python} cannot be used ({cause}); give the path of an interpreter") from error

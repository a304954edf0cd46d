"""The ranks of the adapters that a model has when it is planned. Only their small config files are read."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from router.adapters.folders import MAX_CONFIG_BYTES, PEFT, TRITON, list_names
from router.config.schema import Adapters
from router.core.errors import SetupError
from router.model.files import fetch


def read_ranks(adapters: Adapters, store: Path) -> list[int]:
    """What cannot be read is left out. The catalogue says what is wrong with it, once the router runs."""
    return [rank for folder in _folders(adapters, store) if (rank := _rank(folder)) > 0]


def _folders(adapters: Adapters, store: Path) -> Iterator[Path]:
    for root in [store / "kept", *([Path(adapters.dir)] if adapters.dir else [])]:
        with suppress(OSError):
            yield from [root / name for name in list_names(root)]
    for source in adapters.hub.values():
        with suppress(SetupError):
            yield fetch(source, "adapters.hub", weights=False)


def _rank(folder: Path) -> int:
    with suppress(Exception):  # a damaged file can make either parser raise nearly anything
        if _is_config(path := folder / PEFT.config):
            return int(json.loads(path.read_bytes())["r"])
        if _is_config(path := folder / TRITON.config):
            return int(np.load(path)[..., 2].max())
    return 0


def _is_config(path: Path) -> bool:
    return path.is_file() and path.stat().st_size <= MAX_CONFIG_BYTES

"""Checks adapters against the model that an existing server runs, where its checkpoint is on this host too."""

import os
from collections import defaultdict
from pathlib import Path

from huggingface_hub import snapshot_download

from router.adapters.peft_format import module_sizes
from router.core.errors import SetupError, invalid
from router.model.shape import read_shape
from router.sizing.linears import Linears, checkpoint_linears, place


def find_linears(source: str) -> Linears:
    """`source` is the server's word: a folder or a hub name. Nothing is downloaded, and what is not here is empty."""
    try:
        folder = Path(source if os.path.isdir(source) else _cached(source))
        return checkpoint_linears(folder, read_shape(folder))
    except OSError, ValueError, SetupError:
        return {}


def _cached(name: str) -> str:
    # Servers download only the files that they need, and without a pattern the hub client refuses such a snapshot.
    return snapshot_download(name, local_files_only=True, allow_patterns=["config.json"])


def check_fit(adapter_folder: str, linears: Linears) -> None:
    """Modules are matched by layer and short name, since servers rename the rest of a path in ways of their own."""
    sizes: defaultdict[tuple[int | None, str], set[tuple[int, int]]] = defaultdict(set)
    for path, found in linears.items():
        sizes[place(path)].add(found)
    modules = {module for _, module in sizes}
    for path, found in module_sizes(Path(adapter_folder)).items():
        if place(path)[1] in modules and ".experts." not in path and found not in sizes[place(path)]:
            raise invalid(
                f"{path} maps {found[0]} to {found[1]} features, and the server's model has no such module; "
                "was it trained on another model?"
            )

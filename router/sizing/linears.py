"""The linear modules in a model's layers, which are what an adapter changes."""

import re
from pathlib import Path

from safetensors import SafetensorError, safe_open

from router.core.errors import SetupError
from router.model.shape import Shape, read_json
from router.plan import EngineSpec

Linears = dict[str, tuple[int, int]]  # a module's full path -> its inputs and outputs

PARTS = ("attention", "MLP", "expert")  # an engine applies adapters to each by code of its own, and can miss one
_ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")


def place(path: str) -> tuple[int | None, str]:
    """A module's layer, if it is in one, and its short name."""
    layer = re.search(r"(?:^|\.)(\d{1,6})\.", path)
    return int(layer[1]) if layer else None, path.rpartition(".")[2]


def part_of(path: str) -> str:
    return "attention" if re.search("attn|attention", path) else "expert" if ".experts." in path else "MLP"


def read_linears(spec: EngineSpec) -> Linears:
    """From the checkpoint's headers. A built engine has none, and is taken to have a Llama's modules."""
    return checkpoint_linears(Path(spec.folder), spec.shape) or {
        f"model.layers.{layer}.{'self_attn' if module in _ATTENTION else 'mlp'}.{module}": sizes
        for layer in range(spec.shape.layers)
        for module, sizes in spec.shape.linears().items()
    }


def checkpoint_linears(folder: Path, shape: Shape) -> Linears:
    usual = shape.linears()
    transposed = read_json(folder / "config.json").get("model_type") == "gpt2"
    linears: Linears = {}
    for file in sorted(folder.glob("model*.safetensors")):
        try:
            with safe_open(file, "np") as tensors:
                headers = {name: tensors.get_slice(name) for name in tensors.keys()}  # noqa: SIM118
                found = {name: (header.get_dtype(), header.get_shape()) for name, header in headers.items()}
        except (OSError, SafetensorError) as error:
            raise SetupError(f"{file} cannot be read ({error}); download the model again") from error
        for name, (dtype, sizes) in found.items():
            path, _, kind = name.rpartition(".")
            layer, module = place(path)
            if layer is None or len(sizes) != 2:
                continue
            if kind == "weight" and dtype in ("F16", "BF16", "F32"):
                linears[path] = (sizes[0], sizes[1]) if transposed else (sizes[1], sizes[0])
            elif module in usual:  # quantised weights are packed, so their own shape says nothing
                linears[path] = usual[module]
    return linears

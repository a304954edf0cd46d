"""What an adapter must fit: the base model's linear modules, and the workers' limits."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from router.config.schema import Adapters
from router.errors import SetupError, invalid, quote
from router.model.shape import read_json
from router.plan import EngineSpec

Array = NDArray[Any]
Linears = dict[str, tuple[int, int]]  # a module's full path -> its inputs and outputs

FLOATS: dict[str, np.dtype[Any]] = {"F16": np.dtype("f2"), "BF16": np.dtype(ml_dtypes.bfloat16), "F32": np.dtype("f4")}
ATTENTION = ("q_proj", "k_proj", "v_proj", "o_proj")


@dataclass(frozen=True)
class Base:
    linears: Linears | None  # None: the model is on existing servers
    max_rank: int | None
    modules: list[str]  # empty: any
    half: bool = False  # the engine computes in float16
    enabled: bool = True

    def check_rank(self, rank: int) -> None:
        if rank < 1:
            raise invalid(f"its rank is {rank}, and must be at least 1")
        if self.max_rank and rank > self.max_rank:
            raise invalid(
                f"Invalid low_rank ({rank}). low_rank must be smaller than mMaxLowRank ({self.max_rank}). "
                "Raise `adapters.max_rank`"
            )

    def check_module(self, module: str, shown: str) -> None:
        if self.modules and module not in self.modules:
            enabled = ", ".join(self.modules)
            raise invalid(f"lora module {shown} not enabled for this model; `adapters.modules` is {enabled}")

    def check_values(self, values: Array, shown: str, scale: float = 1.0) -> None:
        if not np.isfinite(values).all():
            raise invalid(f"{shown} holds NaN or infinite values; use a checkpoint from before training diverged")
        if self.half and float(np.abs(values.astype("f4")).max()) * max(scale, 1) > float(np.finfo("f2").max):
            raise invalid(f"{shown} holds values too large for float16; serve the model with `dtype: bfloat16`")

    def check_sizes(self, path: str, sizes: tuple[int, int]) -> None:
        if self.linears is None:
            return
        # A checkpoint saved without its head lacks the first part of each path.
        wanted = self.linears.get(path) or self.linears.get(path.partition(".")[2])
        if wanted is None:
            raise invalid(f"the base model has no linear module {quote(path)}; was it trained on another model?")
        if sizes != wanted:
            raise invalid(
                f"{path} maps {sizes[0]} to {sizes[1]} features, but the base model's maps {wanted[0]} to "
                f"{wanted[1]}; was it trained on another model?"
            )


def place(path: str) -> tuple[int | None, str]:
    """A module's layer, if it is in one, and its short name."""
    layer = re.search(r"(?:^|\.)(\d{1,6})\.", path)
    return int(layer[1]) if layer else None, path.rpartition(".")[2]


def read_base(settings: Adapters, spec: EngineSpec | None) -> Base:
    if spec is None:
        return Base(None, settings.max_rank, settings.modules or [])
    if spec.slots is None:
        return Base(None, None, [], enabled=False)
    linears = _checkpoint_linears(spec) or {
        f"model.layers.{layer}.{'self_attn' if module in ATTENTION else 'mlp'}.{module}": sizes
        for layer in range(spec.shape.layers)
        for module, sizes in spec.shape.linears().items()
    }
    dtype = spec.shape.dtype if spec.dtype == "auto" else spec.dtype
    return Base(linears, spec.slots.max_rank, spec.slots.modules, half=dtype == "float16")


def _checkpoint_linears(spec: EngineSpec) -> Linears:
    folder, usual = Path(spec.folder), spec.shape.linears()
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
            if kind == "weight" and dtype in FLOATS:
                linears[path] = (sizes[0], sizes[1]) if transposed else (sizes[1], sizes[0])
            elif module in usual:  # quantised weights are packed, so their own shape says nothing
                linears[path] = usual[module]
    return linears

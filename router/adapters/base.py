"""What an adapter must fit: the base model's linear modules, and the workers' limits."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from router.config.schema import Adapters
from router.core.errors import invalid, quote
from router.plan import EngineSpec
from router.sizing.linears import Linears, read_linears

Array = NDArray[Any]

FLOATS: dict[str, np.dtype[Any]] = {"F16": np.dtype("f2"), "BF16": np.dtype(ml_dtypes.bfloat16), "F32": np.dtype("f4")}


@dataclass(frozen=True)
class Base:
    linears: Linears | None  # None: the model is on existing servers
    max_rank: int | None
    modules: list[str]  # empty: any
    half: bool = False  # the engine computes in float16
    enabled: bool = True
    every_layer: bool = False  # the engine fails on an adapter that leaves a layer out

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


def read_base(settings: Adapters, spec: EngineSpec | None) -> Base:
    if spec is None:
        return Base(None, settings.max_rank, settings.modules or [])
    if spec.slots is None:
        return Base(None, None, [], enabled=False)
    dtype = spec.shape.dtype if spec.dtype == "auto" else spec.dtype
    return Base(
        read_linears(spec),
        spec.slots.max_rank,
        spec.slots.modules,
        half=dtype == "float16",
        every_layer=spec.engine == "trtllm",
    )

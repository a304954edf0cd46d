"""Adapters, added to the outputs of the model's linear modules.

peft's own mixed batches copy a list of rows to the GPU, and wait for it, for each adapter in each module. Here an
adapter's rows are a slice, so a step never waits.
"""

import math
import re
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peft.utils.other import get_pattern_key
from safetensors.torch import load_file
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from router.model.shape import read_json
from router.sizing.linears import Linears

_TENSOR_NAME = re.compile(r"base_model\.model\.(.+)\.(lora_[AB])\.weight")


class _Update(NamedTuple):
    down: Tensor  # [inputs, rank]
    up: Tensor  # [rank, outputs]
    scale: float


Updates = dict[str, _Update]  # one adapter, by its modules' paths


class Lora:
    def __init__(self, model: Any) -> None:
        self._dtype, self._device = model.dtype, model.device
        head = model.get_output_embeddings()  # it sees only some rows of a batch
        linears = ((path, module) for path, module in model.named_modules() if module is not head)
        self._modules = {path: module for path, module in linears if isinstance(module, torch.nn.Linear | Conv1D)}
        self._hooked: set[str] = set()
        self._loaded: dict[str, Updates] = {}
        self._runs: list[tuple[Updates, slice]] = []
        self._rows = 0

    def linears(self) -> Linears:
        return {path: _sizes(module) for path, module in self._modules.items()}

    def read(self, folder: str) -> Updates:
        """Into host memory. Safe beside a running step."""
        config = read_json(Path(folder, "adapter_config.json"))
        halves: dict[str, dict[str, Tensor]] = {}
        for name, tensor in load_file(Path(folder, "adapter_model.safetensors")).items():
            if not (match := _TENSOR_NAME.fullmatch(name)) or match[1] not in self._modules:
                raise ValueError(f"its tensor {name} matches no linear module in the model's layers")
            halves.setdefault(match[1], {})[match[2]] = tensor.to(self._dtype, copy=True)  # else it maps the file
        if not halves or "r" not in config:
            raise ValueError("it has no tensors, or no rank in adapter_config.json")
        return {path: self._update(path, tensors, config) for path, tensors in halves.items()}

    def add(self, name: str, adapter: Updates) -> None:
        def put(tensor: Tensor) -> Tensor:
            return tensor.to(self._device, non_blocking=True)

        self._loaded[name] = {path: _Update(put(down), put(up), scale) for path, (down, up, scale) in adapter.items()}
        for path in adapter.keys() - self._hooked:
            self._hooked.add(path)
            self._modules[path].register_forward_hook(partial(self._apply, path))

    def remove(self, name: str) -> None:
        del self._loaded[name]
        self._runs = []

    def choose(self, names: list[str | None]) -> None:
        """The adapter for each row of the next batch. It is quickest with each adapter's rows together."""
        self._runs, self._rows = [], 0
        for name, run in groupby(names):
            start, self._rows = self._rows, self._rows + len(list(run))
            if name:
                self._runs.append((self._loaded[name], slice(start, self._rows)))

    def _apply(self, path: str, module: Any, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        if runs := [(adapter[path], rows) for adapter, rows in self._runs if path in adapter]:
            # These fail for a module that sees only some rows, as an expert does.
            inputs = arguments[0].reshape(self._rows, arguments[0].shape[-1])
            outputs = output.view(self._rows, output.shape[-1])
            for (down, up, scale), rows in runs:
                outputs[rows].addmm_(inputs[rows] @ down, up, alpha=scale)

    def _update(self, path: str, tensors: dict[str, Tensor], config: dict[str, Any]) -> _Update:
        def setting(name: str, pattern_name: str) -> Any:
            pattern = config.get(pattern_name) or {}
            return pattern.get(get_pattern_key(list(pattern), path), config[name])

        rank, (inputs, outputs) = setting("r", "rank_pattern"), _sizes(self._modules[path])
        for half, shape in (("lora_A", (rank, inputs)), ("lora_B", (outputs, rank))):
            if half not in tensors or tensors[half].shape != shape:
                raise ValueError(f"{path} needs a {half} of shape {list(shape)}")
        scale = setting("lora_alpha", "alpha_pattern") / (math.sqrt(rank) if config.get("use_rslora") else rank)
        return _Update(tensors["lora_A"].T, tensors["lora_B"].T, scale)


def _sizes(module: Any) -> tuple[int, int]:
    """Its inputs and outputs."""
    return (module.nx, module.nf) if isinstance(module, Conv1D) else (module.in_features, module.out_features)

"""Adapters as peft layers inside the model."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from router.model.shape import read_json

_TENSOR_NAME = re.compile(r"base_model\.model\.(.+)\.(lora_[AB])\.weight")
# The router has refused adapters that need more; some other settings would make peft change the base model.
_SETTINGS = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "fan_in_fan_out")


@dataclass(slots=True)
class HostAdapter:
    settings: dict[str, Any]
    modules: dict[str, dict[str, Tensor]]  # a module's path -> its lora_A and lora_B


class Lora:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._dtype, self._device = model.dtype, model.device
        head = model.get_output_embeddings()  # it sees only some rows of a batch
        self._paths = {path for path, module in model.named_modules() if _is_linear(module) and module is not head}
        self._layers: set[Any] = set()
        self._names: list[str] = []

    def read(self, folder: str) -> HostAdapter:
        """Safe beside a running step."""
        config = read_json(Path(folder, "adapter_config.json"))
        modules: dict[str, dict[str, Tensor]] = {}
        for name, tensor in load_file(Path(folder, "adapter_model.safetensors")).items():
            if not (match := _TENSOR_NAME.fullmatch(name)) or match[1] not in self._paths:
                raise ValueError(f"its tensor {name} matches no linear module in the model's layers")
            modules.setdefault(match[1], {})[match[2]] = tensor.to(self._dtype, copy=True)  # else it maps the file
        if not modules or "r" not in config:
            raise ValueError("it has no tensors, or no rank in adapter_config.json")
        return HostAdapter({name: config[name] for name in _SETTINGS if config.get(name) is not None}, modules)

    def add(self, name: str, adapter: HostAdapter) -> None:
        targets = "|".join(map(re.escape, adapter.modules))
        config = peft.LoraConfig(**adapter.settings, target_modules=targets, init_lora_weights=False)
        try:
            peft.inject_adapter_in_model(config, self._model, name, low_cpu_mem_usage=True)
            for path, tensors in adapter.modules.items():
                for half in ("lora_A", "lora_B"):
                    linear = self._model.get_submodule(f"{path}.{half}.{name}")
                    if half not in tensors or tensors[half].shape != linear.weight.shape:
                        raise ValueError(f"{path} needs a {half} of shape {list(linear.weight.shape)}")
                    linear.weight = torch.nn.Parameter(tensors[half].to(self._device), requires_grad=False)
        except Exception:
            self._hook_new_layers()
            self.remove(name)
            raise
        self._hook_new_layers()

    def remove(self, name: str) -> None:
        for layer in self._layers:
            layer.delete_adapter(name)
        getattr(self._model, "peft_config", {}).pop(name, None)

    def choose(self, names: list[str | None]) -> None:
        """The adapter for each row of the next batch."""
        self._names = [name or "__base__" for name in names]

    def _hook_new_layers(self) -> None:
        """PeftModel would walk the whole model at every step to do this."""
        for layer in self._model.modules():
            if isinstance(layer, LoraLayer) and layer not in self._layers:
                self._layers.add(layer)
                layer.register_forward_pre_hook(self._pass_names, with_kwargs=True)

    def _pass_names(self, layer: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return args, kwargs | {"adapter_names": self._names}


def _is_linear(module: Any) -> bool:
    return isinstance(module, torch.nn.Linear | Conv1D)

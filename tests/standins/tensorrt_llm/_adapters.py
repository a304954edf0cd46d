"""Adapters: the loader, which forgets none, and the two pools of pages."""

import math
import re
import time
import zlib
from dataclasses import dataclass

import ml_dtypes  # noqa: F401  (numpy then reads bfloat16)
import numpy as np
from safetensors.numpy import load_file

from . import _settings
from ._model import read

_MODULES = {"q_proj": "attn_q", "k_proj": "attn_k", "v_proj": "attn_v", "o_proj": "attn_dense"}
_MODULES |= {"gate_proj": "mlp_h_to_4h", "down_proj": "mlp_4h_to_h", "up_proj": "mlp_gate"}
_QKV = {"attn_q", "attn_k", "attn_v"}


@dataclass(frozen=True)
class Adapter:
    id: int
    rank: int
    pages: int
    effect: int  # what it does to every token's keys and values; 0 is nothing
    layers: frozenset[int]


class Adapters:
    def __init__(self, model, args):
        self._model, lora, peft = model, args.lora_config, args.peft_cache_config
        self.max_rank, self.max_loras = lora.max_lora_rank, lora.max_loras or math.inf
        self._targets = set(lora.lora_target_modules or model.widths) & set(model.widths)
        self._loaded = {}
        self.gpu_bytes = self.host_bytes = 0

        # A row is as wide as the narrowest module, and the pools charge every module as the widest.
        widths = [model.widths[name] for name in self._targets | (_QKV if self._targets & _QKV else set())]
        self._row, self._stage_layers = min(widths), math.ceil(model.layers / args.pipeline_parallel_size)
        optimal, largest = (min(rank, self.max_rank) for rank in (peft.optimal_adapter_size, peft.max_adapter_size))
        self._page_rows = max(
            optimal * self._stage_layers * sum(map(self._rows, widths)), self._rows(largest * max(widths))
        )
        slot_rows = self.max_rank * model.layers * len(widths) * self._rows(max(widths))
        self.gpu_pages, self.host_pages = (
            math.ceil(slots * slot_rows / self._page_rows) if slots else math.inf
            for slots in (lora.max_loras, lora.max_cpu_loras)
        )

    def load(self, request):
        """The id alone says whether the files are read."""
        if request.lora_int_id not in self._loaded:
            time.sleep(_settings.FIRST_USE_S)
            self._loaded[request.lora_int_id] = self._read(request)
        return self._loaded[request.lora_int_id]

    def _read(self, request):
        config = read(request.lora_path, "adapter_config.json")
        tensors = load_file(f"{request.lora_path}/adapter_model.safetensors")
        rank, effect, modules = config["r"], 0, []
        scale = config["lora_alpha"] / (math.sqrt(rank) if config.get("use_rslora") else rank)
        for name, down in sorted(tensors.items()):
            found = re.search(r"layers\.(\d+)\..*\.(\w+)\.lora_A", name)
            if not found or (module := _MODULES.get(found[2])) not in self._targets:
                continue
            up = tensors[name.replace("lora_A", "lora_B")]
            modules.append((int(found[1]), module, down.size + up.size))
            change = scale * (up.astype(float) @ (down.astype(float) @ np.sin(np.arange(1, down.shape[1] + 1))))
            skipped = self._model.ignores_adapters or (self._model.ignores_mlp_adapters and module.startswith("mlp"))
            if change.any() and not skipped:
                effect = zlib.crc32(f"{found[1]}{module}".encode() + change.astype("float32").tobytes(), effect)
        self._keep_copies([values for _, _, values in modules])
        local = [rank * self._model.widths[module] for layer, module, _ in modules if layer < self._stage_layers]
        return Adapter(
            request.lora_int_id, rank, self._pages(local), effect, frozenset(module[0] for module in modules)
        )

    def _keep_copies(self, sizes):
        self.host_bytes += (
            len(sizes) * max(sizes, default=0) * self._model.value_bytes
        )  # each module is padded to the largest
        if self.host_bytes > _settings.SPARE_HOST_BYTES:
            raise MemoryError("DefaultCPUAllocator: can't allocate memory")
        if _settings.LEAKS_ON_GPU:
            self.gpu_bytes += sum(sizes) * self._model.value_bytes
            if self.gpu_bytes > _settings.SPARE_GPU_BYTES or len(self._loaded) >= _settings.LIFETIME:
                raise MemoryError("CUDA out of memory")

    def _rows(self, values):
        return math.ceil(values / self._row)

    def _pages(self, modules):
        """A module never straddles two pages."""
        pages, free = 0, 0
        for rows in map(self._rows, modules):
            pages, free = (pages, free - rows) if rows <= free else (pages + 1, self._page_rows - rows)
        return pages

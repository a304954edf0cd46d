"""TensorRT-LLM's pools of adapters, as its PEFT cache manager sizes them on each rank. For planning and for the worker.

A module's width is its inputs plus its outputs. A row is as wide as the narrowest module, and a page has the rows for
one adapter of rank 8. An adapter takes whole pages, by its own rank. But a pool is sized in LoRAs of `max_lora_rank` in
which every module counts as the widest, so it holds more adapters than `max_loras` says.
"""

from fractions import Fraction
from math import ceil, floor
from typing import Any

from msgspec.structs import replace

from router.core.errors import SetupError
from router.model.shape import TRTLLM_MODULES
from router.plan import EngineSpec, Slots

_QKV = {"attn_q", "attn_k", "attn_v"}
_PEFT_NAMES = {theirs: ours for ours, theirs in TRTLLM_MODULES.items()}


class LoraPool:
    def __init__(self, spec: EngineSpec, modules: list[str], max_lora_rank: int) -> None:
        settings = spec.engine_args.get("peft_cache_config") or {}
        # An adapter's file, and so its pages, have the modules in the order of their full names.
        in_order = sorted(modules, key=lambda name: (name.startswith("attn"), _PEFT_NAMES.get(name, name)))
        widths = [spec.shape.lora_width(_PEFT_NAMES.get(name, name), spec.tensor_parallel) for name in in_order]
        self._row, widest = min(widths), max(widths)
        self._row_bytes = self._row * spec.value_bytes
        self._widths = widths * ceil(spec.shape.layers / spec.pipeline_parallel)
        page_rank = min(settings.get("optimal_adapter_size") or 8, max_lora_rank)
        self._page_rows = max(page_rank * sum(map(self._rows, self._widths)), self._rows(max_lora_rank * widest))
        charged = len(_QKV.union(modules) if _QKV.intersection(modules) else modules)
        self._lora_rows = max_lora_rank * spec.shape.layers * charged * self._rows(widest)

    def size_bytes(self, loras: int) -> int:
        return self._pages(loras) * self._page_rows * self._row_bytes

    def slots_in(self, loras: int, slots: Slots) -> int:
        return floor(self._pages(loras) / self._slot_pages(slots))

    def loras_for(self, count: int, slots: Slots) -> int:
        """The fewest that hold `count` slots."""
        pages = ceil(count * self._slot_pages(slots))
        return (pages - 1) * self._page_rows // self._lora_rows + 1

    def _slot_pages(self, slots: Slots) -> Fraction:
        """In the worst mix of ranks."""
        sizes = range(1, slots.largest + 1)
        return max(Fraction(self._adapter_pages(min(size * slots.rank, slots.max_rank)), size) for size in sizes)

    def _adapter_pages(self, rank: int) -> int:
        pages, used = 1, 0
        for width in self._widths:
            rows = self._rows(rank * width)
            if used + rows > self._page_rows:  # a module never straddles two pages
                pages, used = pages + 1, 0
            used += rows
        return pages

    def _pages(self, loras: int) -> int:
        return ceil(loras * self._lora_rows / self._page_rows)

    def _rows(self, values: int) -> int:
        return ceil(values / self._row)


def keeps_cuda_graphs(spec: EngineSpec, mended: bool) -> bool:
    """Beside adapters. Before 1.3, a replayed graph takes no adapter, so decoding would use the base model."""
    return mended and not spec.shape.build and spec.engine_args.get("cuda_graph_config", {}) is not None


def lora_config(spec: EngineSpec, slots: Slots, cuda_graphs: bool) -> dict[str, Any]:
    """The smallest pools that hold the slots, with the user's own `lora_config` on top."""
    own, build = spec.engine_args.get("lora_config") or {}, spec.shape.build
    slots = served(slots, cuda_graphs)
    modules = own.get("lora_target_modules") or (build and build.lora_modules) or library_modules(slots)
    rank = own.get("max_lora_rank") or slots.max_rank
    pool = LoraPool(spec, modules, rank)
    # Under CUDA graphs, `max_loras` is also the most adapters in a batch.
    gpu = own.get("max_loras") or max(pool.loras_for(slots.gpu, slots), slots.gpu if cuda_graphs else 0)
    host = own.get("max_cpu_loras") or max(pool.loras_for(slots.host, slots), gpu)
    return {"lora_target_modules": modules, "max_lora_rank": rank, "max_loras": gpu, "max_cpu_loras": host}


def pool_of(spec: EngineSpec, config: dict[str, Any]) -> LoraPool:
    return LoraPool(spec, config["lora_target_modules"], config["max_lora_rank"])


def served(slots: Slots, cuda_graphs: bool) -> Slots:
    """Under CUDA graphs an adapter cannot spread over several slots. Without them, the largest must always fit."""
    if cuda_graphs:
        return replace(slots, max_rank=slots.rank)
    return replace(slots, gpu=max(slots.gpu, slots.largest), host=max(slots.host, slots.largest))


def library_modules(slots: Slots) -> list[str]:
    if unknown := [name for name in slots.modules if name not in TRTLLM_MODULES]:
        raise SetupError(f"adapters.modules: TensorRT-LLM has no {unknown[0]!r}; use {', '.join(TRTLLM_MODULES)}")
    return [TRTLLM_MODULES[name] for name in slots.modules]

"""The keywords of TensorRT-LLM that bear on memory. The plan honours them within the budget."""

from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct, field

from router.config.schema import Count, Model, Positive
from router.core.errors import SetupError

_Bytes = Annotated[int, Meta(ge=0)]


class _KvCache(Struct):
    max_tokens: Count | None = None
    max_gpu_total_bytes: _Bytes | None = None
    free_gpu_memory_fraction: Positive | None = None
    host_cache_size: _Bytes | None = None  # for each rank
    max_attention_window: list[Count] | None = None
    enable_block_reuse: bool = True
    dtype: str = "auto"


class _PeftCache(Struct):
    device_cache_percent: Positive | None = None
    host_cache_size: Count | None = None
    optimal_adapter_size: Count | None = None


class _Lora(Struct):
    max_loras: Count | None = None
    max_cpu_loras: Count | None = None
    max_lora_rank: Count | None = None
    lora_target_modules: list[str] = []


class EngineArgs(Struct):
    kv_cache_config: _KvCache = field(default_factory=_KvCache)
    peft_cache_config: _PeftCache = field(default_factory=_PeftCache)
    lora_config: _Lora | None = None
    max_num_tokens: Count | None = None
    disable_overlap_scheduler: bool | None = None
    attn_backend: str = ""


def read_engine_args(settings: Model) -> EngineArgs:
    try:
        return msgspec.convert(settings.engine_args, EngineArgs)
    except msgspec.ValidationError as error:
        raise SetupError(f"engine_args: {error}") from error


def without_sizes(engine_args: dict[str, Any]) -> dict[str, Any]:
    """The plan has turned these into `kv_cache_tokens` and slots; passed on as well, they would override it."""
    used = {"kv_cache_config": ("max_tokens",), "peft_cache_config": ("device_cache_percent", "host_cache_size")}
    left = dict(engine_args)
    for section, keys in used.items():
        if others := {key: value for key, value in left.pop(section, {}).items() if key not in keys}:
            left[section] = others
    return left

"""The memory plan in the library's terms: the KV cache and the adapter pools."""

from typing import Any

from router.core.errors import SetupError
from router.plan import EngineSpec, Slots
from router.sizing import kv_cache, lora_pool


def memory_args(spec: EngineSpec, cuda_graphs: bool) -> dict[str, Any]:
    """Keywords for the constructor, before `engine_args` are merged in."""
    # Left unset, the host tier's size is 1.3's own choice, which no plan has counted.
    host_tier = {"host_cache_size": spec.host_kv_cache_tokens * kv_cache.token_bytes(spec)}
    args: dict[str, Any] = {"kv_cache_config": _kv_cache_size(spec) | host_tier}
    if slots := _slots(spec):
        args["lora_config"] = lora_pool.lora_config(spec, slots, cuda_graphs)
        args["peft_cache_config"] = {"max_adapter_size": max(64, slots.max_rank)}
    return args


def _kv_cache_size(spec: EngineSpec) -> dict[str, float]:
    if spec.kv_cache_fraction:
        return {"free_gpu_memory_fraction": spec.kv_cache_fraction}
    if not (tokens := spec.kv_cache_tokens):
        return {}
    # With several windows, a count of tokens does not say how much memory is meant.
    cap = {"max_gpu_total_bytes": kv_cache.size_bytes(spec, tokens)} if spec.kv_windows else {"max_tokens": tokens}
    # The smaller of the two wins, and a share of what is free depends on who loaded first.
    return {**cap, "free_gpu_memory_fraction": 0.99}


def check_lora(spec: EngineSpec, args: dict[str, Any]) -> None:
    if not (slots := _slots(spec)) or not (lora := args.get("lora_config")):
        return
    if missing := set(lora_pool.library_modules(slots)) - set(lora["lora_target_modules"]):
        raise SetupError(
            f"TensorRT-LLM would skip adapters' weights for {', '.join(sorted(missing))}, which are not among "
            "its `lora_target_modules`; narrow `adapters.modules`"
        )
    build = spec.shape.build
    for most in (build and build.max_lora_rank, spec.engine_args.get("lora_config", {}).get("max_lora_rank")):
        if most and most < slots.max_rank:
            raise SetupError(f"TensorRT-LLM's `max_lora_rank` is {most}; lower `adapters.max_rank` to that")
    if not 0 < (lora["max_loras"] or 0) <= (lora["max_cpu_loras"] or 0):
        raise SetupError("engine_args: `lora_config` needs `max_loras`, and a `max_cpu_loras` at least as large")


def slot_limits(spec: EngineSpec, args: dict[str, Any], cuda_graphs: bool) -> dict[str, Any]:
    """The fields of `Limits` that describe slots, given the constructor's final keywords."""
    if not (slots := _slots(spec)) or not (lora := args.get("lora_config")):
        return {}
    slots, pool = lora_pool.served(slots, cuda_graphs), lora_pool.pool_of(spec, lora)
    # The user's own `lora_config` may hold less than was planned.
    gpu = min(slots.gpu, pool.slots_in(lora["max_loras"], slots), lora["max_loras"] if cuda_graphs else slots.gpu)
    if gpu < slots.largest:
        raise SetupError(f"engine_args: `lora_config.max_loras` holds no adapter of rank {slots.max_rank}; raise it")
    return {
        "gpu_slots": gpu,
        "host_slots": min(slots.host, pool.slots_in(lora["max_cpu_loras"], slots)),
        "slot_rank": slots.rank,
        "max_rank": slots.max_rank,
        "adapter_lifetime": slots.lifetime,
        "lifetime_rank": slots.lifetime_rank,
    }


def _slots(spec: EngineSpec) -> Slots | None:
    """None where the library would ignore a request's adapter."""
    build = spec.shape.build
    return spec.slots if not build or build.max_lora_rank else None

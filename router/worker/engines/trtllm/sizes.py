"""The memory plan in the library's terms: the KV cache and the adapter pools."""

from typing import Any

from router.errors import SetupError
from router.model.shape import TRTLLM_MODULES
from router.plan import EngineSpec, Slots


def memory_args(spec: EngineSpec, cuda_graphs: bool) -> dict[str, Any]:
    """Keywords for the constructor, before `engine_args` are merged in."""
    build, args = spec.shape.build, {}
    if spec.kv_cache_tokens:
        # The smaller of the two wins, and a share of what is free depends on who loaded first.
        args["kv_cache_config"] = {"max_tokens": spec.kv_cache_tokens, "free_gpu_memory_fraction": 0.99}
    if slots := _slots(spec):
        return args | {
            "lora_config": {
                "lora_target_modules": build.lora_modules if build else _library_modules(slots),
                "max_lora_rank": slots.max_rank,
                "max_loras": slots.gpu,
                "max_cpu_loras": slots.host,
            },
            "peft_cache_config": {"max_adapter_size": max(64, slots.max_rank)},
        }
    return args


def check_lora(spec: EngineSpec, args: dict[str, Any]) -> None:
    if not (slots := _slots(spec)) or not (lora := args.get("lora_config")):
        return
    if missing := set(_library_modules(slots)) - set(lora["lora_target_modules"]):
        raise SetupError(
            f"TensorRT-LLM would skip adapters' weights for {', '.join(sorted(missing))}, which are not among "
            "its `lora_target_modules`; narrow `adapters.modules`"
        )
    build = spec.shape.build
    most = min(lora["max_lora_rank"], (build and build.max_lora_rank) or slots.max_rank)
    if most < slots.max_rank:
        raise SetupError(f"TensorRT-LLM's `max_lora_rank` is {most}; lower `adapters.max_rank` to that")
    if not 0 < (lora["max_loras"] or 0) <= (lora["max_cpu_loras"] or 0):
        raise SetupError("engine_args: `lora_config` needs `max_loras`, and a `max_cpu_loras` at least as large")


def slot_limits(spec: EngineSpec, args: dict[str, Any], cuda_graphs: bool, leaks: bool) -> dict[str, Any]:
    """The fields of `Limits` that describe slots, given the constructor's final keywords."""
    if not (slots := _slots(spec)) or not (lora := args.get("lora_config")):
        return {}
    return {
        "gpu_slots": lora["max_loras"],
        "host_slots": lora["max_cpu_loras"],
        "slot_rank": slots.rank,
        "max_rank": lora["max_lora_rank"],
        "adapter_lifetime": slots.lifetime if leaks else None,
    }


def _slots(spec: EngineSpec) -> Slots | None:
    """None where the library would ignore a request's adapter."""
    build = spec.shape.build
    return spec.slots if not build or build.max_lora_rank else None


def _library_modules(slots: Slots) -> list[str]:
    if unknown := [name for name in slots.modules if name not in TRTLLM_MODULES]:
        raise SetupError(f"adapters.modules: TensorRT-LLM has no {unknown[0]!r}; use {', '.join(TRTLLM_MODULES)}")
    return [TRTLLM_MODULES[name] for name in slots.modules]

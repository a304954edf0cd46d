"""The plan as `check --json` prints it. Keys are named one by one, so that they stay, and no secret gets out."""

from typing import Any

from router.cli.plan_view import public_url
from router.plan import Plan, WorkerPlan

_GPU = ("index", "mig", "uuid", "name", "total_bytes", "free_bytes")
_LIMITS = ("tensor_parallel", "pipeline_parallel", "max_batch_size", "max_seq_len", "kv_cache_tokens")
_SLOTS = ("gpu", "host", "lifetime", "lifetime_rank", "rank", "max_rank", "modules")
_MEMORY = ("weights_bytes", "runtime_bytes", "adapters_bytes", "kv_cache_bytes")
_HOST_MEMORY = ("host_adapters_bytes", "host_kv_cache_bytes")


def plan_json(plan: Plan) -> dict[str, Any]:
    return {
        "models": [
            {
                "name": model.name,
                "engine": model.engine,
                "workers": [_worker(worker) for worker in model.workers],
                "notes": model.notes,
            }
            for model in plan.models
        ],
        "gpus": [_pick(gpu, _GPU) for gpu in plan.gpus],
        "host": _pick(plan.host, ("total_bytes", "free_bytes")),
        "notes": plan.notes,
    }


def _worker(worker: WorkerPlan) -> dict[str, Any]:
    spec, memory = worker.spec, worker.memory
    return {
        "id": worker.id,
        "url": worker.url and public_url(worker.url),
        "gpus": worker.gpus,
        "nvlink": worker.nvlink,
        **_pick(spec, (*_LIMITS, "kv_cache_fraction", "host_kv_cache_tokens")),
        "slots": _pick(spec.slots, _SLOTS) if spec and spec.slots else None,
        "memory": memory and {"budget_bytes": spec and spec.gpu_memory_bytes, **_pick(memory, _MEMORY + _HOST_MEMORY)},
    }


def _pick(source: object, names: tuple[str, ...]) -> dict[str, Any]:
    return {name: None if source is None else getattr(source, name) for name in names}

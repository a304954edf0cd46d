"""How everything is, for `/admin/status`."""

import os
from typing import Any

import msgspec

from router.core.messages import Limits, SelfTest
from router.dispatch.pool import Pool
from router.dispatch.service import Service
from router.dispatch.worker import Worker


def describe(service: Service) -> dict[str, Any]:
    pools = service.pools.values()
    return {
        "router_pid": os.getpid(),
        "ready": service.ready,
        "closed": service.closed,
        "queued": sum(len(pool.scheduler.waiting) for pool in pools),
        "models": [_model(pool, service) for pool in pools],
        "workers": [_worker(worker, service.pool_of(worker)) for worker in service.workers.values()],
    }


def kv_used_tokens(worker: Worker) -> int | None:
    """An idle worker sends no reports, so its last one is out of date."""
    return worker.last_report.kv_used_tokens if worker.requests else 0


def _model(pool: Pool, service: Service) -> dict[str, Any]:
    return {
        "name": pool.name,
        "engine": pool.plan.engine,
        "aliases": [name for name, owner in service.names.items() if owner is pool and name != pool.name],
        "ready": pool.ready,
        "queued": len(pool.scheduler.waiting),
        "advice": pool.scheduler.advice(),
    }


def _worker(worker: Worker, pool: Pool) -> dict[str, Any]:
    process, load, name = worker.process, worker.load, pool.adapter_name
    limits = worker.limits if load else None
    gpu, host = (load.adapters.gpu, load.adapters.host) if load else ({}, {})
    return {
        "id": worker.id,
        "model": worker.pool.name,
        "state": worker.state,
        "pid": process.pid if process else None,
        "url": worker.plan.url,
        "gpus": worker.plan.gpus,
        "gpu_uuids": worker.plan.visible_devices.split(",") if worker.plan.gpus else [],
        "in_flight": len(worker.requests),
        "served": worker.served,
        "adapters": [name(key) for key in reversed(gpu | host)],  # the rest are on disk
        "adapter_tiers": {
            "running": [name(key) for key in load.adapters.running] if load else [],
            "gpu": [name(key) for key in reversed(gpu)],
            "host": [name(key) for key in reversed(host) if key not in gpu],
            "disk": [name(key) for key in reversed(worker.adapters_used) if key not in host and key not in gpu],
        },
        "gpu_slots": load.capacity.gpu_slots if load else None,
        "host_slots": load.capacity.host_slots if load else None,
        "slot_rank": limits.slot_rank if limits and limits.gpu_slots else None,
        "max_batch_size": load.capacity.max_batch_size if load else None,
        "max_seq_len": worker.max_seq_len if load else None,
        "max_rank": ((limits or worker.server_limits).max_rank or None) if load else None,
        "prefix_cache": (limits or worker.server_limits).prefix_cache if load else None,
        "kv_cache_tokens": load.capacity.kv_cache_tokens if load else None,
        "host_kv_cache_tokens": limits.host_kv_cache_tokens if limits else None,
        "kv_used_tokens": kv_used_tokens(worker),
        "restarts": process.restarts if process else 0,
        "error": worker.error,
        "self_test": _self_test(limits) if limits else None,
    }


def _self_test(limits: Limits) -> dict[str, Any]:
    reuse = "prompts and answers" if limits.answer_cache else "prompts" if limits.prefix_cache else "nothing"
    measured = {"reused_after_cancel": reuse, "adapter_load_s": limits.adapter_load_s, "refused": limits.refused}
    return dict(msgspec.to_builtins(limits.self_test or SelfTest())) | measured

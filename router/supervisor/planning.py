"""Settles every default in the config."""

import os
import shlex

from router.config.schema import SERVER_ENGINES, Adapters, Config, Model
from router.model.files import fetch
from router.model.shape import read_shape
from router.model.tokenizer import find_tokenizer
from router.plan import EngineSpec, ModelPlan, Plan, Slots, WorkerPlan


def make_plan(config: Config) -> Plan:
    return Plan(config=config, models=[_plan_model(name, settings) for name, settings in config.models.items()])


def _plan_model(name: str, settings: Model) -> ModelPlan:
    engine, replicas = settings.engine or "torch", settings.replicas or 2
    if settings.urls:
        workers = [WorkerPlan(id=f"{name}-{n}", url=url) for n, url in enumerate(settings.urls)]
    elif engine in SERVER_ENGINES:
        command = shlex.split(settings.command) if isinstance(settings.command, str) else settings.command
        workers = [WorkerPlan(id=f"{name}-{n}", command=command) for n in range(replicas)]
    else:
        assert settings.model
        trust = settings.trust_remote_code
        folder = fetch(settings.model, "model", weights=engine != "sim", code=trust)
        tokenizer = fetch(settings.tokenizer, "tokenizer", weights=False, code=trust) if settings.tokenizer else folder
        shape, adapters = read_shape(folder), settings.adapters or Adapters()
        gpu_slots = adapters.gpu_slots or 8
        spec = EngineSpec(
            engine=engine,
            folder=str(folder),
            shape=shape,
            tokenizer=find_tokenizer(tokenizer, trust),
            dtype=settings.dtype,
            max_batch_size=settings.max_batch_size or 256,
            max_seq_len=settings.max_seq_len or shape.max_seq_len,
            kv_cache_tokens=settings.kv_cache_tokens,
            tensor_parallel=settings.tensor_parallel or 1,
            threads=max(1, (os.cpu_count() or 1) // replicas),
            slots=Slots(
                gpu=gpu_slots,
                host=adapters.host_slots or 4 * gpu_slots,
                max_rank=adapters.max_rank or 64,
                modules=adapters.modules or list(shape.linears()),
                lifetime=adapters.lifetime,
            ),
            engine_args=settings.engine_args,
        )
        workers = [WorkerPlan(id=f"{name}-{n}", spec=spec) for n in range(replicas)]
    return ModelPlan(name=name, settings=settings, engine=engine, workers=workers)

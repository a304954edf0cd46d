"""Settles every default in the config: the engine, each worker's GPUs, and its memory."""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from router.config.schema import SERVER_ENGINES, Adapters, Config, Model
from router.config.state import store_folder
from router.core.errors import SetupError
from router.plan import EngineSpec, Gpu, ModelPlan, Plan, WorkerPlan
from router.supervisor.adapter_ranks import read_ranks
from router.supervisor.budgets import Budgets, count_own_as_free, devices
from router.supervisor.gpus import find_gpus
from router.supervisor.host_budgets import HostBudgets, count_own_host_memory_as_free
from router.supervisor.host_memory import find_host_memory
from router.supervisor.installed import find_library
from router.supervisor.memory import Planner
from router.supervisor.placement import Demand, Group, has_nvlink, labels, place
from router.supervisor.specs import make_spec, unloadable_lora


@dataclass
class _Draft:
    plan: ModelPlan
    demand: Demand
    spec: EngineSpec | None  # None for a `command`
    old: ModelPlan | None  # the running model, if its workers can stay
    fresh: list[tuple[WorkerPlan, Group]]  # the workers that do not run yet
    adapter_ranks: list[int]  # of its catalogue


def make_plan(config: Config, running: Plan | None = None) -> Plan:
    """With `running`, workers whose settings have not changed stay exactly as they are."""
    wants_gpus = any(not model.urls and model.gpus != [] for model in config.models.values())
    gpus, host = find_gpus() if wants_gpus else [], find_host_memory()
    if running:
        count_own_as_free(gpus, running)
        count_own_host_memory_as_free(host, running)
    models, drafts = [], []
    for name, settings in config.models.items():
        old = _unchanged(running, name, settings)
        with _about(name):
            if settings.urls:
                models.append(_plan_urls(name, settings, old))
            else:
                drafts.append(
                    _draft(name, settings, old, gpus, store_folder(config.listen.grpc_port, name, settings.adapters))
                )
                models.append(drafts[-1].plan)
    place([draft.demand for draft in drafts], gpus)
    for draft in drafts:
        _make_workers(draft)
    budgets, host_budgets = Budgets(models, gpus), HostBudgets(models, host)
    for draft in drafts:
        with _about(draft.plan.name):
            _give_specs(draft, drafts, budgets, host_budgets)
    for draft in drafts:
        with _about(draft.plan.name):
            notes = [note for worker, _ in draft.fresh for note in host_budgets.give_tier(draft.plan, worker)]
            draft.plan.notes = list(dict.fromkeys(draft.plan.notes + notes))
    notes = _idle_notes(models, gpus) + host_budgets.notes()
    return Plan(config=config, models=models, gpus=gpus, host=host, notes=notes)


@contextmanager
def _about(name: str) -> Iterator[None]:
    try:
        yield
    except SetupError as error:
        raise SetupError(f"models.{name}: {error}") from error


def _unchanged(running: Plan | None, name: str, settings: Model) -> ModelPlan | None:
    def essence(model: Model) -> tuple[Model, bool]:
        return replace(model, replicas=None, urls=[], aliases=[], policy="cost"), bool(model.urls)

    models = running.models if running else []
    return next((old for old in models if old.name == name and essence(old.settings) == essence(settings)), None)


def _new_ids(name: str, old: ModelPlan | None) -> Iterator[str]:
    """Never the id of a running worker, which may still be draining."""
    taken = {worker.id for worker in old.workers} if old else set()
    return (worker_id for n in count() if (worker_id := f"{name}-{n}") not in taken)


def _plan_urls(name: str, settings: Model, old: ModelPlan | None) -> ModelPlan:
    if not settings.engine or settings.engine not in SERVER_ENGINES:
        raise SetupError("`urls` needs `engine: openai` or `engine: triton`")
    known, ids = {worker.url: worker for worker in old.workers} if old else {}, _new_ids(name, old)
    workers = [known.pop(url) if url in known else WorkerPlan(id=next(ids), url=url) for url in settings.urls]
    return ModelPlan(name=name, settings=settings, engine=settings.engine, workers=workers)


def _draft(name: str, settings: Model, old: ModelPlan | None, gpus: list[Gpu], store: Path) -> _Draft:
    if "CUDA_VISIBLE_DEVICES" in settings.env:
        raise SetupError("CUDA_VISIBLE_DEVICES in `env` would put every worker on the same GPUs; use `gpus`")
    if settings.engine in SERVER_ENGINES and not settings.command:
        raise SetupError(f"`engine: {settings.engine}` needs `urls` or `command`")
    spec, adapter_ranks = old.spec if old else None, []
    if not (old or settings.command):
        adapter_ranks = read_ranks(settings.adapters or Adapters(), store)
        spec = make_spec(settings, bool(gpus) and settings.gpus != [], adapter_ranks)
    ranks = spec.ranks if spec else (settings.tensor_parallel or 1) * (settings.pipeline_parallel or 1)
    held = [devices(worker, gpus) for worker in old.workers] if old else []
    demand = Demand(name, settings, ranks, [group for group in held if len(group) == ranks])
    engine = spec.engine if spec else settings.engine or "openai"
    plan = ModelPlan(name=name, settings=settings, engine=engine, workers=[], notes=list(old.notes) if old else [])
    return _Draft(plan, demand, spec, old, [], adapter_ranks)


def _make_workers(draft: _Draft) -> None:
    plan, command = draft.plan, draft.plan.settings.command
    staying, ids = list(draft.old.workers) if draft.old else [], _new_ids(plan.name, draft.old)
    try:
        words = shlex.split(command) if isinstance(command, str) else command
    except ValueError as error:
        raise draft.demand.refuse(f"`command` cannot be split into words: {error}") from error
    for group in draft.demand.groups:
        # UUIDs, because CUDA may number the GPUs differently from nvidia-smi.
        visible = ",".join(gpu.uuid for gpu in group)
        if worker := next((worker for worker in staying if worker.visible_devices == visible), None):
            staying.remove(worker)
        else:
            numbers, nvlink = [gpu.index for gpu in group], has_nvlink(group)
            worker = WorkerPlan(id=next(ids), command=words, gpus=numbers, visible_devices=visible, nvlink=nvlink)
            draft.fresh.append((worker, group))
        plan.workers.append(worker)


def _give_specs(draft: _Draft, drafts: list[_Draft], budgets: Budgets, host_budgets: HostBudgets) -> None:
    plan, spec = draft.plan, draft.spec
    notes = plan.notes + draft.demand.notes
    if spec and not spec.slots and (build := spec.shape.build) and build.max_lora_rank:
        notes.append(f"Adapters are off: {unloadable_lora(build)}.")
    if spec and draft.fresh:
        own = [(other.spec.ranks, worker) for other in drafts if other.spec for worker in other.plan.workers]
        on_gpu = bool(plan.workers[0].gpus)
        ranks = sum(ranks for ranks, worker in own if bool(worker.gpus) == on_gpu)
        spec = replace(spec, threads=max(1, len(os.sched_getaffinity(0)) // ranks))
        if on_gpu and spec.engine != "sim":
            notes += _fit_memory(draft, spec, budgets, host_budgets)
        else:
            for worker, _ in draft.fresh:
                worker.spec = spec
    plan.notes = notes


def _fit_memory(draft: _Draft, spec: EngineSpec, budgets: Budgets, host_budgets: HostBudgets) -> list[str]:
    settings = draft.plan.settings
    planner = Planner(spec, settings, find_library(spec, settings))
    shares = [budgets.share(settings, group) for _, group in draft.fresh]
    host_bytes = host_budgets.adapters_share(draft.fresh[0][0])
    notes = [] if draft.old else planner.settle(shares, host_bytes, draft.adapter_ranks)
    for (worker, group), share in zip(draft.fresh, shares, strict=True):
        worker.spec, worker.memory = planner.fit(share)
        notes += _choose_allreduce(worker.spec, settings, group)
    return notes


def _choose_allreduce(spec: EngineSpec, settings: Model, group: Group) -> list[str]:
    """Over PCIe, TensorRT-LLM's own all-reduce kernels have given wrong answers under load."""
    if spec.engine != "trtllm" or spec.tensor_parallel == 1 or "allreduce_strategy" in settings.engine_args:
        return []
    spec.engine_args = {key: value for key, value in spec.engine_args.items() if key != "allreduce_strategy"}
    if has_nvlink(group):
        return []
    if spec.shape.build:
        return [
            "A built engine has no `allreduce_strategy`, so groups without NVLink cannot be switched to NCCL. "
            "Run `trtllm-router verify` to check their answers under load."
        ]
    spec.engine_args["allreduce_strategy"] = "NCCL"
    return ["Groups without NVLink use `allreduce_strategy: NCCL`."]


def _idle_notes(models: list[ModelPlan], gpus: list[Gpu]) -> list[str]:
    used = [gpu for model in models for worker in model.workers for gpu in devices(worker, gpus)]
    idle = [gpu for gpu in gpus if gpu not in used]
    return [f"GPUs without a worker: {labels(idle)}. See `gpus`, `replicas` and `tensor_parallel`."] if idle else []

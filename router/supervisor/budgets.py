"""Divides each GPU's free memory among the workers on it, so that none depends on the order in which they load."""

from collections import Counter

from msgspec import Struct

from router.config.schema import Model
from router.core.errors import SetupError
from router.plan import Gpu, ModelPlan, Plan, WorkerPlan
from router.supervisor.footprint import GIB, gib

USABLE_SHARE = 0.98  # of a GPU's free memory, where no budget is given


class Budget(Struct):
    size_bytes: int
    origin: str  # why it is this size, and how to raise it
    whole_bytes: int = 0  # all that is free on each of its GPUs, if no other worker shares one


def devices(worker: WorkerPlan, gpus: list[Gpu]) -> list[Gpu]:
    return [gpu for uuid in worker.visible_devices.split(",") for gpu in gpus if gpu.uuid == uuid]


def claim_bytes(model: ModelPlan, worker: WorkerPlan) -> int | None:
    """The most that a worker takes on each of its GPUs; None if nothing has settled that."""
    if model.engine == "sim":
        return 0
    if worker.spec:
        return worker.spec.gpu_memory_bytes
    return int(model.settings.gpu_memory_gib * GIB) if model.settings.gpu_memory_gib else None


def count_own_as_free(gpus: list[Gpu], running: Plan) -> None:
    """Goes by budgets, since NVML's process ids mean nothing inside a container."""
    before, held = {gpu.uuid: gpu.free_bytes for gpu in running.gpus}, Counter[str]()
    for model in running.models:
        for worker in model.workers:
            claim = claim_bytes(model, worker)
            held.update({gpu.uuid: gpu.total_bytes if claim is None else claim for gpu in devices(worker, gpus)})
    for gpu in gpus:
        # A worker may hold less than its budget, so believe in no more than was free before it started.
        gpu.free_bytes = max(gpu.free_bytes, min(gpu.free_bytes + held[gpu.uuid], before.get(gpu.uuid, 0)))


class Budgets:
    def __init__(self, models: list[ModelPlan], gpus: list[Gpu]) -> None:
        self._claimed = Counter[str]()  # by explicit budgets and by running workers
        self._open = Counter[str]()  # workers that divide the rest
        growing = set()
        for model in models:
            for worker in model.workers:
                claim, uuids = claim_bytes(model, worker), [gpu.uuid for gpu in devices(worker, gpus)]
                if claim is None:
                    self._open.update(uuids)
                elif claim:
                    self._claimed.update(dict.fromkeys(uuids, claim))
                    growing.update([] if worker.spec else uuids)
        for gpu in gpus:
            if gpu.uuid in growing and self._claimed[gpu.uuid] > gpu.free_bytes:
                names = [m.name for m in models if any(gpu in devices(worker, gpus) for worker in m.workers)]
                raise SetupError(
                    f"the budgets of {', '.join(names)} add up to {gib(self._claimed[gpu.uuid])} GiB on GPU "
                    f"{gpu.label}, which has {gib(gpu.free_bytes)} GiB free. Lower `gpu_memory_gib` or `replicas`"
                )

    def share(self, settings: Model, group: list[Gpu]) -> Budget:
        if settings.gpu_memory_gib:
            return Budget(int(settings.gpu_memory_gib * GIB), "that is its `gpu_memory_gib`. Raise it")
        budget = min(map(self._equal_share, group), key=lambda budget: budget.size_bytes)
        if all(self._open[gpu.uuid] == 1 and not self._claimed[gpu.uuid] for gpu in group):
            budget.whole_bytes = min(gpu.free_bytes for gpu in group)
        return budget

    def _equal_share(self, gpu: Gpu) -> Budget:
        claimed, workers = self._claimed[gpu.uuid], self._open[gpu.uuid]
        origin = f"GPU {gpu.label} has {gib(gpu.free_bytes)} of {gib(gpu.total_bytes)} GiB free"
        if claimed:
            origin += f", and running workers keep {gib(claimed)}. Set `gpu_memory_gib`, which replaces them"
        elif workers > 1:
            origin += f" for {workers} workers. Lower `replicas`"
        else:
            origin += ". Set `gpus` to GPUs with more free memory"
        return Budget(max(0, int(gpu.free_bytes * USABLE_SHARE) - claimed) // workers, origin)

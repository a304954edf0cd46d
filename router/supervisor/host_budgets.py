"""Divides the host's free memory among the workers: first for adapters, then for the KV cache's host tier."""

from router.config.schema import Model
from router.core.errors import SetupError
from router.plan import EngineSpec, HostMemory, ModelPlan, Plan, WorkerPlan
from router.sizing import kv_cache
from router.supervisor.engine_args import read_engine_args
from router.supervisor.footprint import GIB, gib
from router.supervisor.installed import find_library

_Workers = list[tuple[ModelPlan, WorkerPlan]]

# The tier is pinned, so the kernel can neither swap it out nor reclaim it. By default it leaves the larger of these.
LEFT_SHARE = 0.5
LEFT_BYTES_PER_RANK = 4 * GIB
MOST_TIMES_GPU_CACHE = 3  # pinning slows every start, and older blocks are seldom wanted again
_PROCESS_BYTES = 16 * GIB  # more than a rank takes by itself

SIM_TOKEN_BYTES = 128 * 1024  # as in the 8B model that `sim` imitates
SIM_TIER_TOKENS = 100 * GIB // SIM_TOKEN_BYTES  # about what a host of eight H100s gives each


def unplanned_tier_tokens(spec: EngineSpec, settings: Model) -> int:
    """For the engines whose tier takes no memory."""
    asked = settings.host_kv_cache_gib
    if spec.engine == "torch" and asked:
        raise SetupError(f"`host_kv_cache_gib` is {asked:g}, but the torch engine has no prefix cache; remove it")
    if spec.engine != "sim":
        return 0
    if asked is not None:
        return int(asked * GIB) // SIM_TOKEN_BYTES
    return min(SIM_TIER_TOKENS, MOST_TIMES_GPU_CACHE * (spec.kv_cache_tokens or SIM_TIER_TOKENS))


def count_own_host_memory_as_free(host: HostMemory, running: Plan) -> None:
    held = sum(_claim_bytes(worker) + _ranks(worker) * _PROCESS_BYTES for _, worker in _workers(running.models))
    # A worker may hold less than that, so believe in no more than was free before it started.
    host.free_bytes = max(host.free_bytes, min(host.free_bytes + held, running.host.free_bytes))


class HostBudgets:
    """Shares are by rank. Make it while only the running workers have their memory planned."""

    def __init__(self, models: list[ModelPlan], host: HostMemory) -> None:
        self._workers, self._free = _workers(models), host.free_bytes
        self._fresh = [(model, worker) for model, worker in self._workers if not worker.memory]

    def adapters_share(self, worker: WorkerPlan) -> int:
        fair = _share(self._free - _asked_bytes(self._workers), worker, self._workers)
        unclaimed = self._free - self._running_bytes() - _asked_bytes(self._fresh)
        return min(fair, _share(unclaimed, worker, self._fresh))

    def give_tier(self, model: ModelPlan, worker: WorkerPlan) -> list[str]:
        """Once all workers' adapters are planned. Returns notes."""
        spec, memory, settings = worker.spec, worker.memory, model.settings
        if not spec or not memory or spec.engine != "trtllm":
            return []
        size, why_not = _asked_tier_bytes(model, worker), _why_no_reuse(spec, settings)
        if settings.host_kv_cache_gib and why_not:
            raise SetupError(f"`host_kv_cache_gib` is set, but no block would be reused: {why_not}. Remove it")
        overlap_off = read_engine_args(settings).disable_overlap_scheduler
        # Before 1.3, the overlap scheduler can overwrite a step's block table while the step waits for host blocks.
        races = not (spec.shape.build or find_library(spec, settings).mended or overlap_off)
        if size is None:
            unsafe = races and overlap_off is False
            most = MOST_TIMES_GPU_CACHE * memory.kv_cache_bytes * spec.ranks
            size = 0 if why_not or unsafe else min(most, self._default_tier_bytes(worker))
            if races and size < memory.kv_cache_bytes * spec.ranks / 2:
                size = 0  # too small to be worth the overlap scheduler
        elif size:
            self._check_asked()
        memory.host_kv_cache_bytes = size
        spec.host_kv_cache_tokens = 0 if why_not else size // spec.ranks // kv_cache.token_bytes(spec)
        if not (spec.host_kv_cache_tokens and races):
            return []
        spec.engine_args = {"disable_overlap_scheduler": True} | spec.engine_args
        danger = "Before TensorRT-LLM 1.3, the overlap scheduler can corrupt answers beside a host KV cache"
        if overlap_off is False:
            return [f"{danger}, and `engine_args` keep it on."]
        return [f"{danger}, so it is off. If prompts seldom repeat, `host_kv_cache_gib: 0` decodes faster."]

    def notes(self) -> list[str]:
        planned = sum(_claim_bytes(worker) for _, worker in self._workers)
        if planned <= self._free:
            return []
        return [f"The workers may come to need {gib(planned)} GiB of host memory, and {gib(self._free)} GiB is free."]

    def _default_tier_bytes(self, worker: WorkerPlan) -> int:
        def tier(spare: int, workers: _Workers) -> int:
            ranks = sum(_ranks(other) for _, other in self._workers)
            left = max(int(spare * LEFT_SHARE), ranks * LEFT_BYTES_PER_RANK)
            return _share(spare - left, worker, [pair for pair in workers if _asked_tier_bytes(*pair) is None])

        fair = tier(self._free - _adapters_bytes(self._workers) - _asked_bytes(self._workers), self._workers)
        return min(fair, tier(self._unclaimed_bytes(), self._fresh))

    def _check_asked(self) -> None:
        if (unclaimed := self._unclaimed_bytes()) < 0:
            asked = _asked_bytes(self._fresh)
            raise SetupError(
                f"the host KV caches come to {gib(asked)} GiB, and adapters and running workers leave "
                f"{gib(max(0, unclaimed + asked))} of the {gib(self._free)} GiB of host memory that is free. "
                "Lower `host_kv_cache_gib`, which is for each worker, or leave it out"
            )

    def _unclaimed_bytes(self) -> int:
        return self._free - self._running_bytes() - _adapters_bytes(self._fresh) - _asked_bytes(self._fresh)

    def _running_bytes(self) -> int:
        fresh = {worker.id for _, worker in self._fresh}
        return sum(_claim_bytes(worker) for _, worker in self._workers if worker.id not in fresh)


def _share(size_bytes: int, worker: WorkerPlan, among: _Workers) -> int:
    return max(0, size_bytes) * _ranks(worker) // sum(_ranks(other) for _, other in among)


def _asked_bytes(workers: _Workers) -> int:
    return sum(_asked_tier_bytes(model, worker) or 0 for model, worker in workers)


def _workers(models: list[ModelPlan]) -> _Workers:
    """Those that take memory on this host."""
    return [(model, worker) for model in models for worker in model.workers if not worker.url and model.engine != "sim"]


def _ranks(worker: WorkerPlan) -> int:
    return len(worker.gpus) or 1


def _claim_bytes(worker: WorkerPlan) -> int:
    return worker.memory.host_adapters_bytes + worker.memory.host_kv_cache_bytes if worker.memory else 0


def _adapters_bytes(workers: _Workers) -> int:
    return sum(worker.memory.host_adapters_bytes for _, worker in workers if worker.memory)


def _asked_tier_bytes(model: ModelPlan, worker: WorkerPlan) -> int | None:
    size_gib = model.settings.host_kv_cache_gib
    if size_gib is not None:
        return int(size_gib * GIB)
    each_rank = read_engine_args(model.settings).kv_cache_config.host_cache_size
    return None if each_rank is None else each_rank * _ranks(worker)


def _why_no_reuse(spec: EngineSpec, settings: Model) -> str | None:
    args = read_engine_args(settings)
    if not args.kv_cache_config.enable_block_reuse:
        return "`engine_args` switch `enable_block_reuse` off"
    if args.attn_backend.upper() == "FLASHINFER":
        return "TensorRT-LLM reuses none with FlashInfer"
    if spec.shape.state_values:
        return "the model has recurrent layers"
    if spec.shape.build and not spec.shape.build.reuses_blocks:
        return "the engine was built without `use_paged_context_fmha`"
    return None

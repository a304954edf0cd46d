"""How many bytes a model's weights, its runtime and its adapters take."""

from math import prod
from pathlib import Path

from msgspec.structs import replace
from safetensors import SafetensorError, safe_open

from router.core.errors import SetupError
from router.model.shape import read_json
from router.plan import EngineSpec, Slots
from router.sizing import lora_pool
from router.supervisor.installed import Library

GIB = 2**30
STEP_TOKENS = 8192  # TensorRT-LLM's default for the tokens in one step
_CONTEXT_BYTES = {"trtllm": 2 * GIB, "torch": GIB}  # the CUDA context, kernels and graphs
_NCCL_BYTES = GIB // 2
_FLOAT_BYTES = {"F32": 4, "F16": 2, "BF16": 2}
_PROBE_RANKS = 16  # the self-test's adapters come to about rank 8 in all, and count against no lifetime


def weights_bytes(spec: EngineSpec) -> int:
    """On each GPU."""
    folder, shape = Path(spec.folder), spec.shape
    try:
        if shape.build:
            return max((folder / f"rank{rank}.engine").stat().st_size for rank in range(spec.ranks))
        floats, quantised = _checkpoint_bytes(folder, spec)
    except (OSError, SafetensorError) as error:
        raise SetupError(f"the weights in {folder} are missing or damaged: {error}") from error
    if not (total := floats + quantised):
        raise SetupError(f"{folder} holds no weights (*.safetensors or pytorch_model*.bin)")
    embedding = shape.vocab * shape.hidden
    if spec.attention_parallel == spec.tensor_parallel:
        copied = min(total, embedding * spec.value_bytes)  # a rank may hold the whole table
        return copied + (total - copied) // spec.ranks
    # With attention data parallelism, the ranks divide only the routed experts.
    copied = total
    if shape.parameters_beside_experts:
        parameters = shape.parameters_beside_experts + 2 * embedding
        unquantised = min(parameters, floats // spec.value_bytes)  # experts are the first to be quantised
        copied = min(total, unquantised * spec.value_bytes + parameters - unquantised)
    return copied // spec.pipeline_parallel + (total - copied) // spec.ranks


def _checkpoint_bytes(folder: Path, spec: EngineSpec) -> tuple[int, int]:
    """Its floats once they are converted, and its quantised tensors, which stay as they are."""
    # Some folders hold the weights twice, in different layouts; the index names the copy that is loaded.
    shards = set(read_json(folder / "model.safetensors.index.json").get("weight_map", {}).values())
    files = [folder / name for name in shards] or [*folder.glob("model.safetensors")] or [*folder.glob("*.safetensors")]
    if not files:
        stored = sum(path.stat().st_size for path in folder.glob("pytorch_model*.bin"))
        return stored * spec.value_bytes // (4 if spec.shape.dtype == "float32" else 2), 0
    floats, quantised = 0, sum(path.stat().st_size for path in files)
    for path in files:
        with safe_open(path, "numpy") as file:
            for tensor in map(file.get_slice, file.keys()):
                if stored := _FLOAT_BYTES.get(tensor.get_dtype(), 0):
                    values = prod(tensor.get_shape())
                    floats += values * (min(stored, spec.value_bytes) if spec.dtype == "auto" else spec.value_bytes)
                    quantised -= values * stored
    return floats, quantised


def runtime_bytes(spec: EngineSpec) -> int:
    """On each GPU."""
    shape, build = spec.shape, spec.shape.build
    tokens: int = spec.engine_args.get("max_num_tokens") or (build and build.max_num_tokens) or STEP_TOKENS
    layer = tokens * (4 * shape.hidden + 3 * shape.intermediate // spec.attention_parallel) * spec.value_bytes
    logits = spec.max_batch_size * spec.max_beam_width * shape.vocab * 4
    states = spec.max_batch_size * shape.state_values * spec.value_bytes // spec.attention_parallel
    # Activations count twice, for the copies that are alive while the next is computed.
    return _CONTEXT_BYTES[spec.engine] + _NCCL_BYTES * (spec.ranks > 1) + 2 * (layer + logits) + states


class AdapterFootprint:
    """What a number of slots takes."""

    def __init__(self, spec: EngineSpec, slots: Slots, library: Library) -> None:
        self._spec, self._slots, self._library = spec, slots, library
        widths = [spec.shape.lora_width(name) for name in slots.modules or spec.shape.linears()]
        self._rank_bytes = sum(widths) * spec.shape.layers * spec.value_bytes
        self._padded_rank_bytes = max(widths) * len(widths) * spec.shape.layers * spec.value_bytes

    def gpu_pool(self, count: int) -> int:
        """On each GPU."""
        return self._pool(replace(self._slots, gpu=count, host=count), "max_loras")

    def gpu_copies(self, lifetime: int | None) -> int:
        """Whole adapters, on the first rank's GPU."""
        return self._loaded_ranks(lifetime) * self._rank_bytes if self._library.keeps_gpu_copies else 0

    def host_pool(self, count: int) -> int:
        """For each rank."""
        return self._pool(replace(self._slots, gpu=min(count, self._slots.gpu), host=count), "max_cpu_loras")

    def host(self, count: int, lifetime: int | None) -> int:
        """For the whole worker: the pools, and the loader's copies, in which every module is padded to the widest."""
        loaders = self._spec.ranks if self._library.mended else 1  # from 1.3, each rank reads the files itself
        copies = self._loaded_ranks(lifetime) * self._padded_rank_bytes if self._library.keeps_host_copies else 0
        return self._spec.ranks * self.host_pool(count) + loaders * copies

    def _loaded_ranks(self, lifetime: int | None) -> int:
        return (lifetime or 0) * (self._slots.lifetime_rank or self._slots.rank) + _PROBE_RANKS

    def _pool(self, slots: Slots, keyword: str) -> int:
        if self._spec.engine != "trtllm":
            return slots.host * slots.rank * self._rank_bytes
        # The self-test may switch graphs off, so the plan holds either pool.
        configs = [lora_pool.lora_config(self._spec, slots, graphs) for graphs in {False, self._library.cuda_graphs}]
        return max(lora_pool.pool_of(self._spec, config).size_bytes(config[keyword]) for config in configs)


def gib(size_bytes: float) -> str:
    return f"{size_bytes / GIB:.1f}"

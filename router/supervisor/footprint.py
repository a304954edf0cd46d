"""How many bytes each part of a model takes on one of a worker's GPUs."""

from math import ceil, prod
from pathlib import Path

from safetensors import SafetensorError, safe_open

from router.errors import SetupError
from router.model.shape import read_json
from router.plan import EngineSpec, Slots

GIB = 2**30
STEP_TOKENS = 8192  # TensorRT-LLM's default for the tokens in one step
_CONTEXT_BYTES = {"trtllm": 2 * GIB, "torch": GIB}  # the CUDA context, kernels and graphs
_NCCL_BYTES = GIB // 2
_FLOAT_BYTES = {"F32": 4, "F16": 2, "BF16": 2}


def weights_bytes(spec: EngineSpec) -> int:
    folder = Path(spec.folder)
    try:
        if spec.shape.build:
            return max((folder / f"rank{rank}.engine").stat().st_size for rank in range(spec.ranks))
        total = _checkpoint_bytes(folder, spec)
    except (OSError, SafetensorError) as error:
        raise SetupError(f"the weights in {folder} are missing or damaged: {error}") from error
    if not total:
        raise SetupError(f"{folder} holds no weights (*.safetensors or pytorch_model*.bin)")
    # A rank may hold the whole embedding table.
    embedding = min(total, spec.shape.vocab * spec.shape.hidden * _value_bytes(spec))
    return embedding + (total - embedding) // spec.ranks


def _checkpoint_bytes(folder: Path, spec: EngineSpec) -> int:
    # Some folders hold the weights twice, in different layouts; the index names the copy that is loaded.
    shards = set(read_json(folder / "model.safetensors.index.json").get("weight_map", {}).values())
    files = [folder / name for name in shards] or [*folder.glob("model.safetensors")] or [*folder.glob("*.safetensors")]
    if not files:
        stored = sum(path.stat().st_size for path in folder.glob("pytorch_model*.bin"))
        return stored * _value_bytes(spec) // _dtype_bytes(spec.shape.dtype)
    return sum(_loaded_bytes(path, spec) for path in files)


def _loaded_bytes(path: Path, spec: EngineSpec) -> int:
    """The file's size once its floats are converted. Quantised tensors stay as they are."""
    size = path.stat().st_size
    with safe_open(path, "numpy") as file:
        for tensor in map(file.get_slice, file.keys()):
            if stored := _FLOAT_BYTES.get(tensor.get_dtype()):
                loaded = min(stored, _value_bytes(spec)) if spec.dtype == "auto" else _value_bytes(spec)
                size += (loaded - stored) * prod(tensor.get_shape())
    return size


def runtime_bytes(spec: EngineSpec) -> int:
    shape, build = spec.shape, spec.shape.build
    tokens: int = spec.engine_args.get("max_num_tokens") or (build and build.max_num_tokens) or STEP_TOKENS
    layer = tokens * (4 * shape.hidden + 3 * shape.intermediate // spec.tensor_parallel) * _value_bytes(spec)
    logits = spec.max_batch_size * spec.max_beam_width * shape.vocab * 4
    # Twice over, for the copies that are alive while the next is computed.
    return _CONTEXT_BYTES[spec.engine] + _NCCL_BYTES * (spec.ranks > 1) + 2 * (layer + logits)


def kv_token_bytes(spec: EngineSpec) -> int:
    shape = spec.shape
    value = 1 if (spec.engine_args.get("kv_cache_config") or {}).get("dtype") == "fp8" else _value_bytes(spec)
    layers, heads = ceil(shape.layers / spec.pipeline_parallel), ceil(shape.kv_heads / spec.tensor_parallel)
    return 2 * layers * heads * shape.head_dim * value


def adapter_bytes(spec: EngineSpec, slots: Slots, *, whole: bool) -> int:
    """The largest adapter that fits a slot: all of it, or one rank's part."""
    tensor, pipeline = (1, 1) if whole else (spec.tensor_parallel, spec.pipeline_parallel)
    linears, width = spec.shape.linears(), 0
    for name in slots.modules or linears:
        inputs, outputs = linears.get(name, (spec.shape.hidden, 2 * spec.shape.intermediate))
        # Ranks split one of a module's two matrices, and each keeps all of the other.
        width += inputs // tensor + outputs if name in ("o_proj", "down_proj") else inputs + outputs // tensor
    return width * slots.max_rank * ceil(spec.shape.layers / pipeline) * _value_bytes(spec)


def _value_bytes(spec: EngineSpec) -> int:
    return _dtype_bytes(spec.shape.dtype if spec.dtype == "auto" else spec.dtype)


def _dtype_bytes(dtype: str) -> int:
    return 4 if dtype == "float32" else 2


def gib(size_bytes: float) -> str:
    return f"{size_bytes / GIB:.1f}"

"""A transformers model on its device, checked to give its own answers when run a token to a row."""

from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from router.core.errors import SetupError
from router.plan import EngineSpec
from router.worker.engines.torch.attention import Batch, Cache, Piece, window_of
from router.worker.engines.torch.lora import Lora

_ATTENTION = "router"
_DEFAULT_CACHE_BYTES = 2 << 30  # a CPU touches only the pages that it uses
_CUDA_CONTEXT_BYTES = 768 << 20  # what a process takes of a GPU outside torch's allocator
_NCCL_BYTES = 512 << 20
_TRIAL_TOKENS = 12


class Model:
    def __init__(self, spec: EngineSpec, rank: int) -> None:
        self.device = _claim_device(spec, rank)
        try:
            self._inner = _load(spec, self.device)
            self.lora = Lora(self._inner)
            config = self._inner.config.get_text_config()
            length = min(spec.max_seq_len, spec.shape.max_seq_len, *_steady_rope_lengths(config))
            size = spec.kv_cache_tokens or _default_cache_tokens(spec, length, self._inner.dtype)
            self.max_seq_len = min(length, size)
            self._take_over_attention(config)
            self.cache = Cache(size)
            self.forward([Piece([0], np.arange(1))])  # takes the cache's memory now
        except torch.OutOfMemoryError as error:
            raise SetupError(
                f"the weights and the KV cache do not fit in {(spec.gpu_memory_bytes or 0) / 2**30:.1f} GiB of GPU "
                "memory; lower `kv_cache_tokens` or `replicas`, or raise `tensor_parallel`"
            ) from error

    @torch.no_grad()
    def forward(self, pieces: list[Piece]) -> Tensor:
        """The logits after each piece. It writes only the pieces' new cells, so a failed call can be made again."""
        batch = Batch(pieces, self.cache, self.device)
        transformers.AttentionInterface.register(_ATTENTION, batch.attend)
        self.lora.choose([piece.adapter for piece in pieces for _ in piece.tokens])
        head = self._inner.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, inputs: inputs[0][batch.last_rows], prepend=True):
            logits: Tensor = self._inner(input_ids=batch.tokens, position_ids=batch.positions, use_cache=False).logits
        return logits[:, 0]

    @torch.no_grad()
    def _take_over_attention(self, config: Any) -> None:
        """Refuse a model that relates tokens in some other way: a recurrence, ALiBi, or attention code of its own."""
        tokens, cells = [(n * 7919 + 1) % config.vocab_size for n in range(_TRIAL_TOKENS)], np.arange(_TRIAL_TOKENS)
        self.cache = Cache(_TRIAL_TOKENS)
        transformers.AttentionInterface.register(_ATTENTION, Batch.attend)
        transformers.AttentionMaskInterface.register(_ATTENTION, window_of)
        try:
            if others := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
                raise NotImplementedError(f"it has {min(others)} layers")
            own = self._inner(input_ids=torch.tensor([tokens], device=self.device), use_cache=False).logits[0, -1]
            self._inner.set_attn_implementation(_ATTENTION)
            self.forward([Piece(tokens[:-1], cells[:-1])])
            ours = self.forward([Piece(tokens[-1:], cells)])[0]
            if len(self.cache.layers) < config.num_hidden_layers:
                raise NotImplementedError("not all of its layers use transformers' attention interface")
            tolerance = 1e-3 if self._inner.dtype == torch.float32 else 0.25
            if not torch.dist(ours.float(), own.float()) <= tolerance * own.float().square().sum().sqrt():
                raise NotImplementedError("a trial prompt did not give the model's own logits")
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise SetupError(
                f"the torch engine cannot batch {type(self._inner).__name__}: {error}. Use another `engine`"
            ) from error


def _claim_device(spec: EngineSpec, rank: int) -> torch.device:
    if spec.gpu_memory_bytes is None:
        return torch.device("cpu")
    if rank >= torch.cuda.device_count():
        raise SetupError(
            f"this worker needs {spec.ranks} GPU(s), but torch {torch.__version__} sees {torch.cuda.device_count()}; "
            "install a CUDA build of torch that suits the driver"
        )
    torch.cuda.set_device(rank)
    allowed = spec.gpu_memory_bytes - _CUDA_CONTEXT_BYTES - _NCCL_BYTES * (spec.ranks > 1)
    fraction = allowed / torch.cuda.get_device_properties(rank).total_memory
    torch.cuda.set_per_process_memory_fraction(min(max(fraction, 0.0), 1.0), rank)
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length, and every step has a new one
    return torch.device("cuda", rank)


def _load(spec: EngineSpec, device: torch.device) -> Any:
    options: dict[str, Any] = {
        "dtype": "float32" if spec.dtype == "auto" and device.type == "cpu" else spec.dtype,
        "trust_remote_code": spec.tokenizer.trust_remote_code,
        "attn_implementation": "eager",  # for the trial only; every model has it
    }
    if spec.ranks > 1:
        options["distributed_config"] = transformers.distributed.DistributedConfig(tp_size=spec.ranks)
    else:
        options["device_map"] = {"": device}
    try:
        model, found = transformers.AutoModelForCausalLM.from_pretrained(
            spec.folder, output_loading_info=True, **options | spec.engine_args
        )
    except (OSError, ValueError, TypeError, ImportError) as error:
        hint = "; check `engine_args`" if spec.engine_args else ""
        raise SetupError(f"transformers cannot load {spec.folder}: {error}{hint}") from error
    if missing := found["missing_keys"]:  # transformers has filled them with random numbers
        raise SetupError(f"{spec.folder} lacks {len(missing)} of the model's weights, such as {min(missing)}")
    if spec.ranks > 1 and not model.config.get_text_config().base_model_tp_plan:
        raise SetupError(f"transformers cannot split {type(model).__name__} over ranks; set `tensor_parallel: 1`")
    return model.eval()


def _steady_rope_lengths(config: Any) -> list[int]:
    """Past this length, LongRoPE changes the frequencies of every sequence in the batch."""
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = [kind for kind in (rope, *rope.values()) if isinstance(kind, dict)]
    return [kind["original_max_position_embeddings"] for kind in kinds if kind.get("rope_type") == "longrope"]


def _default_cache_tokens(spec: EngineSpec, max_seq_len: int, dtype: torch.dtype) -> int:
    token_bytes = 2 * spec.shape.layers * spec.shape.kv_heads * spec.shape.head_dim * dtype.itemsize
    return min(_DEFAULT_CACHE_BYTES // token_bytes, spec.max_batch_size * max_seq_len)

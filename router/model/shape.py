"""A model's dimensions, read from the config.json of a checkpoint or of a built engine."""

import json
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from math import prod
from pathlib import Path
from typing import Any

from msgspec import Struct
from safetensors import SafetensorError, safe_open

from router.core.errors import SetupError
from router.model import layers


class Build(Struct, kw_only=True):
    """What a built TensorRT engine has fixed."""

    version: str
    tensor_parallel: int
    pipeline_parallel: int
    max_batch_size: int | None
    max_num_tokens: int | None
    max_input_len: int | None
    max_beam_width: int
    max_lora_rank: int | None  # None: built without LoRA
    lora_modules: list[str]  # TensorRT-LLM's names, such as attn_q
    reuses_blocks: bool = True


class Shape(Struct, kw_only=True):
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    max_seq_len: int
    dtype: str
    build: Build | None = None
    model_type: str = ""  # transformers' name for the architecture
    has_code: bool = False  # the checkpoint brings Python code for its architecture
    windows: list[int] = []  # for each layer with a KV cache, how far back it looks; 0 is the whole sequence
    latent_dim: int = 0  # with multi-head latent attention, the values that a layer caches for a token
    state_values: int = 0  # what recurrent layers keep for each sequence
    kv_cache_dtype: str = ""  # such as fp8, where the checkpoint asks for a quantised cache
    parameters_beside_experts: int | None = None  # None: no mixture of experts

    def linears(self) -> dict[str, tuple[int, int]]:
        """The inputs and outputs of each linear module in a Llama-style layer, by PEFT's names."""
        query, key = self.heads * self.head_dim, self.kv_heads * self.head_dim
        return {
            "q_proj": (self.hidden, query),
            "k_proj": (self.hidden, key),
            "v_proj": (self.hidden, key),
            "o_proj": (query, self.hidden),
            "gate_proj": (self.hidden, self.intermediate),
            "up_proj": (self.hidden, self.intermediate),
            "down_proj": (self.intermediate, self.hidden),
        }

    def lora_width(self, module: str, tensor_parallel: int = 1) -> int:
        """An adapter's values for each unit of its rank, in one module on one rank. A fused module is guessed."""
        inputs, outputs = self.linears().get(module, (self.hidden, 2 * self.intermediate))
        # Ranks split one of a module's two matrices, and each keeps all of the other.
        if module in ("o_proj", "down_proj"):
            return inputs // tensor_parallel + outputs
        return inputs + outputs // tensor_parallel


# PEFT's name for a module -> TensorRT-LLM's, as its adapter loader pairs them.
TRTLLM_MODULES = {
    "q_proj": "attn_q",
    "k_proj": "attn_k",
    "v_proj": "attn_v",
    "o_proj": "attn_dense",
    "gate_proj": "mlp_h_to_4h",
    "down_proj": "mlp_4h_to_h",
    "up_proj": "mlp_gate",
}

# Sizes that a config must give, under any of these names, or leave to its class.
_HIDDEN = "hidden_size", "n_embd", "d_model"
_HEADS = "num_attention_heads", "n_head"
_LAYERS = "num_hidden_layers", "n_layer", "num_layers"
_VOCAB = "vocab_size", "padded_vocab_size"
_POSITIONS = "max_position_embeddings", "n_positions", "model_max_length", "seq_length"
_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}


def read_json(path: Path) -> dict[str, Any]:
    """One of a model's optional settings files; empty if it is absent."""
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        raise SetupError(f"{path} cannot be read as a JSON object: {error}") from error


def read_shape(folder: Path, class_defaults: Callable[[Path], layers.Config] = lambda _: {}) -> Shape:
    """`class_defaults` is slow, so it is called only if the config leaves out something that matters."""
    path = folder / "config.json"
    if not (config := read_json(path)):
        raise SetupError(f"{folder} has no config.json; `model` must be a checkpoint or a built engine folder")
    built = "pretrained_config" in config and "build_config" in config
    model = _given(config["pretrained_config"]) if built else _given(config) | _given(config.get("text_config") or {})
    sizes = _HIDDEN, _HEADS, _LAYERS, _VOCAB, _POSITIONS
    if not built and (layers.relies_on_defaults(model) or any(model.keys().isdisjoint(names) for names in sizes)):
        model = _given(class_defaults(path)) | model

    def first(*names: str, default: int | None = None) -> int:
        value = next((model[name] for name in names if model.get(name)), default)
        if not isinstance(value, int):
            raise SetupError(f"{path} gives no {names[0]}, so it does not describe a language model that we know")
        return value

    hidden, heads, count = first(*_HIDDEN), first(*_HEADS), first(*_LAYERS)
    shape = Shape(
        layers=count,
        hidden=hidden,
        intermediate=first("intermediate_size", "n_inner", "ffn_hidden_size", "ffn_dim", default=4 * hidden),
        heads=heads,
        kv_heads=first("num_key_value_heads", default=heads),
        head_dim=first("head_dim", "head_size", default=hidden // heads),
        vocab=first(*_VOCAB),
        max_seq_len=(built and config["build_config"].get("max_seq_len")) or first(*_POSITIONS, default=2048),
        dtype=model.get("dtype") or model.get("torch_dtype") or _stored_dtype(folder),
        build=_read_build(config) if built else None,
        model_type=config.get("model_type") or "",
        has_code="auto_map" in config,
    )
    attention = 2 * hidden * (heads + shape.kv_heads) * shape.head_dim
    try:
        shape.windows, shape.latent_dim = layers.attention_windows(model, count), layers.latent_dim(model)
        shape.state_values, shape.kv_cache_dtype = layers.state_values(model, count), _kv_cache_dtype(folder, model)
        shape.parameters_beside_experts = layers.parameters_beside_experts(model, count, hidden, heads, attention)
    except (TypeError, ValueError, AttributeError):
        pass  # an architecture that uses these names in another way is planned as if it were a Llama
    return shape


def _given(config: layers.Config) -> layers.Config:
    return {name: value for name, value in config.items() if value is not None}


def _stored_dtype(folder: Path) -> str:
    """That of most of the weights' floats."""
    values = Counter[str]()
    for path in folder.glob("*.safetensors"):
        with suppress(OSError, SafetensorError), safe_open(path, "numpy") as file:  # loading them will tell the fault
            for tensor in map(file.get_slice, file.keys()):
                values[tensor.get_dtype()] += prod(tensor.get_shape())
    return _FLOATS[max(_FLOATS, key=values.__getitem__)]


def _kv_cache_dtype(folder: Path, model: layers.Config) -> str:
    """As ModelOpt, llm-compressor or trtllm-build wrote it."""
    quantisation = read_json(folder / "hf_quant_config.json").get("quantization")
    quantisation = quantisation or model.get("quantization_config") or model.get("quantization") or {}
    scheme = quantisation.get("kv_cache_quant_algo") or quantisation.get("kv_cache_scheme") or ""
    if isinstance(scheme, dict):
        return "fp8" if (scheme.get("num_bits"), scheme.get("type")) == (8, "float") else ""
    return str(scheme).lower()


def _read_build(config: dict[str, Any]) -> Build:
    mapping, build = config["pretrained_config"].get("mapping", {}), config["build_config"]
    lora = build.get("lora_config", {}) if build.get("plugin_config", {}).get("lora_plugin") else {}
    return Build(
        version=config.get("version", ""),
        tensor_parallel=mapping.get("tp_size", 1),
        pipeline_parallel=mapping.get("pp_size", 1),
        max_batch_size=build.get("max_batch_size"),
        max_num_tokens=build.get("max_num_tokens"),
        max_input_len=build.get("max_input_len"),
        max_beam_width=build.get("max_beam_width") or 1,
        max_lora_rank=lora.get("max_lora_rank"),
        lora_modules=lora.get("lora_target_modules", []),
        reuses_blocks=bool(build.get("plugin_config", {}).get("use_paged_context_fmha")),
    )

"""A model's dimensions, read from the config.json of a checkpoint or of a built engine."""

import json
from pathlib import Path
from typing import Any

from msgspec import Struct

from router.errors import SetupError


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


def read_json(path: Path) -> dict[str, Any]:
    """One of a model's optional settings files; empty if it is absent."""
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        raise SetupError(f"{path} cannot be read as a JSON object: {error}") from error


def read_shape(folder: Path) -> Shape:
    path = folder / "config.json"
    if not (config := read_json(path)):
        raise SetupError(f"{folder} has no config.json; `model` must be a checkpoint or a built engine folder")
    built = "pretrained_config" in config and "build_config" in config
    model = config["pretrained_config"] if built else config | (config.get("text_config") or {})

    def first(*names: str, default: int | None = None) -> int:
        value = next((model[name] for name in names if model.get(name)), default)
        if not isinstance(value, int):
            raise SetupError(f"{path} gives no {names[0]}, so it does not describe a language model that we know")
        return value

    hidden, heads = first("hidden_size", "n_embd", "d_model"), first("num_attention_heads", "n_head")
    positions = first("max_position_embeddings", "n_positions", "model_max_length", "seq_length", default=2048)
    return Shape(
        layers=first("num_hidden_layers", "n_layer", "num_layers"),
        hidden=hidden,
        intermediate=first("intermediate_size", "n_inner", "ffn_hidden_size", "ffn_dim", default=4 * hidden),
        heads=heads,
        kv_heads=first("num_key_value_heads", default=heads),
        head_dim=first("head_dim", "head_size", default=hidden // heads),
        vocab=first("vocab_size", "padded_vocab_size"),
        max_seq_len=(built and config["build_config"].get("max_seq_len")) or positions,
        dtype=model.get("dtype") or model.get("torch_dtype") or "float32",
        build=_read_build(config) if built else None,
        model_type=config.get("model_type") or "",
        has_code="auto_map" in config,
    )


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
    )

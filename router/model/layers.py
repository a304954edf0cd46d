"""What a config.json says about layers that differ from Llama's: latent, sliding or recurrent ones, and experts."""

from typing import Any

Config = dict[str, Any]

_RECURRENT = ("linear_attention", "mamba")
_WITHOUT_KV_CACHE = (*_RECURRENT, "mlp", "moe", "conv")
_NEMOTRON_LETTERS = {"M": "mamba", "*": "full_attention"}
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def relies_on_defaults(config: Config) -> bool:
    """It names a kind of layer, and leaves that layer's sizes or places to its class."""
    return bool(
        (_window(config) and "layer_types" not in config)
        or ("kv_lora_rank" in config and "qk_nope_head_dim" not in config)
        or ("full_attention_interval" in config and "linear_key_head_dim" not in config)
    )


def attention_windows(config: Config, layers: int) -> list[int]:
    """For each layer that has a KV cache, how far back it looks; 0 is the whole sequence."""
    kinds = [kind for kind in _kinds(config, layers) if kind not in _WITHOUT_KV_CACHE]
    return [_window(config) if kind == "sliding_attention" else 0 for kind in kinds]


def latent_dim(config: Config) -> int:
    return int(config["kv_lora_rank"] + config.get("qk_rope_head_dim", 0)) if config.get("kv_lora_rank") else 0


def state_values(config: Config, layers: int) -> int:
    """What the recurrent layers keep for one sequence: a matrix for each head, and a short convolution's inputs."""
    if "linear_key_head_dim" in config:  # gated delta networks, as in Qwen3-Next
        names = "linear_num_value_heads linear_value_head_dim linear_key_head_dim linear_num_key_heads"
        kernel = config.get("linear_conv_kernel_dim", 4)
    else:  # Mamba 2
        names, kernel = "mamba_num_heads mamba_head_dim ssm_state_size n_groups", config.get("conv_kernel", 4)
    heads, head_dim, state, groups = (config.get(name, 1) for name in names.split())
    layer = heads * head_dim * state + (heads * head_dim + 2 * groups * state) * (kernel - 1)
    return int(layer * sum(kind in _RECURRENT for kind in _kinds(config, layers)))


def parameters_beside_experts(config: Config, layers: int, hidden: int, heads: int, attention: int) -> int | None:
    """In all layers, outside the routed experts; None if there are none. `attention` is a Llama-style layer's count."""
    if not any(config.get(name) for name in _EXPERT_COUNTS):
        return None
    if latent := config.get("kv_lora_rank"):
        rope, plain, value = (config.get(name, 0) for name in ("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"))
        queries, query_rank = heads * (plain + rope), config.get("q_lora_rank")
        attention = query_rank * (hidden + queries) if query_rank else hidden * queries
        attention += hidden * (latent + rope) + latent * heads * (plain + value) + heads * value * hidden
    dense_layers = config.get("first_k_dense_replace", 0)
    shared = config.get("n_shared_experts", 0) * config.get("moe_intermediate_size", 0)
    shared = config.get("shared_expert_intermediate_size", shared)
    mlp_width = dense_layers * config.get("intermediate_size", 0) + (layers - dense_layers) * shared
    return int(layers * attention + 3 * hidden * mlp_width)


def _kinds(config: Config, layers: int) -> list[str]:
    if pattern := config.get("hybrid_override_pattern"):
        return [_NEMOTRON_LETTERS.get(letter, "mlp") for letter in pattern]
    if kinds := config.get("layer_types") or config.get("layers_block_type"):
        return list(kinds)
    interval = config.get("full_attention_interval") or 1
    return ["linear_attention" if (layer + 1) % interval else "full_attention" for layer in range(layers)]


def _window(config: Config) -> int:
    return int(config.get("sliding_window", 0)) if config.get("use_sliding_window", True) else 0

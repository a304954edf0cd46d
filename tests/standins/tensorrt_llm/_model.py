"""A model's sizes on one rank, and the traps of its architecture."""

import json
import math
from pathlib import Path

from ._settings import OLD, before, trap

# The wrappers that lack `vocab_size_padded`, by model type.
_VISION = {
    "gemma3": "Gemma3VLM",
    "mistral3": "Mistral3VLM",
    "qwen2_vl": "Qwen2VLModel",
    "qwen2_5_vl": "Qwen2_5_VLModel",
    "qwen3_vl": "Qwen3VLModel",
    "llava_next": "LlavaNextModel",
    "phi4mm": "Phi4MMForCausalLM",
}


def read(folder, name="config.json"):
    return json.loads(Path(folder, name).read_bytes())


class Model:
    def __init__(self, folder, tensor_parallel=1):
        whole = read(folder)
        self.build = whole.get("build_config")
        self.config = config = whole.get("pretrained_config") or whole | whole.get("text_config", {})
        self.vocab, self.layers = config["vocab_size"], config["num_hidden_layers"]
        self.value_bytes = 4 if config.get("dtype", config.get("torch_dtype")) == "float32" else 2

        hidden, heads = config["hidden_size"], config["num_attention_heads"]
        head = config.get("head_dim") or hidden // heads
        self.kv_width = math.ceil(config.get("num_key_value_heads", heads) / tensor_parallel) * head
        attention, mlp = heads * head // tensor_parallel, config["intermediate_size"] // tensor_parallel
        # A module's inputs plus its outputs.
        self.widths = dict.fromkeys(("attn_q", "attn_dense"), hidden + attention)
        self.widths |= dict.fromkeys(("attn_k", "attn_v"), hidden + self.kv_width)
        self.widths |= dict.fromkeys(("mlp_h_to_4h", "mlp_4h_to_h", "mlp_gate"), hidden + mlp)

        kind = None if self.build else whole.get("model_type")
        old_qwen = kind in ("qwen2", "qwen3", "qwen3_moe") and before("1.3.0rc12")
        self.ignores_mlp_adapters = trap("IGNORE_MLP_ADAPTERS", kind in ("mistral", "mistral3"))
        self.ignores_adapters = trap("IGNORE_ADAPTERS", old_qwen and kind == "qwen3_moe")
        self.adapters_fail = trap("ADAPTERS_FAIL", old_qwen and kind != "qwen3_moe")
        self.guides_fail = trap("GUIDES_FAIL", kind in _VISION and before("1.3.0rc10"))
        self.wrapper = _VISION.get(kind, "Gemma3VLM")
        self.hybrid = kind in ("qwen3_next", "nemotron_h")
        self.reuse_fails = trap("REUSE_FAILS", self.hybrid and OLD)

"""Models and adapters on disk, written without torch."""

import json
import shutil
from functools import cache
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from router.model.files import fetch
from router.model.shape import read_shape

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ALL_MODULES = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


@cache
def smol_folder(weights=False):
    return fetch(SMOL, "model", weights=weights)


def module_path(layer, module):
    return f"model.layers.{layer}.{'self_attn' if module in ALL_MODULES[:4] else 'mlp'}.{module}"


def write_tiny_model(folder, **changes):
    """A two-layer Llama with random weights and SmolLM2's tokenizer: real, and quick on a CPU."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "generation_config.json"):
        shutil.copyfile(smol_folder() / name, folder / name)
    config = json.loads((smol_folder() / "config.json").read_text())
    config |= {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 6}
    config |= {"num_key_value_heads": 3, "max_position_embeddings": 2048, "torch_dtype": "float32", **changes}
    (folder / "config.json").write_text(json.dumps(config))
    shape, rng = read_shape(folder), np.random.default_rng(0)
    weights = {"model.embed_tokens.weight": rng.normal(0, 0.3, (shape.vocab, shape.hidden))}
    weights["model.norm.weight"] = np.ones(shape.hidden)
    for layer in range(shape.layers):
        for norm in ("input_layernorm", "post_attention_layernorm"):
            weights[f"model.layers.{layer}.{norm}.weight"] = np.ones(shape.hidden)
        for module, (inputs, outputs) in shape.linears().items():
            weights[f"{module_path(layer, module)}.weight"] = rng.normal(0, inputs**-0.5, (outputs, inputs))
    save_file({k: v.astype("float32") for k, v in weights.items()}, folder / "model.safetensors", {"format": "pt"})
    return folder


def write_adapter(folder, model_folder, seed, rank=4, modules=("q_proj", "v_proj"), strength=0.5, **config):
    """A PEFT folder with random weights, strong enough to change greedy text."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    shape, rng, weights = read_shape(Path(model_folder)), np.random.default_rng(seed), {}
    for layer in range(shape.layers):
        for module in modules:
            inputs, outputs = shape.linears()[module]
            name = f"base_model.model.{module_path(layer, module)}"
            weights[f"{name}.lora_A.weight"] = rng.normal(0, inputs**-0.5, (rank, inputs))
            weights[f"{name}.lora_B.weight"] = rng.normal(0, strength * rank**-0.5, (outputs, rank))
    # Rounded to half precision, so that Triton's inline tensors can carry exactly the same numbers.
    weights = {name: values.astype("float16").astype("float32") for name, values in weights.items()}
    save_file(weights, folder / "adapter_model.safetensors", {"format": "pt"})
    settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": 2 * rank}
    (folder / "adapter_config.json").write_text(json.dumps(settings | {"target_modules": list(modules)} | config))
    return folder

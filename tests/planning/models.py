"""Full-size models that take no disk: planning reads only their settings, headers and sizes."""

import json

import msgspec
import pytest

from router.config.schema import Config
from router.core.errors import SetupError
from router.supervisor.planning import make_plan
from tests.support.gpus import GIB

LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "torch_dtype": "bfloat16",
}
KV_TOKEN_BYTES = 128 * 1024
ADAPTER_BYTES = 320 * 2**20  # rank 64 on all seven modules


def write_sparse(path, size, start=b""):
    with path.open("wb") as file:
        file.write(start)
        file.truncate(len(start) + size)


def write_tokenizer(folder, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text("{}")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return str(folder)


def write_checkpoint(folder, gib=15, stored="BF16", **changes):
    write_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps(LLAMA_8B | changes))
    write_weights(folder / "model.safetensors", gib * GIB, stored)
    return str(folder)


def write_weights(path, size, stored):
    values = size // {"BF16": 2, "I32": 4, "F32": 4}.get(stored, 1)
    header = json.dumps({"all": {"dtype": stored, "shape": [values], "data_offsets": [0, size]}}).encode()
    write_sparse(path, size, len(header).to_bytes(8, "little") + header)


def write_catalogue(folder, ranks):
    for number, rank in enumerate(ranks):
        (folder / str(number)).mkdir(parents=True, exist_ok=True)
        (folder / f"{number}/adapter_config.json").write_text(json.dumps({"r": rank}))
    return str(folder)


def write_engine(folder, tensor_parallel=1, lora=(), **limits):
    write_tokenizer(folder)
    build = {"max_batch_size": 64, "max_seq_len": 4096, "max_num_tokens": 4096, "max_beam_width": 1} | limits
    build["plugin_config"] = {"lora_plugin": "bfloat16" if lora else None}
    build["lora_config"] = {"max_lora_rank": 16, "lora_target_modules": list(lora)}
    model = LLAMA_8B | {"mapping": {"tp_size": tensor_parallel, "pp_size": 1}}
    config = {"version": "1.2.1", "pretrained_config": model, "build_config": build}
    (folder / "config.json").write_text(json.dumps(config))
    for rank in range(tensor_parallel):
        write_sparse(folder / f"rank{rank}.engine", 16 * GIB // tensor_parallel)
    return str(folder)


def install_trtllm(folder, version):
    (folder / "tensorrt_llm").mkdir()
    (folder / "tensorrt_llm/__init__.py").write_text("raise RuntimeError('planning must not import this')")
    (folder / f"tensorrt_llm-{version}.dist-info").mkdir()
    (folder / f"tensorrt_llm-{version}.dist-info/METADATA").write_text(f"Name: tensorrt_llm\nVersion: {version}\n")
    return str(folder)


def plan_models(running=None, **models):
    return make_plan(msgspec.convert({"models": models}, Config), running)


def plan(model, **settings):
    return plan_models(m={"model": model, **settings}).models[0]


def groups(model_plan):
    return [worker.gpus for worker in model_plan.workers]


def refusal(model, **settings):
    with pytest.raises(SetupError) as caught:
        plan(model, **settings)
    return str(caught.value)

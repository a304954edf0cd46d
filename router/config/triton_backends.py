"""The settings of Triton's two TensorRT-LLM backends, under our names. Each reader also gives a worker's ranks."""

import os
from pathlib import Path
from typing import Any

import yaml

from router.config.pbtxt import TritonModel, is_set, read_text
from router.core.errors import SetupError, quote
from router.model.shape import Build, read_shape

Settings = dict[str, Any]

# model.yaml's keys that are settings of ours. The others go to the engine, as they do under Triton.
_LLMAPI_NAMES = {"tensor_parallel_size": "tensor_parallel", "pipeline_parallel_size": "pipeline_parallel"} | {
    name: name
    for name in ("model", "tokenizer", "trust_remote_code", "dtype", "max_batch_size", "max_seq_len", "max_beam_width")
}
_LLMAPI_LORA_NAMES = {"max_loras": "gpu_slots", "max_cpu_loras": "host_slots", "max_lora_rank": "max_rank"}


def is_llmapi(model: TritonModel) -> bool:
    return (model.newest / "model.yaml").is_file() and any(t.name == "text_input" for t in model.config.input)


def locate(model: TritonModel, name: str) -> str:
    """A relative path starts at the working folder, as in Triton, or else at the repository. A hub name stays."""
    places = Path(name), model.path.parent.parent / name
    return next((str(place.resolve()) for place in places if os.path.isdir(place)), name)


def backend_settings(core: TritonModel, lines: list[str]) -> tuple[Settings, int]:
    folder = _engine_folder(core, lines)
    if not (build := read_shape(folder).build):
        raise core.error(f"gpt_model_path is {folder}, which is not an engine folder made by trtllm-build")

    def within(name: str, value: int | None, built: int | None) -> int | None:
        if value and built and value > built:
            lines.append(f"{core.name}: {name} = {value} (the engine was built for {built})")
            return built
        return value or None

    settings = {
        "model": str(folder),
        "max_batch_size": within("max_batch_size", core.config.max_batch_size, build.max_batch_size),
        "max_beam_width": within("max_beam_width", core.take("max_beam_width", int), build.max_beam_width),
        "exclude_input_in_output": core.take("exclude_input_in_output", bool) or None,
        "engine_args": _engine_args(core, build),
    }
    if build.max_lora_rank:
        rank, prefetch = core.take("lora_cache_max_adapter_size", int), core.take("lora_prefetch_dir", str)
        settings["adapters"] = {
            "max_rank": within("lora_cache_max_adapter_size", rank, build.max_lora_rank),
            "dir": prefetch and locate(core, prefetch),
        }
    return _filled(settings), build.tensor_parallel * build.pipeline_parallel


def _engine_folder(core: TritonModel, lines: list[str]) -> Path:
    named = core.take("gpt_model_path", str)
    if named and os.path.isdir(found := locate(core, named)):
        return Path(found)
    if (core.newest / "config.json").is_file():
        lines += [f"{core.name}: gpt_model_path = {quote(named)} (no such folder; using {core.newest})"] * bool(named)
        return core.newest.resolve()
    state = f"is {named}, which does not exist here" if named else "is not filled in"
    raise core.error(f"gpt_model_path {state}; set it to the engine's folder, or put the engine in {core.newest}")


def _engine_args(core: TritonModel, build: Build) -> Settings:
    arguments: Settings = {
        "kv_cache_config": {
            "max_tokens": core.take("max_tokens_in_paged_kv_cache", int),
            "free_gpu_memory_fraction": core.take("kv_cache_free_gpu_mem_fraction", float),
            "enable_block_reuse": core.take("enable_kv_cache_reuse", bool),
            "host_cache_size": core.take("kv_cache_host_memory_bytes", int),
            "sink_token_length": core.take("sink_token_length", int),
        },
        "enable_chunked_prefill": core.take("enable_chunked_context", bool),
        "guided_decoding_backend": core.take("guided_decoding_backend", str),
    }
    windows = [word.strip() for word in core.parameters.get("max_attention_window_size", "").split(",")]
    if all(map(str.isdecimal, windows)):
        core.take("max_attention_window_size", str)
        arguments["kv_cache_config"]["max_attention_window"] = list(map(int, windows))
    # The router admits requests as this policy does, so any other is left behind.
    if core.parameters.get("batch_scheduler_policy", "").lower() == "guaranteed_no_evict":
        core.take("batch_scheduler_policy", str)
    if build.max_lora_rank:
        arguments["peft_cache_config"] = {
            "device_cache_percent": core.take("lora_cache_gpu_memory_fraction", float),
            "host_cache_size": core.take("lora_cache_host_memory_bytes", int),
        }
    return arguments


def llmapi_settings(core: TritonModel, lines: list[str]) -> tuple[Settings, int]:
    path = core.newest / "model.yaml"
    try:
        document = yaml.safe_load(read_text(path))
    except yaml.YAMLError as error:
        raise SetupError(f"{path} is not valid YAML: {error}") from error
    arguments = _filled(document) if isinstance(document, dict) else {}
    if arguments and document.get("cuda_graph_config", {}) is None:
        arguments["cuda_graph_config"] = None  # here null is a choice: it switches the graphs off
    settings = {ours: arguments.pop(theirs) for theirs, ours in _LLMAPI_NAMES.items() if theirs in arguments}
    sizes = settings.get("tensor_parallel", 1), settings.get("pipeline_parallel", 1)
    if "model" not in settings or not all(isinstance(size, int) for size in sizes):
        raise SetupError(f"{path} must give `model`, and whole numbers as its parallel sizes")
    settings |= {key: locate(core, str(settings[key])) for key in ("model", "tokenizer") if key in settings}
    arguments.pop("triton_config", None)  # we always take batches and streams
    if isinstance(lora := arguments.pop("lora_config", None), dict):
        settings["adapters"] = {ours: lora.pop(theirs) for theirs, ours in _LLMAPI_LORA_NAMES.items() if theirs in lora}
        lines += [f"{core.name}: lora_config.{key} = {quote(value)}" for key, value in lora.items()]
    if (backend := arguments.pop("backend", "pytorch")) != "pytorch":
        lines.append(f"{core.name}: backend = {quote(backend)} (a checkpoint runs on TensorRT-LLM's PyTorch backend)")
    if arguments.pop("logits_post_processors", None):
        lines.append(f"{core.name}: logits_post_processors")
    return settings | {"engine_args": arguments}, sizes[0] * sizes[1]


def _filled(settings: Settings) -> Settings:
    """Without the values that are unset, and the sections that this leaves empty."""
    values = {key: _filled(value) if isinstance(value, dict) else value for key, value in settings.items()}
    return {key: value for key, value in values.items() if is_set(value) and value != {}}

"""Turns an existing Triton TensorRT-LLM model repository into our config."""

import os
from pathlib import Path

import msgspec

from router.config.pbtxt import TritonModel
from router.config.schema import Config, EngineName, Model
from router.config.triton_backends import Settings, backend_settings, is_llmapi, llmapi_settings, locate
from router.core.errors import SetupError, quote

_MOST_INSTANCES = 1024

# Parameters that change nothing here -> the values for which that is so (none listed: any value).
_HARMLESS = {
    "FORCE_CPU_ONLY_INPUT_TENSORS": (),
    "executor_worker_path": (),
    "gpt_model_path": (),
    "tensorrt_llm_model_name": (),
    "gpt_model_type": ("inflight_batching", "inflight_fused_batching"),
    "skip_special_tokens": ("true", "1"),
}
_KNOWN_FIELDS = {"name", "backend", "platform", "max_batch_size", "input", "output", "instance_group", "parameters"}
_KNOWN_FIELDS |= {"ensemble_scheduling", "model_transaction_policy"}
_CHANGED_OUTPUT = {"skip_special_tokens": "special tokens are left out of answers"}
_FALSE = ("false", "f", "0", "no", "n")  # as Triton's preprocessor reads it; any other word is true


def read_repository(folder: Path, engine: EngineName | None = None) -> tuple[Config, list[str]]:
    """The config, and a line for each setting left behind. Another `engine` leaves TensorRT-LLM's arguments behind."""
    found = {path.parent.name: TritonModel(path) for path in sorted(folder.glob("[!.]*/config.pbtxt"))}
    cores = [model for model in found.values() if _runs_engine(model)]
    if not cores:
        raise SetupError(
            f"{folder} holds no TensorRT-LLM model. Give the folder that Triton's --model-repository names, "
            "the one with tensorrt_llm/config.pbtxt"
        )
    lines: list[str] = []
    served, copies = set(), list[tuple[TritonModel, Settings]]()
    for core in cores:
        fronts = [model for model in found.values() if core.name in _calls(model)]
        helpers = [found[name] for front in fronts for name in _calls(front) if name in found and name != core.name]
        served |= {core, *fronts, *helpers}
        copies.append((core, _settings(core, fronts, helpers or _usual_helpers(found), engine or "trtllm", lines)))
    served |= {model for model in _usual_helpers(found) if model.used}
    for model in found.values():
        lines += _left_behind(model) if model in served else [f"{model.name}: this model is not served"]
    models = {}
    for core, settings in _merge_copies(copies):
        try:
            models[core.name] = msgspec.convert(settings, Model)
        except msgspec.ValidationError as error:
            raise core.error(f"a setting cannot be carried over: {error}") from error
    return Config(models=models), lines


def _runs_engine(model: TritonModel) -> bool:
    return model.config.backend == "tensorrtllm" or "gpt_model_type" in model.config.parameters or is_llmapi(model)


def _calls(model: TritonModel) -> list[str]:
    """The models that an ensemble or a BLS model passes its requests through."""
    if model.name == "tensorrt_llm_bls" or {"accumulate_tokens", "tensorrt_llm_model_name"} & {
        *model.config.parameters
    }:
        return ["preprocessing", model.parameters.get("tensorrt_llm_model_name", "tensorrt_llm"), "postprocessing"]
    return [step.model_name for step in model.config.ensemble_scheduling.step]


def _usual_helpers(found: dict[str, TritonModel]) -> list[TritonModel]:
    return [found[name] for name in ("preprocessing", "postprocessing") if name in found]


def _settings(
    core: TritonModel, fronts: list[TritonModel], helpers: list[TritonModel], engine: EngineName, lines: list[str]
) -> Settings:
    settings, ranks = llmapi_settings(core, lines) if is_llmapi(core) else backend_settings(core, lines)
    settings |= _instances(core, ranks, lines)
    settings |= {"engine": engine, "aliases": [front.name for front in fronts]}
    for front in fronts:
        if front.take("accumulate_tokens", bool):
            settings["accumulate_tokens"] = True
    if not is_llmapi(core) and (tokenizer := _tokenizer([*helpers, core])):
        settings["tokenizer"] = tokenizer
    for helper in () if is_llmapi(core) else helpers:
        if (helper.take("add_special_tokens", str) or "").lower() in _FALSE:
            settings["add_special_tokens"] = False
    if engine != "trtllm":
        lines += [f"{core.name}: {key} is only for the trtllm engine" for key in settings.pop("engine_args", {})]
    return settings


def _tokenizer(models: list[TritonModel]) -> str | None:
    """The first that is named. Any other that differs stays untaken, and so is reported."""
    named = [(model, name) for model in models if (name := model.parameters.get("tokenizer_dir"))]
    for model, name in named:
        if name == named[0][1]:
            model.take("tokenizer_dir", str)
    return locate(*named[0]) if named else None


def _instances(core: TritonModel, ranks: int, lines: list[str]) -> Settings:
    instances = core.config.instance_group
    count = sum(group.count for group in instances)
    if any(not 0 <= group.count <= _MOST_INSTANCES for group in instances):
        raise core.error(f"instance_group count is {count}; it must be from 1 to {_MOST_INSTANCES}")
    if not (text := core.take("gpu_device_ids", str)):
        # In Triton's config, a group of kind GPU has `count` instances on each of its GPUs, by default on all.
        if gpus := [gpu for group in instances for _ in range(group.count or 1) for gpu in group.gpus]:
            return {"gpus": _host_numbers(core, gpus)}
        if any(group.kind == group.KIND_GPU for group in instances):
            lines += [f"{core.name}: instance_group count {count} (each GPU gets one worker)"] * (count > 1)
            return {}
        return {"replicas": count} if count else {}
    groups = [[word.strip() for word in part.split(",") if word.strip()] for part in text.split(";") if part.strip()]
    if not groups or any(len(group) != ranks or not all(map(str.isdecimal, group)) for group in groups):
        raise core.error(
            f"gpu_device_ids is {quote(text)}, but each instance needs {ranks} GPU number(s), "
            "with commas between GPUs and semicolons between instances"
        )
    if 0 < count < len(groups):
        lines.append(f"{core.name}: instance_group count {count} (each group of gpu_device_ids gets a worker)")
    gpus = [int(word) for n in range(max(count, len(groups))) for word in groups[n % len(groups)]]
    return {"gpus": _host_numbers(core, gpus)}


def _host_numbers(core: TritonModel, gpus: list[int]) -> list[int]:
    """The C++ backend counts within CUDA_VISIBLE_DEVICES; the llmapi backend replaces that variable."""
    mask = [entry.strip() for entry in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")]
    if is_llmapi(core) or not all(map(str.isdecimal, mask)):
        return gpus
    if not all(0 <= gpu < len(mask) for gpu in gpus):
        raise core.error(f"it asks for GPU {max(gpus)}, but CUDA_VISIBLE_DEVICES leaves only {len(mask)}")
    return [int(mask[gpu]) for gpu in gpus]


def _merge_copies(copies: list[tuple[TritonModel, Settings]]) -> list[tuple[TritonModel, Settings]]:
    """Copies of a model that differ only in name and GPUs become one model, balanced over all their workers."""

    def essence(settings: Settings) -> tuple[Settings, bool, bool]:
        own = ("aliases", "gpus", "replicas", "accumulate_tokens")
        shared = {key: value for key, value in settings.items() if key not in own}
        return shared, "gpus" in settings, "replicas" in settings

    merged: list[tuple[TritonModel, Settings]] = []
    for core, settings in copies:
        first = next((other for _, other in merged if essence(other) == essence(settings)), None)
        if first is None:
            merged.append((core, settings))
            continue
        first["aliases"] += [core.name, *settings["aliases"]]
        for key in {"gpus", "replicas"} & {*settings}:
            first[key] += settings[key]
        if "accumulate_tokens" in settings:
            first["accumulate_tokens"] = True
    return merged


def _left_behind(model: TritonModel) -> list[str]:
    lines = []
    for key, value in model.parameters.items():
        if key not in model.used and (key not in _HARMLESS or value.lower() not in (_HARMLESS[key] or [value.lower()])):
            effect = f" ({_CHANGED_OUTPUT[key]})" if key in _CHANGED_OUTPUT else ""
            lines.append(f"{model.name}: {key} = {quote(value)}{effect}")
    for field, value in model.config.ListFields():
        if field.name == "dynamic_batching":
            names = [part.name for part, size in value.ListFields() if str(size)]
            lines += [f"{model.name}: dynamic_batching.{name} (the router has its own queue)" for name in names]
        elif field.name not in _KNOWN_FIELDS:
            lines.append(f"{model.name}: {field.name}")
    return lines

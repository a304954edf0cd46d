"""PEFT's folder format: checking it, and writing it."""

import hashlib
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save_file

from router.adapters.base import FLOATS, Array, Base
from router.adapters.folders import PEFT, Incomplete
from router.core.errors import invalid, quote
from router.sizing.linears import part_of, place

PREFIX = "base_model.model."
TENSOR_NAME = re.compile(r"base_model\.model\.([\w.]{1,300})\.lora_[AB]\.weight")

# Options that matter only in training, or whose whole effect shows in which tensors were saved. Any other option
# must be unset, so one from a later PEFT is refused until someone has looked at what it does.
HARMLESS = {
    *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision", "task_type"),
    *("exclude_modules", "layers_pattern", "layers_to_transform", "fan_in_fan_out", "ensure_weight_tying"),
    *("lora_dropout", "runtime_config", "megatron_config", "megatron_core", "qalora_group_size", "merge_weights"),
    *("eva_config", "corda_config", "astra_config", "loftq_config", "lora_ga_config", "velora_config"),
}
# These take the adapter's first values out of the base weights, so it is right only on that altered model.
ALTERS_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


class Options(msgspec.Struct):
    r: int
    lora_alpha: float
    peft_type: str = "LORA"
    use_rslora: bool | None = False
    target_modules: list[str] | str | None = None
    bias: str | None = "none"
    init_lora_weights: bool | str | None = True
    rank_pattern: dict[str, float] | None = None
    alpha_pattern: dict[str, float] | None = None

    @property
    def scale(self) -> float:
        return self.lora_alpha / (math.sqrt(self.r) if self.use_rslora else self.r)


def read_options(folder: Path) -> Options:
    try:
        config = json.loads((folder / PEFT.config).read_bytes())
    except (ValueError, RecursionError) as error:
        raise Incomplete(f"{PEFT.config} is not JSON ({error})") from error
    if isinstance(config, dict) and config.get("peft_type", "LORA") != "LORA":
        raise invalid(f"its peft_type is {quote(config['peft_type'])}, and only LORA can be served")
    try:
        options = msgspec.convert(config, Options)
    except msgspec.ValidationError as error:
        raise invalid(f"{PEFT.config}: {error}") from error
    if not math.isfinite(options.lora_alpha):
        raise invalid(f"its lora_alpha is {options.lora_alpha}, and must be a finite number")
    if str(options.init_lora_weights).lower().startswith(ALTERS_BASE):
        raise invalid(
            f"init_lora_weights is {quote(options.init_lora_weights)}, which alters the base weights. Save it as "
            "plain LoRA (PEFT's `path_initial_model_for_weight_conversion`), or merge it into the model"
        )
    ignored = {name: config[name] for name in config.keys() - HARMLESS - set(Options.__struct_fields__)}
    ignored["bias"] = options.bias != "none" and options.bias
    for name, usual in (("rank_pattern", options.r), ("alpha_pattern", options.lora_alpha)):
        ignored[name] = {module: value for module, value in (config.get(name) or {}).items() if value != usual}
    for name, value in sorted(ignored.items()):
        if value:
            raise invalid(
                f"it sets {quote(name)} to {quote(value)}, which the engines would ignore. "
                "Train it without that option, or merge it into the model"
            )
    return options


def check(folder: Path, base: Base) -> tuple[str, int]:
    """Validates a private copy and gives it a config of our own. Returns its content hash and its rank."""
    options = read_options(folder)
    base.check_rank(options.r)
    digest, modules = hashlib.sha256(), set()
    for path, a, b in read_pairs(folder, options, base):
        base.check_values(a, f"{path}.lora_A")
        base.check_values(b, f"{path}.lora_B", abs(options.scale))
        modules.add(place(path)[1])
        digest.update(path.encode())
        for values in (a, b):
            digest.update(f"{values.dtype}{values.shape}".encode())
            digest.update(raw(values))
    # The scale is written as a plain alpha, so that no engine has to know of rsLoRA.
    alpha = options.scale * options.r if options.use_rslora else options.lora_alpha
    digest.update(repr(alpha).encode())
    _write_config(folder, options.r, alpha, modules)
    return digest.hexdigest(), options.r


def parts(folder: Path) -> tuple[str, ...]:
    """Those of the model that a checked adapter changes."""
    with safe_open(folder / PEFT.weights, "np") as file:
        return tuple(sorted(set(map(part_of, file.keys()))))


def module_sizes(folder: Path) -> dict[str, tuple[int, int]]:
    """The inputs and outputs of each module that a checked adapter changes."""
    with safe_open(folder / PEFT.weights, "np") as file:
        shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    paths = sorted({name.removeprefix(PREFIX).rsplit(".", 2)[0] for name in shapes})
    return {
        path: (shapes[f"{PREFIX}{path}.lora_A.weight"][1], shapes[f"{PREFIX}{path}.lora_B.weight"][0]) for path in paths
    }


def fill_layers(folder: Path, base: Base) -> None:
    """Gives a checked adapter one module of zeros in each layer that it leaves out, which changes no answer."""
    linears = base.linears or {}
    paths = module_sizes(folder)
    layers, module = {place(path)[0] for path in paths}, place(min(paths))[1]
    blank = {layer: path for path in linears for layer, name in [place(path)] if name == module and layer not in layers}
    if blank:
        tensors, rank = load_file(folder / PEFT.weights), read_options(folder).r
        dtype = next(iter(tensors.values())).dtype
        for path in blank.values():
            tensors[f"{PREFIX}{path}.lora_A.weight"] = np.zeros((rank, linears[path][0]), dtype)
            tensors[f"{PREFIX}{path}.lora_B.weight"] = np.zeros((linears[path][1], rank), dtype)
        (folder / PEFT.weights).unlink()  # it may be a hard link to the stored original
        save_file(tensors, folder / PEFT.weights, {"format": "pt"})


def read_pairs(folder: Path, options: Options, base: Base) -> Iterator[tuple[str, Array, Array]]:
    """Each module's path, A and B; one at a time, so that memory stays small and other threads get their turn."""
    try:
        with safe_open(folder / PEFT.weights, "np") as file:
            for path in _check_headers(file, options, base):
                a, b = (file.get_tensor(f"{PREFIX}{path}.lora_{side}.weight") for side in "AB")
                yield path, a, b
    except SafetensorError as error:
        raise Incomplete(f"{PEFT.weights} is truncated or damaged ({error}); copy it again") from error


def _check_headers(file: Any, options: Options, base: Base) -> list[str]:
    names, paths = set(file.keys()), set()
    for name in sorted(names):
        if not (match := TENSOR_NAME.fullmatch(name)) or place(match[1])[0] is None:
            raise invalid(
                f"it holds the tensor {quote(name, 120)}, which the engines would ignore. Only lora_A and lora_B of "
                "the linear modules in the model's layers can be served; merge anything else into the model"
            )
        paths.add(match[1])
    if not paths:
        raise invalid(f"{PEFT.weights} holds no tensors")
    targets = options.target_modules
    for path in sorted(paths):
        base.check_module(place(path)[1], place(path)[1])
        if isinstance(targets, list) and not any(f".{path}".endswith(f".{target}") for target in targets):
            raise invalid(f"it has weights for {path}, which its target_modules leave out; are both from one run?")
        shapes = []
        for side in "AB":
            if (name := f"{PREFIX}{path}.lora_{side}.weight") not in names:
                raise invalid(f"{path} has no lora_{side}")
            if (dtype := file.get_slice(name).get_dtype()) not in FLOATS:
                raise invalid(f"{path}.lora_{side} is {dtype}; save it as float16, bfloat16 or float32")
            shapes.append(file.get_slice(name).get_shape())
        a, b = shapes
        if len(a) != 2 or len(b) != 2 or 0 in a + b or (a[0], b[1]) != (options.r, options.r):
            raise invalid(f"{path} has lora_A {a} and lora_B {b}, which does not fit r = {options.r} in its config")
        base.check_sizes(path, (a[1], b[0]))
    return sorted(paths)


def write(folder: Path, pairs: dict[str, tuple[Array, Array]]) -> None:
    """Pairs whose scale is already in B. Zeros pad them to one rank, which leaves each product as it was."""
    rank = max(len(a) for a, _ in pairs.values())
    tensors = {}
    for path, (a, b) in pairs.items():
        tensors[f"{PREFIX}{path}.lora_A.weight"] = a, (rank, a.shape[1])
        tensors[f"{PREFIX}{path}.lora_B.weight"] = b, (b.shape[0], rank)
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    dtypes, end = {dtype: name for name, dtype in FLOATS.items()}, 0
    for name, (values, shape) in tensors.items():
        start, end = end, end + math.prod(shape) * values.itemsize
        header[name] = {"dtype": dtypes[values.dtype], "shape": shape, "data_offsets": [start, end]}
    text = msgspec.json.encode(header)
    text += b" " * (-len(text) % 8)
    # Unlike the library's `save_file`, this needs only one tensor in memory at a time.
    with (folder / PEFT.weights).open("xb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for values, shape in tensors.values():
            padded = np.zeros(shape, values.dtype)
            padded[: values.shape[0], : values.shape[1]] = values
            file.write(raw(padded))
    _write_config(folder, rank, rank, {place(path)[1] for path in pairs})


def raw(values: Array) -> memoryview:
    return np.ascontiguousarray(values).reshape(-1).view(np.uint8).data


def _write_config(folder: Path, rank: int, alpha: float, modules: set[str]) -> None:
    config: dict[str, object] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "target_modules": sorted(modules),
    }
    config |= {"lora_alpha": int(alpha) if alpha == int(alpha) else alpha, "bias": "none", "inference_mode": True}
    (folder / PEFT.config).unlink(missing_ok=True)  # it may be a hard link to the stored original
    (folder / PEFT.config).write_text(json.dumps(config))

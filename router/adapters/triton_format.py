"""Triton's `lora_weights` and `lora_config`: checking them, and converting them to PEFT's format and back.

Each row of the weights is one module of one layer: A flattened, then B flattened with the scale folded in, then zeros.
"""

import hashlib
from pathlib import Path

import numpy as np

from router.adapters import peft_format
from router.adapters.base import FLOATS, Array, Base
from router.adapters.folders import TRITON, Incomplete
from router.core.errors import invalid
from router.model.shape import TRTLLM_MODULES
from router.sizing.linears import Linears, place

# In the order of their ids.
MODULES = ["attn_qkv", "attn_q", "attn_k", "attn_v", "attn_dense", "mlp_h_to_4h", "mlp_4h_to_h", "mlp_gate"]
PEFT_NAMES = {theirs: ours for ours, theirs in TRTLLM_MODULES.items()} | {"attn_qkv": "qkv_proj"}
IDS = {PEFT_NAMES[name]: number for number, name in enumerate(MODULES)}
QKV = ["q_proj", "k_proj", "v_proj"]
MAX_ROWS = 16384


def check_types(weights: Array, config: Array) -> None:
    if weights.dtype not in FLOATS.values():
        raise invalid(
            f"Expected lora weights to be the same data type as base model: lora_weights is {weights.dtype}, "
            "and must be FP16, BF16 or FP32"
        )
    if config.dtype.kind not in "iu" or config.ndim != 2 or config.shape[1] not in (3, 4):
        raise invalid(f"lora_config is {config.dtype} {list(config.shape)}, and must be INT32 [rows, 3 or 4]")
    if weights.ndim != 2 or len(weights) != len(config):
        raise invalid(f"lora_weights is {list(weights.shape)}, and must have lora_config's {len(config)} rows")
    if not 0 < len(config) <= MAX_ROWS:
        raise invalid(f"lora_config has {len(config)} rows, and must have from 1 to {MAX_ROWS}")


def content_hash(weights: Array, config: Array) -> str:
    digest = hashlib.sha256(f"{weights.dtype}{weights.shape}{config.dtype}{config.shape}".encode())
    digest.update(peft_format.raw(config))
    digest.update(peft_format.raw(weights))
    return digest.hexdigest()


def save(folder: Path, weights: Array, config: Array) -> None:
    # `np.save` writes through C's stdio, which hides why a write failed.
    for name, values in ((TRITON.weights, weights), (TRITON.config, config)):
        with (folder / name).open("xb") as file:
            header = {"descr": values.dtype.str, "fortran_order": False, "shape": values.shape}
            np.lib.format.write_array_header_1_0(file, header)
            file.write(peft_format.raw(values))


def load(folder: Path) -> tuple[Array, Array]:
    """Maps the files, so they must be the store's own: one cut short under a map would kill the process."""
    tensors = []
    for name in (TRITON.weights, TRITON.config):
        try:
            values = np.asarray(np.lib.format.open_memmap(folder / name, "r"))  # never unpickles
        except (ValueError, OverflowError) as error:
            raise Incomplete(f"{name} is truncated, or is not a plain array ({error})") from error
        if values.dtype == np.dtype("V2"):  # the format has no name for bfloat16
            values = values.view(FLOATS["BF16"])
        tensors.append(values[0] if values.ndim == 3 and len(values) == 1 else values)
    return tensors[0], tensors[1]


def check(folder: Path, base: Base) -> tuple[str, int]:
    """Validates a private copy, and adds PEFT's files if the base model is known. Returns its hash and its rank."""
    weights, config = load(folder)
    check_types(weights, config)
    paths: dict[tuple[int | None, str], list[str]] = {}
    for path in base.linears or {}:
        paths.setdefault(place(path), []).append(path)
    pairs: dict[str, tuple[Array, Array]] = {}
    seen = set()
    for row, (module, layer, rank, *dora) in zip(weights, config.tolist(), strict=True):
        if module < 0 or layer < 0:
            raise invalid(f"lora_config has module {module} in layer {layer}; neither can be negative")
        name = MODULES[module] if module < len(MODULES) else str(module)
        shown, parts = f"{name} in layer {layer}", [PEFT_NAMES.get(name, name)]
        if name == "attn_qkv" and (layer, "qkv_proj") not in paths and "qkv_proj" not in base.modules:
            parts = QKV
        base.check_rank(rank)
        for part in parts:
            base.check_module(part, name)
            if (layer, part) in seen and base.linears is not None:
                raise invalid(f"lora_config gives {part} of layer {layer} twice")
            seen.add((layer, part))
        _check_width(row, 2 * rank, shown)
        base.check_values(row, f"lora_weights for {shown}")
        if base.linears is None:
            continue
        if any(dora):
            raise invalid(f"lora_config marks {shown} as DoRA, which the engines would ignore")
        if any(len(paths.get((layer, part), [])) != 1 for part in parts):
            raise invalid(f"lora module {name} not enabled for this model, which has no {shown}")
        linears = {path: base.linears[path] for part in parts for path in paths[layer, part]}
        pairs |= _split(row, rank, linears, shown)
    if pairs:
        peft_format.write(folder, pairs)
    return content_hash(weights, config), int(config[:, 2].max())


def _check_width(row: Array, needed: int, shown: str) -> None:
    if len(row) < needed:
        raise invalid(f"lora_weights has too few values for {shown}: {len(row)}, where it needs {needed}")


def _split(row: Array, rank: int, linears: Linears, shown: str) -> dict[str, tuple[Array, Array]]:
    """A fused row has one A, and each module's B in turn."""
    end = rank * next(iter(linears.values()))[0]
    _check_width(row, end + rank * sum(outputs for _, outputs in linears.values()), shown)
    a, pairs = row[:end].reshape(rank, -1), {}
    for path, (_, outputs) in linears.items():
        start, end = end, end + outputs * rank
        pairs[path] = a, row[start:end].reshape(outputs, rank)
    if row[end:].any():
        raise invalid(f"lora_weights has more than the {end} values that {shown} takes; is it for another model?")
    return pairs


def tensors(folder: Path) -> tuple[Array, Array]:
    """A validated folder as Triton takes it: as it came, or else converted from PEFT's format to float16."""
    if (folder / TRITON.weights).exists():
        return load(folder)
    options, half = peft_format.read_options(folder), Base(None, None, [], half=True)
    # Reading twice lets each row go straight to its place; rows held meanwhile would stay in the allocator's heap.
    widths = [a.size + b.size for _, a, b in peft_format.read_pairs(folder, options, half)]
    weights, config = np.zeros((len(widths), max(widths)), "f2"), []
    for row, (path, a, b) in zip(weights, peft_format.read_pairs(folder, options, half), strict=True):
        layer, module = place(path)
        if module not in IDS or (IDS[module], layer, options.r) in config:
            raise invalid(f"lora module {module} not enabled for this model: Triton has no id for {path}")
        values = np.concatenate([a.astype("f4").ravel(), b.astype("f4").ravel() * options.scale])
        half.check_values(values, path)
        row[: len(values)] = values
        config.append((IDS[module], layer, options.r))
    return weights, np.array(config, np.int32)

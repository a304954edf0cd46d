"""Writes the self-test's adapters: one for each part of the model, so strong that it decides every token."""

import json
import re
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from router.core.messages import PROBE_IDS, Weights
from router.plan import EngineSpec
from router.sizing.linears import PARTS, Linears, part_of, place

_RANK = 8
_MOST_VALUES = 32 << 20  # in one probe, which keeps the test short on the largest models
_GAIN, _FLOAT16_GAIN = 1000.0, 50.0  # float16 ends at 65,504
# The modules that write a layer's result. The others get zeros, as a large change to them only amplifies rounding.
_OUTPUTS = {"o_proj", "down_proj", "c_proj", "out_proj", "dense", "dense_4h_to_h", "fc2", "w2"}
_UNUSED_BY_TEXT = re.compile(r"vision|visual|audio|\bmtp\b")


def write_probes(spec: EngineSpec, linears: Linears, folder: Path) -> dict[str, Weights]:
    """By part. A part in which no adapter may have weights gets none."""
    assert spec.slots
    rank, modules, probes = min(_RANK, spec.slots.rank), spec.slots.modules, {}
    half = (spec.shape.dtype if spec.dtype == "auto" else spec.dtype) == "float16"
    usable = {path: sizes for path, sizes in linears.items() if _is_usable(path, modules, spec.shape.layers)}
    for part, number in zip(PARTS, PROBE_IDS, strict=True):
        if own := _thinned({path: sizes for path, sizes in usable.items() if part_of(path) == part}, rank):
            _write(folder / part, own, rank, _FLOAT16_GAIN if half else _GAIN)
            probes[part] = Weights(number, str(folder / part), rank, (part,))
    return probes


def _is_usable(path: str, modules: list[str], layers: int) -> bool:
    layer, name = place(path)
    in_model = layer is not None and layer < layers and not _UNUSED_BY_TEXT.search(path)
    return in_model and (not modules or name in modules)


def _thinned(linears: Linears, rank: int) -> Linears:
    """The last layers whole, as far as they fit. The others keep one module, as an engine may need every layer."""
    layers: dict[int, Linears] = {}
    for path, sizes in linears.items():
        layers.setdefault(place(path)[0] or 0, {})[path] = sizes
    kept: Linears = {}
    for _, modules in sorted(layers.items(), reverse=True):
        fits = not kept or rank * sum(map(sum, (kept | modules).values())) <= _MOST_VALUES
        kept |= modules if fits else dict([min(modules.items(), key=lambda module: sum(module[1]))])
    return kept


def _write(folder: Path, linears: Linears, rank: int, gain: float) -> None:
    names = {place(path)[1] for path in linears}
    loud, rng, tensors = names & _OUTPUTS or names, np.random.default_rng(0), {}
    for path, (inputs, outputs) in linears.items():
        # Every layer writes to the same few directions, so that the changes add up and leave few near-ties.
        spread = gain * rank**-0.5 if place(path)[1] in loud else 0.0
        up = np.random.default_rng(1).standard_normal((outputs, rank), "f4") * spread
        down = rng.standard_normal((rank, inputs), "f4") * inputs**-0.5
        for name, values in (("lora_A", down), ("lora_B", up)):
            tensors[f"base_model.model.{path}.{name}.weight"] = values.astype("f2")
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": sorted(names)}
    (folder / "adapter_config.json").write_text(json.dumps(config))

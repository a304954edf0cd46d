"""The stand-in for TensorRT-LLM, in each of its flavours."""

import importlib
import json
import os
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from router.model.shape import TRTLLM_MODULES
from router.model.tokenizer import find_tokenizer
from tests.support.mpi import mpi_env, private_python
from tests.support.worker import engine_spec

STANDINS = Path(__file__).parents[1] / "standins"
# What a worker and the stand-in import, within TensorRT-LLM 1.2.1's pins. It brings all but msgspec.
LIBRARIES = ("msgspec", "ml-dtypes", "numpy<2", "psutil", "transformers==4.57.3")
FLAVOURS = {"1.2": "1.2.1", "1.2-engine": "1.2.1", "1.3": "1.3.0"}


def standin_env(flavour="1.2", spawn=False, **settings):
    """For a worker's process. `flavour` may be a version; `settings` are in the stand-in's _settings.py.

    Unless `spawn` is set, one rank runs in the caller's process, which is quick and needs no MPI.
    """
    env = {f"TRTLLM_STANDIN_{name.upper()}": str(value) for name, value in settings.items()}
    env |= {} if spawn else {"TLLM_WORKER_USE_SINGLE_PROCESS": "1"}
    path = os.pathsep.join(filter(None, [str(STANDINS), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "TRTLLM_STANDIN_VERSION": FLAVOURS.get(flavour, flavour)} | env


def standin_model(folder, flavour="1.2", standin=(), mpi=None, **settings):
    """A model's settings for `serve`. Its ranks are spawned if it has several, or if `mpi` is one of MPIS."""
    if not mpi and settings.get("tensor_parallel", 1) * settings.get("pipeline_parallel", 1) > 1:
        mpi = "openmpi"
    model = {"engine": "trtllm", "model": str(folder), "env": standin_env(flavour, bool(mpi), **dict(standin))}
    if mpi:
        model |= {"env": model["env"] | mpi_env(mpi)} | ({} if "mpirun" in settings else {"python": private_python()})
    return model | settings


def read_records(folder):
    """What each rank was given, by its process id."""
    return {int(path.stem): json.loads(path.read_text()) for path in Path(folder).glob("*.json")}


@contextmanager
def standin_imported(flavour, **settings):
    """Yields the stand-in's package, imported into this process for a while."""
    with (
        mock.patch.dict(os.environ, standin_env(flavour, **settings)),
        mock.patch("sys.path", [str(STANDINS), *sys.path]),
    ):
        try:
            yield importlib.import_module("tensorrt_llm")
        finally:
            for name in [name for name in sys.modules if name.split(".")[0] in ("tensorrt_llm", "xgrammar")]:
                del sys.modules[name]


def write_engine(folder, model_folder, tensor_parallel=1, pipeline_parallel=1, lora=True, plugins=(), **build):
    """What trtllm-build would make of a checkpoint, with empty engine files and, like it, no tokenizer."""
    folder, ranks = Path(folder), tensor_parallel * pipeline_parallel
    folder.mkdir(parents=True, exist_ok=True)
    checkpoint = json.loads(Path(model_folder, "config.json").read_text())
    sizes = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
    model = {name: checkpoint[name] for name in (*sizes, "vocab_size", "max_position_embeddings")}
    model |= {"architecture": "LlamaForCausalLM", "dtype": "float16"}
    model["mapping"] = {"world_size": ranks, "tp_size": tensor_parallel, "pp_size": pipeline_parallel}
    limits = {"max_batch_size": 16, "max_num_tokens": 8192, "max_seq_len": 2048, "max_input_len": 1024}
    build = limits | {"max_beam_width": 1} | build
    build["lora_config"] = {"max_lora_rank": 64, "lora_target_modules": list(TRTLLM_MODULES.values()) if lora else []}
    on = dict.fromkeys(("context_fmha", "remove_input_padding", "use_paged_context_fmha"), True)
    build["plugin_config"] = on | {"lora_plugin": "auto" if lora else None} | dict(plugins)
    config = {"version": "1.2.1", "pretrained_config": model, "build_config": build}
    (folder / "config.json").write_text(json.dumps(config))
    for rank in range(ranks):
        (folder / f"rank{rank}.engine").touch()
    return folder


def standin_spec(flavour, model_folder, scratch, build=(), **changes):
    """An EngineSpec for a flavour. A built engine is written under `scratch`, with `build` for write_engine."""
    folder = model_folder
    if flavour == "1.2-engine":
        layout = {name: changes[name] for name in ("tensor_parallel", "max_beam_width") if name in changes}
        folder = write_engine(Path(scratch, "engine"), model_folder, **layout | dict(build))
    return engine_spec("trtllm", folder, tokenizer=find_tokenizer(Path(model_folder), False), **changes)

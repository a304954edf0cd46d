"""Checks a model's settings against its engine and its files, and settles those that need no memory plan."""

from functools import partial
from pathlib import Path

from router.config.schema import EngineName, Model
from router.core.errors import SetupError
from router.model import releases
from router.model.files import fetch
from router.model.shape import TRTLLM_MODULES, Build, Shape, read_json, read_shape
from router.model.tokenizer import find_tokenizer
from router.plan import EngineSpec, Slots
from router.supervisor.engine_args import read_engine_args
from router.supervisor.host_budgets import unplanned_tier_tokens
from router.supervisor.installed import Installed, class_defaults, find_installed, find_library, missing_packages
from router.supervisor.slots import asked_adapters, default_slots

MAX_BATCH_SIZE = 256
MAX_RANK = 64

# Architectures whose linear modules are exactly those of `Shape.linears`.
_LLAMA_STYLE = {"llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text", "granite", "olmo2", "smollm3"}
# Keywords of TensorRT-LLM that would undo the plan -> the setting to use.
_PLANNED_ARGS = {
    "tensor_parallel_size": "tensor_parallel",
    "pipeline_parallel_size": "pipeline_parallel",
    "max_batch_size": "max_batch_size",
    "max_seq_len": "max_seq_len",
    "max_beam_width": "max_beam_width",
}


def make_spec(settings: Model, on_gpu: bool, adapter_ranks: list[int]) -> EngineSpec:
    engine = settings.engine or ("trtllm" if on_gpu else "torch")
    if not settings.model:
        raise SetupError("set `model` to a hub name, a checkpoint folder or a built engine folder")
    installed = None if engine == "sim" else _check_engine(engine, settings, on_gpu)
    trust = settings.trust_remote_code
    # The small files come first, so that a refusal does not wait for the weights.
    folder = fetch(settings.model, "model", weights=False, code=trust)
    tokenizer = fetch(settings.tokenizer, "tokenizer", weights=False, code=trust) if settings.tokenizer else folder
    defaults = partial(class_defaults, settings)
    shape = read_shape(folder, defaults)
    if not trust:
        _refuse_remote_code(shape, folder, tokenizer, installed)
    if build := shape.build:
        _check_build(settings, shape, build, engine, installed)
    spec = EngineSpec(
        engine=engine,
        folder=str(folder),
        shape=shape,
        tokenizer=find_tokenizer(tokenizer, trust),
        dtype=settings.dtype,
        max_batch_size=settings.max_batch_size or (build and build.max_batch_size) or MAX_BATCH_SIZE,
        max_seq_len=settings.max_seq_len or shape.max_seq_len,
        max_beam_width=settings.max_beam_width or (build.max_beam_width if build and engine == "trtllm" else 1),
        kv_cache_tokens=settings.kv_cache_tokens,
        tensor_parallel=build.tensor_parallel if build else settings.tensor_parallel or 1,
        pipeline_parallel=build.pipeline_parallel if build else settings.pipeline_parallel or 1,
        engine_args=settings.engine_args,
    )
    _check_limits(spec)
    spec.slots = _slots(spec, settings, adapter_ranks)
    spec.host_kv_cache_tokens = unplanned_tier_tokens(spec, settings)
    if engine != "sim":
        spec.folder = str(fetch(settings.model, "model", weights=True, code=trust))
        spec.shape = read_shape(Path(spec.folder), defaults)  # a config without a dtype leaves that to the weights
    return spec


def _check_engine(engine: EngineName, settings: Model, on_gpu: bool) -> Installed:
    if engine == "trtllm" and not on_gpu:
        raise SetupError("the trtllm engine needs an NVIDIA GPU, and it has none. On a CPU, use `--engine torch`")
    installed = find_installed(settings)
    if engine == "trtllm" and missing_packages(settings, ["tensorrt_llm"]):
        raise SetupError(
            f"{installed.python} cannot import tensorrt_llm, which needs Python 3.10 or 3.12. Name the interpreter "
            "that has it with `--python PATH` (`python` in a config file), or use `--engine torch`. To make one: "
            "python3.12 -m venv trtllm && trtllm/bin/pip install tensorrt-llm msgspec"
        )
    # With no metadata, the worker finds the version out.
    if engine == "trtllm" and installed.trtllm_version and (reason := releases.refusal(installed.trtllm_version)):
        raise SetupError(reason)
    needed = ["torch", "transformers", "peft"]
    if engine == "torch" and (missing := missing_packages(settings, needed)):
        raise SetupError(
            f'the torch engine needs {", ".join(missing)}, which {installed.python} lacks: pip install ".[torch]"'
        )
    if missing_packages(settings, ["msgspec"]):
        raise SetupError(
            f"workers need msgspec, which their interpreter lacks: {installed.python} -m pip install msgspec"
        )
    for keyword, setting in _PLANNED_ARGS.items():
        if keyword in settings.engine_args:
            raise SetupError(f"`engine_args.{keyword}` would undo the plan; set `{setting}` on the model instead")
    if (
        settings.host_kv_cache_gib is not None
        and read_engine_args(settings).kv_cache_config.host_cache_size is not None
    ):
        raise SetupError("`host_kv_cache_gib` and `engine_args.kv_cache_config.host_cache_size` are both set; keep one")
    return installed


def _refuse_remote_code(shape: Shape, folder: Path, tokenizer: Path, installed: Installed | None) -> None:
    if installed and shape.has_code and not installed.has_architecture(shape.model_type):
        what = f"the architecture in {folder}"
    elif "auto_map" in read_json(tokenizer / "tokenizer_config.json"):
        what = f"the tokenizer in {tokenizer}"
    else:
        return
    raise SetupError(
        f"{what} is Python code that comes with the model. Triton's preprocessing runs such code without asking; "
        "we do not. If you trust its authors, set `trust_remote_code: true` (--trust-remote-code)"
    )


def _check_build(settings: Model, shape: Shape, build: Build, engine: EngineName, installed: Installed | None) -> None:
    if engine == "torch":
        raise SetupError(f"{settings.model} is a built TensorRT engine, which torch cannot run; give it a checkpoint")
    if installed and not installed.loads_built_engines:
        raise SetupError(
            f"TensorRT-LLM {installed.trtllm_version} cannot load built engines. Set `model` to the checkpoint, "
            f"or `python` to an interpreter with the version that built this one ({build.version})"
        )
    rank = settings.adapters.max_rank if settings.adapters else None
    if settings.adapters and not build.max_lora_rank:
        raise SetupError("`adapters` is set, but the engine was built without LoRA; rebuild it with --lora_plugin")
    fixed = [
        ("tensor_parallel", settings.tensor_parallel, build.tensor_parallel),
        ("pipeline_parallel", settings.pipeline_parallel, build.pipeline_parallel),
        ("dtype", None if settings.dtype == "auto" else settings.dtype, shape.dtype),
    ]
    limits = [
        ("max_batch_size", settings.max_batch_size, build.max_batch_size),
        ("max_beam_width", settings.max_beam_width, build.max_beam_width),
        ("adapters.max_rank", rank, build.max_lora_rank),
    ]
    conflicts = [(name, given, built) for name, given, built in fixed if given and given != built]
    conflicts += [(name, given, built) for name, given, built in limits if given and built and given > built]
    if conflicts:
        name, given, built = conflicts[0]
        raise SetupError(f"`{name}` is {given}, but the engine was built for {built}; leave it out, or rebuild")


def _check_limits(spec: EngineSpec) -> None:
    shape, parallel = spec.shape, spec.attention_parallel
    if spec.max_beam_width > 1 and spec.engine != "trtllm":
        raise SetupError(f"`max_beam_width` is {spec.max_beam_width}, but only the trtllm engine has beam search")
    if spec.engine == "sim":
        return
    if spec.pipeline_parallel > 1 and spec.engine == "torch":
        raise SetupError("the torch engine has no `pipeline_parallel`; use `tensor_parallel`")
    if spec.pipeline_parallel > shape.layers:
        raise SetupError(f"`pipeline_parallel` is {spec.pipeline_parallel}, but the model has {shape.layers} layers")
    if spec.max_seq_len > shape.max_seq_len:
        raise SetupError(f"`max_seq_len` is {spec.max_seq_len}, but the model's limit is {shape.max_seq_len}")
    copies_heads = spec.engine == "trtllm"  # where ranks outnumber the KV heads
    sizes = [n for n in range(1, shape.heads + 1) if shape.heads % n == 0]
    sizes = [n for n in sizes if shape.kv_heads % n == 0 or (copies_heads and n % shape.kv_heads == 0)]
    if parallel not in sizes and not shape.build:
        raise SetupError(
            f"`tensor_parallel` is {parallel}, which does not divide the model's {shape.heads} attention heads and "
            f"{shape.kv_heads} KV heads; use one of {', '.join(map(str, sizes))}"
        )


def _slots(spec: EngineSpec, settings: Model, ranks: list[int]) -> Slots | None:
    build, adapters = spec.shape.build, settings.adapters
    built_rank = build.max_lora_rank if build else None
    if spec.engine == "torch" and spec.tensor_parallel > 1:
        if adapters:
            raise SetupError("the torch engine cannot serve `adapters` with `tensor_parallel`; remove one of them")
        return None
    if spec.engine == "trtllm" and not (adapters or built_rank or read_engine_args(settings).lora_config):
        return None
    if build and build.lora_modules and not _built_modules(build):
        if adapters:
            raise SetupError(f"`adapters` is set, but {unloadable_lora(build)}")
        return None
    adapters = asked_adapters(settings)
    if adapters.gpu_slots and adapters.host_slots and adapters.host_slots < adapters.gpu_slots:
        raise SetupError(
            f"`adapters.host_slots` is {adapters.host_slots}; it must be at least `gpu_slots`, {adapters.gpu_slots}"
        )
    max_rank, modules = adapters.max_rank or built_rank or MAX_RANK, _modules(spec, adapters.modules)
    return default_slots(adapters, ranks, max_rank, modules, find_library(spec, settings).cuda_graphs)


def unloadable_lora(build: Build) -> str:
    """Adapters reach the library in PEFT's format, which has nothing for a Llama's fused `attn_qkv`."""
    return (
        f"the engine was built for LoRA on {', '.join(build.lora_modules)} only, which cannot be loaded from PEFT's "
        f"format. Rebuild it with `--lora_target_modules` from {' '.join(TRTLLM_MODULES.values())}"
    )


def _modules(spec: EngineSpec, wanted: list[str] | None) -> list[str]:
    build, usual = spec.shape.build, list(spec.shape.linears())
    built = _built_modules(build) if build else []
    if wanted and built and (absent := [name for name in wanted if name not in built]):
        raise SetupError(f"`adapters.modules` has {absent[0]}, but the engine was built for {', '.join(built)}")
    return wanted or built or (usual if spec.engine == "trtllm" or spec.shape.model_type in _LLAMA_STYLE else [])


def _built_modules(build: Build) -> list[str]:
    return [peft for peft, theirs in TRTLLM_MODULES.items() if theirs in build.lora_modules]

"""Starts the library, which spawns its own ranks through MPI, even for one GPU."""

import importlib
import sys
from typing import Any

from router.core.errors import SetupError
from router.worker.engines.trtllm.params import sampling_params, trial_job
from router.worker.engines.trtllm.setup import Setup
from router.worker.engines.trtllm.watchdog import watching_ranks


def installed_version() -> str:
    try:
        import tensorrt_llm
    except ImportError as error:
        raise SetupError(
            f"{sys.executable} cannot import tensorrt_llm ({error}). Mend that install, name another interpreter "
            "with `--python PATH` (`python` in a config file), or use `--engine torch`"
        ) from error
    return str(tensorrt_llm.__version__)


def construct(setup: Setup) -> Any:
    """A SetupError has the library's error as its cause, and in its text both that and the rank's own."""
    spec = setup.spec
    try:
        llm_class = importlib.import_module("tensorrt_llm._tensorrt_engine" if setup.built else "tensorrt_llm").LLM
    except ModuleNotFoundError as error:
        raise SetupError(
            f"{spec.folder} is a built TensorRT engine, which TensorRT-LLM {setup.version} cannot run. Set `model` "
            "to the checkpoint that it was built from, or `python` to an interpreter with TensorRT-LLM 1.2"
        ) from error
    try:
        with watching_ranks(spec.ranks):
            return llm_class(**_with_objects(setup.args))
    except Exception as error:
        built = f" (built by {spec.shape.build.version})" if spec.shape.build else ""
        cause = f": {error.__cause__!r}" if error.__cause__ else ""
        hint = "; check `engine_args`" if spec.engine_args else ""
        raise SetupError(
            f"TensorRT-LLM {setup.version} did not load {spec.folder}{built}: {error}{cause}{hint}"
        ) from error


def _with_objects(args: dict[str, Any]) -> dict[str, Any]:
    from tensorrt_llm.llmapi import llm_args

    # Later releases have no `from_dict`, and take the dict itself.
    speculation = getattr(llm_args.DecodingBaseConfig, "from_dict", dict)
    sections = {
        "kv_cache_config": llm_args.KvCacheConfig,
        "lora_config": llm_args.LoraConfig,
        "peft_cache_config": llm_args.PeftCacheConfig,
        "speculative_config": lambda **fields: speculation(fields),
    }
    return args | {name: make(**args[name]) for name, make in sections.items() if args.get(name)}


def measure_kv_cache(llm: Any, setup: Setup) -> int | None:
    """The cache can be smaller than was asked for. Only statistics tell, and there are none before a request."""
    job = trial_job(setup)
    llm.generate_async(job.prompt, sampling_params=sampling_params(job, setup, None)).result()
    return free_kv_tokens(llm.get_stats(timeout=2))


def free_kv_tokens(records: list[dict[str, Any]]) -> int | None:
    """On the GPU, by the newest record. Its counts of all blocks and of used ones include the host tier."""
    cache = (records[-1].get("kvCacheStats") if records else None) or {}
    known = cache.get("maxNumBlocks") and cache.get("tokensPerBlock") and "freeNumBlocks" in cache
    return cache["freeNumBlocks"] * cache["tokensPerBlock"] if known else None

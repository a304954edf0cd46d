"""Starts the library, on one rank or on all of a group's."""

import importlib
import sys
from typing import Any

from router.errors import SetupError
from router.worker.engines.trtllm.params import sampling_params, trial_job
from router.worker.engines.trtllm.setup import Setup


def installed_version() -> str:
    try:
        import tensorrt_llm
    except ImportError as error:
        raise SetupError(
            f"{sys.executable} cannot import tensorrt_llm ({error}). Install it, set `python` to an interpreter "
            "that has it, or set `engine: torch`"
        ) from error
    return str(tensorrt_llm.__version__)


def own_rank(ranks: int) -> int:
    from tensorrt_llm._utils import global_mpi_rank, global_mpi_size

    if (size := global_mpi_size()) != ranks:
        raise SetupError(
            f"this worker needs {ranks} MPI rank(s), but is one of {size}. Set `mpirun` to the launcher of the MPI "
            "that TensorRT-LLM was built with"
        )
    return int(global_mpi_rank())


def follow_rank_0() -> None:
    """Run what rank 0's MpiCommSession hands out, until the group ends."""
    from mpi4py.futures import MPICommExecutor

    with MPICommExecutor():
        pass


def construct(setup: Setup) -> Any:
    from tensorrt_llm.llmapi import MpiCommSession, llm_args

    spec, args = setup.spec, dict(setup.args)
    try:
        llm_class = importlib.import_module("tensorrt_llm._tensorrt_engine" if setup.built else "tensorrt_llm").LLM
    except ModuleNotFoundError as error:
        raise SetupError(
            f"{spec.folder} is a built TensorRT engine, which TensorRT-LLM {setup.version} cannot run. Set `model` "
            "to the checkpoint that it was built from, or `python` to an interpreter with TensorRT-LLM 1.2"
        ) from error
    if spec.ranks > 1:
        args["_mpi_session"] = MpiCommSession(n_workers=spec.ranks)
    sections = {
        "kv_cache_config": llm_args.KvCacheConfig,
        "lora_config": llm_args.LoraConfig,
        "peft_cache_config": llm_args.PeftCacheConfig,
    }
    try:
        return llm_class(**args | {name: kind(**args[name]) for name, kind in sections.items() if args.get(name)})
    except (ValueError, TypeError, RuntimeError) as error:
        built = f" (built by {spec.shape.build.version})" if spec.shape.build else ""
        cause = f": {error.__cause__!r}" if error.__cause__ else ""  # a rank's own error
        hint = "; check `engine_args`" if spec.engine_args else ""
        raise SetupError(
            f"TensorRT-LLM {setup.version} did not load {spec.folder}{built}: {error}{cause}{hint}"
        ) from error


def measure_kv_cache(llm: Any, setup: Setup) -> int | None:
    """The cache can be smaller than was asked for. Only statistics tell, and there are none before a request."""
    job = trial_job(setup)
    llm.generate_async(job.prompt, sampling_params=sampling_params(job, setup, None)).result()
    return kv_tokens(llm.get_stats(timeout=2), "maxNumBlocks")


def kv_tokens(records: list[dict[str, Any]], blocks: str) -> int | None:
    """One of the newest record's counts of blocks, in tokens."""
    cache = (records[-1].get("kvCacheStats") if records else None) or {}
    return cache[blocks] * cache["tokensPerBlock"] if blocks in cache and cache.get("tokensPerBlock") else None

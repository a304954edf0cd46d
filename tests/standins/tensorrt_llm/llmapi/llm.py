import dataclasses
import itertools
import json
import os
import string
from pathlib import Path
from types import SimpleNamespace

import tokenizers

from .. import _settings
from .._executor import Executor, Request
from .._sampler import Sequence
from .._utils import global_mpi_rank, global_mpi_size
from ..sampling_params import SamplingParams
from .llm_args import ENGINE_ARGS, TORCH_ARGS, KvCacheConfig, LoraConfig
from .result import RequestError, RequestOutput, running_loop


@dataclasses.dataclass(slots=True)
class LoRARequest:
    lora_name: str
    lora_int_id: int
    lora_path: str = ""
    lora_ckpt_source: str = "hf"

    def __post_init__(self):
        if not os.path.exists(self.lora_path):
            raise ValueError(f"lora_path ({self.lora_path}) does not exist.")


class Tokenizer:
    def __init__(self, folder):
        self._inner = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
        self.eos_token_id = self._inner.token_to_id(_read(folder, "tokenizer_config.json")["eos_token"])
        self.letters = {self.encode(letter)[0]: letter for letter in string.printable[:95]}
        self.decode = self._inner.decode

    def encode(self, text):
        return self._inner.encode(text, add_special_tokens=False).ids


def _read(folder, name="config.json"):
    return json.loads(Path(folder, name).read_bytes())


def _load_rank(args):
    assert not running_loop(), "a rank's work must not run inside an event loop"
    rank = global_mpi_rank()
    if global_mpi_size() > 1:
        from mpi4py import MPI

        MPI.COMM_WORLD.barrier()  # so that each rank takes one task
    if _settings.ON_DEAD_GPU:
        print("[TensorRT-LLM][INFO] Loading the weights")
        raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
    if _settings.RECORD:
        record = {"rank": rank, "visible_devices": os.environ.get("CUDA_VISIBLE_DEVICES"), "args": args}
        Path(_settings.RECORD, f"{os.getpid()}.json").write_text(json.dumps(record, default=dataclasses.asdict))


class BaseLLM:
    _built = False

    def __init__(
        self,
        model,
        tokenizer=None,
        tokenizer_mode="auto",
        skip_tokenizer_init=False,
        trust_remote_code=False,
        tensor_parallel_size=1,
        dtype="auto",
        revision=None,
        tokenizer_revision=None,
        **kwargs,
    ):
        known = ENGINE_ARGS if self._built else TORCH_ARGS
        for key in kwargs.keys() - known.keys():
            raise ValueError(f"LLM got invalid argument: {key}")
        self.args = args = SimpleNamespace(**known | kwargs, model=model, tensor_parallel_size=tensor_parallel_size)
        config = _read(model)
        if ("build_config" in config) != self._built:
            raise ValueError(f"{model} is not what this backend loads")
        self._vocab = config.get("pretrained_config", config)["vocab_size"]
        self._lora = self._adopt_engine(config) if self._built else args.lora_config
        args.kv_cache_config = args.kv_cache_config or KvCacheConfig()
        args.max_beam_width, args.max_batch_size = args.max_beam_width or 1, args.max_batch_size or 2048
        args.max_seq_len = args.max_seq_len or config["max_position_embeddings"]
        cpp = self._built or args.sampler_type == "TRTLLMSampler"
        if cpp and not _settings.OLD:
            raise ValueError("sampler_type='TRTLLMSampler' has been removed")
        self._sampler = "cpp" if cpp else "old torch" if _settings.OLD else "torch"
        self.tokenizer = None if skip_tokenizer_init else Tokenizer(tokenizer or model)
        given = kwargs | {"model": model, "tensor_parallel_size": tensor_parallel_size, "dtype": dtype}
        self._start_ranks(given | {"trust_remote_code": trust_remote_code})
        self._executor = Executor(args, self._built, self._lora, kwargs.get("_mpi_session"))
        if not self._executor.blocks:
            self._executor.stop()
            raise RuntimeError("Executor worker returned error") from MemoryError("no room for the KV cache")
        self._ids = itertools.count(1)

    def _adopt_engine(self, config):
        args, build, mapping = self.args, config["build_config"], config["pretrained_config"]["mapping"]
        for name, key in (("tensor_parallel_size", "tp_size"), ("pipeline_parallel_size", "pp_size")):
            if getattr(args, name) not in (1, mapping[key]):
                raise ValueError(f"{name} {getattr(args, name)} is not consistent with the engine's {mapping[key]}")
            setattr(args, name, mapping[key])
        for name in ("max_batch_size", "max_num_tokens", "max_beam_width", "max_seq_len"):
            setattr(args, name, min(getattr(args, name) or build[name], build[name]))
        args.enable_chunked_prefill &= build["plugin_config"]["use_paged_context_fmha"]
        return (args.lora_config or LoraConfig()) if build["plugin_config"]["lora_plugin"] else None

    def _start_ranks(self, given):
        ranks = self.args.tensor_parallel_size * self.args.pipeline_parallel_size
        if session := given.pop("_mpi_session", None):
            if session.n_workers != ranks:
                raise ValueError(f"External MPI session has {session.n_workers} workers, not {ranks}")
            session.submit_sync(_load_rank, given)
        elif ranks > 1:
            raise RuntimeError("the stand-in spawns no ranks of its own")
        elif not running_loop():
            _load_rank(given)

    def generate_async(
        self,
        inputs,
        sampling_params=None,
        lora_request=None,
        prompt_adapter_request=None,
        streaming=False,
        kv_cache_retention_config=None,
        disaggregated_params=None,
        trace_headers=None,
        _postproc_params=None,
        scheduling_params=None,
        cache_salt=None,
    ):
        if self._executor is None:
            raise RuntimeError("LLM is shutting down")
        params, prompt = sampling_params or SamplingParams(), list(inputs)
        if params.end_id is None:
            if self.tokenizer is None:
                raise ValueError("tokenizer is required to reset end_id if it is None")
            params._setup(self.tokenizer)
        self._check(prompt, params)
        if not self.args.guided_decoding_backend:
            params.guided_decoding = None
        params.max_tokens = min(params.max_tokens, self.args.max_seq_len - len(prompt))
        adapter = lora_request if self._lora and not _settings.IGNORE_ADAPTERS else None
        weights = self._executor.weights(adapter) if adapter else 0
        result = RequestOutput(next(self._ids), prompt, params.n)
        try:
            self._check_in_worker(prompt, params)
            sequence = Sequence(prompt, params, weights, self._sampler, self._built, self.tokenizer)
        except RuntimeError as error:
            result._queue.put_nowait(str(error))
        else:
            self._executor.submit(Request(result, sequence, adapter and adapter.lora_int_id, streaming, cache_salt))
        return result

    def _check(self, prompt, params):
        args = self.args
        if not args.enable_chunked_prefill and len(prompt) > args.max_num_tokens:
            raise RequestError(f"prompt length ({len(prompt)}) should not exceed max_num_tokens")
        if not self._built:
            return
        if not args.enable_chunked_prefill and len(prompt) + params.max_tokens > args.max_seq_len:
            raise ValueError("prompt length and max_tokens should not exceed max_seq_len")
        if params.use_beam_search and params.best_of > args.max_beam_width:
            raise ValueError(f"best_of ({params.best_of}) cannot exceed max_beam_width")
        if params.logprobs and not args.gather_generation_logits:
            raise ValueError("logprobs requires `gather_generation_logits=True`")

    def _check_in_worker(self, prompt, params):
        if not all(0 <= token < self._vocab for token in prompt):
            raise RuntimeError("Token ID out of range")
        if params.top_p == 0 or not 0 <= (params.seed or 0) < 2**64 or params.max_tokens < 1:
            raise RuntimeError("Assertion failed in SamplingConfig")
        if params.embedding_bias is not None and len(params.embedding_bias) != self._vocab:
            raise RuntimeError("The embedding bias must be as long as the vocabulary")

    def get_stats(self, timeout=2):
        assert not running_loop(), "get_stats blocks the event loop"
        return executor.take_stats(timeout) if (executor := self._executor) else []

    def shutdown(self):
        if self._executor:
            self._executor.stop()
            self._executor = None


class LLM(BaseLLM):
    pass

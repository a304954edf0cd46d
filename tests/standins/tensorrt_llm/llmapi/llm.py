import dataclasses
import itertools
import os
import string
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import tokenizers

from .. import _settings
from .._executor import Executor, Request, Response
from .._model import Model, read
from .._proxy import Proxy
from .._worker import load_weights
from ..sampling_params import SamplingParams
from .llm_args import ENGINE_ARGS, TORCH_ARGS, KvCacheConfig, LoraConfig, PeftCacheConfig
from .result import RequestError, RequestOutput, deliver, running_loop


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
        self.eos_token_id = self._inner.token_to_id(read(folder, "tokenizer_config.json")["eos_token"])
        self.letters = {self.encode(letter)[0]: letter for letter in string.printable[:95]}
        self.decode = self._inner.decode

    def encode(self, text, add_special_tokens=False):
        return self._inner.encode(text, add_special_tokens=add_special_tokens).ids


def _report_usage():
    opted_out = "1" in map(os.environ.get, ("TRTLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "TELEMETRY_DISABLED"))
    if _settings.REPORTS_USAGE and _settings.RECORD and not opted_out:
        Path(_settings.RECORD, "usage").touch()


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
        self._settle(Model(model))
        # The default is a configuration, so only an explicit None turns graphs off.
        graphs = None if self._built else kwargs.get("cuda_graph_config", {})
        sizes = [] if graphs is None else graphs.get("batch_sizes") or [*range(1, 32), *range(32, 129, 32)]
        args.graph_sizes = [size for size in sizes if size <= (graphs.get("max_batch_size") or size)]
        self.tokenizer = None if skip_tokenizer_init else Tokenizer(tokenizer or model)
        args.given = kwargs | {"model": model, "tensor_parallel_size": tensor_parallel_size, "dtype": dtype}
        args.given["trust_remote_code"] = trust_remote_code
        self._ids, self._results = itertools.count(1), {}
        self._executor = self._start_executor()
        _report_usage()

    def _settle(self, model):
        args = self.args
        if bool(model.build) != self._built:
            raise ValueError(f"{args.model} is not what this backend loads")
        if _settings.SPECULATION_NEEDS_OBJECT and isinstance(args.speculative_config, dict):
            raise ValueError("validation error: speculative_config.decoding_type: Extra inputs are not permitted")
        args.kv_cache_config = args.kv_cache_config or KvCacheConfig()
        args.peft_cache_config = args.peft_cache_config or PeftCacheConfig()
        if self._built:
            self._adopt_engine(model.build, model.config["mapping"])
        args.max_beam_width, args.max_batch_size = args.max_beam_width or 1, args.max_batch_size or 2048
        args.max_seq_len = args.max_seq_len or model.config["max_position_embeddings"]

    def _adopt_engine(self, build, mapping):
        args = self.args
        for name, key in (("tensor_parallel_size", "tp_size"), ("pipeline_parallel_size", "pp_size")):
            if getattr(args, name) not in (1, mapping[key]):
                raise ValueError(f"{name} {getattr(args, name)} is not consistent with the engine's {mapping[key]}")
            setattr(args, name, mapping[key])
        for name in ("max_batch_size", "max_num_tokens", "max_beam_width", "max_seq_len"):
            setattr(args, name, min(getattr(args, name) or build[name], build[name]))
        args.enable_chunked_prefill &= build["plugin_config"]["use_paged_context_fmha"]
        lora = dataclasses.replace(args.lora_config or LoraConfig(), **build["lora_config"])
        args.lora_config = lora if build["plugin_config"]["lora_plugin"] else None

    def _start_executor(self):
        args, respond = self.args, partial(deliver, self._results)
        if _settings.SINGLE_PROCESS and args.tensor_parallel_size * args.pipeline_parallel_size == 1:
            load_weights(args, 0)
            return Executor(args, self.tokenizer, respond, lambda: None)

        def fail_all(error):
            respond([Response(number, error) for number in list(self._results)])

        return Proxy(args, self.tokenizer, respond, fail_all)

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
        number = next(self._ids)
        self._results[number] = result = RequestOutput(number, prompt, params.n, self._executor.abort)
        self._executor.submit(Request(number, prompt, params, lora_request, streaming, cache_salt))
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

    def get_stats(self, timeout=2):
        assert not running_loop(), "get_stats blocks the event loop"
        return executor.take_stats(timeout) if (executor := self._executor) else []

    def shutdown(self):
        if self._executor:
            self._executor.stop()
            self._executor = None


class LLM(BaseLLM):
    pass

"""The constructor's arguments, and what the library can do with them. Nothing here imports it."""

from enum import Enum, auto
from pathlib import Path
from typing import Any

from router.core.errors import SetupError
from router.core.messages import Limits
from router.model import releases
from router.model.shape import read_json
from router.plan import EngineSpec
from router.sizing import lora_pool
from router.worker.engines.base import TryWithout
from router.worker.engines.trtllm import sizes

_IGNORED_BY_OLD_TORCH = ("seed", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "bad_ids")
_MOST_LOGPROBS_COPY_BYTES = 16 << 20  # under a millisecond of each step

# Features that a worker can do without, as `EngineSpec.switched_off` names them.
CUDA_GRAPHS, PREFIX_CACHE, GUIDES, CPP_SAMPLER = "CUDA graphs", "prefix cache", "guided decoding", "C++ sampler"


class Sampler(Enum):
    BUILT = auto()  # the C++ runtime's
    CPP = auto()  # the same under the PyTorch backend, where it is called TRTLLMSampler
    OLD_TORCH = auto()  # 1.2's own default, which ignores much of what it is given
    TORCH = auto()  # from 1.3


class Setup:
    def __init__(self, spec: EngineSpec, version: str) -> None:
        self.spec = spec
        self.version = version
        if reason := releases.refusal(version):
            raise SetupError(reason)
        self.built = spec.shape.build is not None
        self._old = self.built or releases.parse(version) < releases.MENDED
        self._plugins = read_json(Path(spec.folder, "config.json")).get("build_config", {}).get("plugin_config", {})
        self.built_block_tokens: int = self._plugins.get("tokens_per_block", 32)
        graphs = lora_pool.keeps_cuda_graphs(spec, mended=not self._old)
        self.cuda_graphs = graphs and CUDA_GRAPHS not in spec.switched_off  # beside adapters
        # With attention data parallelism each rank has a batch and a KV cache, and a request uses one rank's.
        self.caches = spec.tensor_parallel // spec.attention_parallel
        self.args = _merge(self._defaults(), spec.engine_args)
        self._switch_off()
        self._check()
        width = self.args["max_beam_width"] or 1
        self.beam_widths = tuple(range(1, width + 1)) if self.built else (width,)
        if self.built:
            self.sampler = Sampler.BUILT
        elif self.args.get("sampler_type") == "TRTLLMSampler":
            self.sampler = Sampler.CPP
        else:
            self.sampler = Sampler.OLD_TORCH if self._old else Sampler.TORCH

    def _defaults(self) -> dict[str, Any]:
        spec, build, wanted = self.spec, self.spec.shape.build, self.spec.engine_args
        guidable = spec.tokenizer.plain and not wanted.get("skip_tokenizer_init")
        args: dict[str, Any] = {
            "model": spec.folder,
            "tokenizer": spec.tokenizer.folder,
            "trust_remote_code": spec.tokenizer.trust_remote_code,
            "tensor_parallel_size": spec.tensor_parallel,
            "pipeline_parallel_size": spec.pipeline_parallel,
            "max_batch_size": spec.max_batch_size,
            "max_beam_width": spec.max_beam_width,
            "guided_decoding_backend": "xgrammar" if guidable else None,
        }
        if build:
            args["max_num_tokens"] = build.max_num_tokens  # else 8192, whatever it was built for
            args["enable_chunked_prefill"] = bool(self._plugins.get("use_paged_context_fmha"))
        else:
            args |= {"dtype": spec.dtype, "max_seq_len": spec.max_seq_len, "max_input_len": spec.max_seq_len}
            args |= {"max_num_tokens": 8192, "enable_chunked_prefill": True, "enable_iter_perf_stats": True}
            if self._old and not wanted.get("speculative_config"):  # which brings a sampler of its own
                args["sampler_type"] = "TRTLLMSampler"
        return args | sizes.memory_args(spec, self.cuda_graphs)

    def _switch_off(self) -> None:
        """What gives wrong answers, or has failed, is off, whatever `engine_args` say."""
        args, off = self.args, self.spec.switched_off
        if self.spec.slots and not (self.built or self.cuda_graphs):
            args["cuda_graph_config"] = None
        if GUIDES in off:
            args["guided_decoding_backend"] = None
        if PREFIX_CACHE in off:
            no_reuse = {"enable_block_reuse": False, "host_cache_size": 0}
            args["kv_cache_config"] = (args["kv_cache_config"] or {}) | no_reuse
        if CPP_SAMPLER in off:
            args.pop("sampler_type", None)

    def blame(self, error: BaseException) -> TryWithout | None:
        """The feature that kept the model from loading, if the library's error points to one that is on."""
        # The words are the library's own, from its assertions and from the attribute that vision models lack.
        suspects = {
            GUIDES: self.args["guided_decoding_backend"] and "vocab_size_padded",
            PREFIX_CACHE: self._reuses_blocks and "block reuse",
            CPP_SAMPLER: "sampler_type" in self.args and "invalid argument: sampler_type",
        }
        for feature, words in suspects.items():
            if words and words in str(error):
                return TryWithout(feature, f"the model does not load with it (the library's error names {words!r})")
        return None

    @property
    def _reuses_blocks(self) -> bool:
        paged = not self.built or self._plugins.get("use_paged_context_fmha")
        return bool(paged and (self.args.get("kv_cache_config") or {}).get("enable_block_reuse", True))

    def _check(self) -> None:
        args, spec, build = self.args, self.spec, self.spec.shape.build
        for name in ("num_postprocess_workers", "orchestrator_type"):
            if args.get(name):
                raise SetupError(f"engine_args: remove `{name}`; the worker has its own processes and detokeniser")
        ranks = args["tensor_parallel_size"] * args["pipeline_parallel_size"] * args.get("context_parallel_size", 1)
        if ranks != spec.ranks:
            raise SetupError(
                f"engine_args ask for {ranks} ranks, but the worker has {spec.ranks}; "
                "set `tensor_parallel` and `pipeline_parallel` instead"
            )
        if build and (args["max_beam_width"] or 1) > build.max_beam_width:
            raise SetupError(f"the engine was built for {build.max_beam_width} beam(s); lower `max_beam_width`")
        sizes.check_lora(spec, args)

    def limits(self, measured_kv_tokens: int | None) -> Limits:
        args, spec, build = self.args, self.spec, self.spec.shape.build
        cache = args.get("kv_cache_config") or {}
        kv_tokens = measured_kv_tokens or cache.get("max_tokens") or spec.kv_cache_tokens
        seq_len = _least(args.get("max_seq_len") or spec.max_seq_len, kv_tokens)
        batch, prompt = args["max_batch_size"] or spec.max_batch_size, args["max_num_tokens"]
        if build:
            seq_len, batch = min(seq_len, spec.shape.max_seq_len), _least(batch, build.max_batch_size)
            packed = self._plugins.get("context_fmha") and self._plugins.get("remove_input_padding")
            prompt = _least(seq_len, prompt, build.max_num_tokens, None if packed else build.max_input_len)
        return Limits(
            max_batch_size=self.caches * batch,
            max_seq_len=seq_len,
            max_prompt_tokens=_least(seq_len - 1, None if args["enable_chunked_prefill"] else prompt),
            vocab_size=spec.shape.vocab,
            kv_cache_tokens=kv_tokens and self.caches * kv_tokens,
            host_kv_cache_tokens=self.caches * spec.host_kv_cache_tokens if cache.get("host_cache_size") else 0,
            prefix_cache=self._reuses_blocks,
            prefill_chunk_tokens=prompt if args["enable_chunked_prefill"] else None,
            **sizes.slot_limits(spec, args, self.cuda_graphs),
            beam_widths=self.beam_widths,
            max_logprobs=0 if self.sampler is Sampler.CPP else 20,
            refused=self._refused(batch * seq_len),
            restart_only=["seed", "guide"],  # neither a generator's state nor a grammar's can be handed over
        )

    def _refused(self, batch_tokens: int) -> dict[str, str]:
        refused = {}
        if self.sampler is Sampler.OLD_TORCH:
            reason = f"TensorRT-LLM {self.version}'s TorchSampler ignores it; remove `sampler_type` and "
            refused = dict.fromkeys(_IGNORED_BY_OLD_TORCH, reason + "`speculative_config` from `engine_args`")
        if not self.args["guided_decoding_backend"]:
            advice = "set `guided_decoding_backend: xgrammar` in `engine_args`"
            refused["guide"] = self.spec.switched_off.get(GUIDES, advice)
        # While one request wants them, that sampler copies a float for every token that the whole batch could have.
        costly = self.sampler is Sampler.CPP and 4 * batch_tokens > _MOST_LOGPROBS_COPY_BYTES
        if costly and "sampler_type" not in self.spec.engine_args:
            refused["logprobs"] = (
                f"TensorRT-LLM {self.version} would copy {4 * batch_tokens >> 20} MiB at every step, which slows all "
                "answers. Lower `max_seq_len` or `max_batch_size`, or accept that with `sampler_type: TRTLLMSampler` "
                "in `engine_args`"
            )
        if self.built and not self.args.get("gather_generation_logits"):
            refused["logprobs"] = "a built engine needs `gather_generation_logits: true` in `engine_args`"
        if 1 not in self.beam_widths:
            reason = "TensorRT-LLM cannot do that in a beam search; set `max_beam_width: 1`"
            refused |= dict.fromkeys(("guide", "logprobs"), reason)
        return refused


def _merge(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
    both = [name for name in ours if isinstance(ours[name], dict) and isinstance(theirs.get(name), dict)]
    return ours | theirs | {name: ours[name] | theirs[name] for name in both}


def _least(first: int, *others: int | None) -> int:
    return min([first, *filter(None, others)])

"""The constructor's arguments, and what the library can do with them. Nothing here imports it."""

from enum import Enum, auto
from pathlib import Path
from typing import Any

from router.errors import SetupError
from router.messages import Limits
from router.model import releases
from router.model.shape import TRTLLM_MODULES, read_json
from router.plan import EngineSpec, Slots

_IGNORED_BY_OLD_TORCH = ("seed", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty", "bad_ids")


class Sampler(Enum):
    BUILT = auto()  # the C++ runtime's
    CPP = auto()  # the same under the PyTorch backend, where it is called TRTLLMSampler
    OLD_TORCH = auto()  # 1.2's own default, which ignores much of what it is given
    TORCH = auto()  # from 1.3


class Setup:
    def __init__(self, spec: EngineSpec, version: str) -> None:
        self.spec = spec
        self.version = version
        if (release := releases.parse(version)) < releases.OLDEST:
            raise SetupError(f"TensorRT-LLM {version} is too old, or no release; install 1.2 or newer")
        self.built = spec.shape.build is not None
        self._old = self.built or release < releases.MENDED
        self._plugins = read_json(Path(spec.folder, "config.json")).get("build_config", {}).get("plugin_config", {})
        self.args = _merge(self._defaults(), spec.engine_args)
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
        if spec.kv_cache_tokens:
            # The smaller of the two wins, and a share of what is free depends on who loaded first.
            args["kv_cache_config"] = {"max_tokens": spec.kv_cache_tokens, "free_gpu_memory_fraction": 0.99}
        if build:
            args["max_num_tokens"] = build.max_num_tokens  # else 8192, whatever it was built for
            args["enable_chunked_prefill"] = bool(self._plugins.get("use_paged_context_fmha"))
        else:
            args |= {"dtype": spec.dtype, "max_seq_len": spec.max_seq_len, "max_input_len": spec.max_seq_len}
            args |= {"max_num_tokens": 8192, "enable_chunked_prefill": True, "enable_iter_perf_stats": True}
            if self._old and not wanted.get("speculative_config"):  # which brings a sampler of its own
                args["sampler_type"] = "TRTLLMSampler"
        if (slots := spec.slots) and (not build or build.max_lora_rank):
            args["lora_config"] = {
                "lora_target_modules": build.lora_modules if build else _library_modules(slots),
                "max_lora_rank": slots.max_rank,
                "max_loras": slots.gpu,
                "max_cpu_loras": slots.host,
            }
            args["peft_cache_config"] = {"max_adapter_size": max(64, slots.max_rank)}
        return args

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
        if not (slots := spec.slots) or not (lora := self._lora()):
            return
        if missing := set(_library_modules(slots)) - set(lora["lora_target_modules"]):
            raise SetupError(
                f"TensorRT-LLM would skip adapters' weights for {', '.join(sorted(missing))}, which are not among "
                "its `lora_target_modules`; narrow `adapters.modules`"
            )
        most = min(lora["max_lora_rank"], (build and build.max_lora_rank) or slots.max_rank)
        if most < slots.max_rank:
            raise SetupError(f"TensorRT-LLM's `max_lora_rank` is {most}; lower `adapters.max_rank` to that")
        if not 0 < (lora["max_loras"] or 0) <= (lora["max_cpu_loras"] or 0):
            raise SetupError("engine_args: `lora_config` needs `max_loras`, and a `max_cpu_loras` at least as large")

    def _lora(self) -> dict[str, Any]:
        """Empty where the library would ignore a request's adapter."""
        build = self.spec.shape.build
        return (self.args.get("lora_config") or {}) if self.spec.slots and (not build or build.max_lora_rank) else {}

    def limits(self, measured_kv_tokens: int | None) -> Limits:
        args, spec, build, lora = self.args, self.spec, self.spec.shape.build, self._lora()
        cache = args.get("kv_cache_config") or {}
        kv_tokens = measured_kv_tokens or cache.get("max_tokens")
        seq_len = _least(args.get("max_seq_len") or spec.max_seq_len, kv_tokens)
        batch, prompt, reusable = args["max_batch_size"] or spec.max_batch_size, args["max_num_tokens"], True
        if build:
            seq_len, batch = min(seq_len, spec.shape.max_seq_len), _least(batch, build.max_batch_size)
            packed = self._plugins.get("context_fmha") and self._plugins.get("remove_input_padding")
            prompt = _least(seq_len, prompt, build.max_num_tokens, None if packed else build.max_input_len)
            reusable = bool(self._plugins.get("use_paged_context_fmha"))
        return Limits(
            max_batch_size=batch,
            max_seq_len=seq_len,
            max_prompt_tokens=_least(seq_len - 1, None if args["enable_chunked_prefill"] else prompt),
            vocab_size=spec.shape.vocab,
            kv_cache_tokens=kv_tokens,
            prefix_cache=reusable and cache.get("enable_block_reuse", True),
            gpu_slots=lora.get("max_loras", 0),
            host_slots=lora.get("max_cpu_loras", 0),
            adapter_lifetime=spec.slots.lifetime if spec.slots and lora and self._old else None,
            beam_widths=self.beam_widths,
            max_logprobs=0 if self.sampler is Sampler.CPP else 20,
            refused=self._refused(),
            restart_only=["seed", "guide"],  # neither a generator's state nor a grammar's can be handed over
        )

    def _refused(self) -> dict[str, str]:
        refused = {}
        if self.sampler is Sampler.OLD_TORCH:
            reason = f"TensorRT-LLM {self.version}'s TorchSampler ignores it; remove `sampler_type` and "
            refused = dict.fromkeys(_IGNORED_BY_OLD_TORCH, reason + "`speculative_config` from `engine_args`")
        if not self.args["guided_decoding_backend"]:
            refused["guide"] = "set `guided_decoding_backend: xgrammar` in `engine_args`"
        if self.built and not self.args.get("gather_generation_logits"):
            refused["logprobs"] = "a built engine needs `gather_generation_logits: true` in `engine_args`"
        if 1 not in self.beam_widths:
            reason = "TensorRT-LLM cannot do that in a beam search; set `max_beam_width: 1`"
            refused |= dict.fromkeys(("guide", "logprobs"), reason)
        return refused


def _merge(ours: dict[str, Any], theirs: dict[str, Any]) -> dict[str, Any]:
    both = [name for name in ours if isinstance(ours[name], dict) and isinstance(theirs.get(name), dict)]
    return ours | theirs | {name: ours[name] | theirs[name] for name in both}


def _library_modules(slots: Slots) -> list[str]:
    if unknown := [name for name in slots.modules if name not in TRTLLM_MODULES]:
        raise SetupError(f"adapters.modules: TensorRT-LLM has no {unknown[0]!r}; use {', '.join(TRTLLM_MODULES)}")
    return [TRTLLM_MODULES[name] for name in slots.modules]


def _least(first: int, *others: int | None) -> int:
    return min([first, *filter(None, others)])

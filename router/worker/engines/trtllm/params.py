"""A job in the library's terms, and its answer in ours."""

import importlib
import secrets
from collections.abc import Sequence
from typing import Any

from router.core.messages import Guide, Job, Sampling
from router.model.answer import Tokens
from router.worker.engines.trtllm.setup import Sampler, Setup

TRIAL_ID = -1
_CPP_MOST_TOP_K = 1024


def trial_job(setup: Setup) -> Job:
    return Job(id=TRIAL_ID, prompt=[0], sampling=Sampling(max_tokens=2, beam_width=setup.beam_widths[0]))


def conflict(sampling: Sampling, setup: Setup) -> str | None:
    """Why settings that each work alone would together be ignored, or stop the library's loop."""
    beams, logprobs, sampled = sampling.beam_width > 1, sampling.logprobs is not None, not _greedy(sampling)
    if beams and (logprobs or sampling.guide):
        return "TensorRT-LLM cannot give log probabilities or follow a guide in a beam search"
    if sampling.guide and sampling.min_tokens:
        return "a guide decides where its answer ends, so min_tokens must be 0"
    if setup.sampler in (Sampler.BUILT, Sampler.CPP) and sampled and _top_k(sampling, setup) > _CPP_MOST_TOP_K:
        return f"top_k is {sampling.top_k}, but this TensorRT-LLM takes at most {_CPP_MOST_TOP_K}; 0 turns it off"
    if setup.sampler is Sampler.CPP and logprobs:
        steering = set(sampling.features()) - {"logprobs", "seed", "guide"}
        if steering or (sampled and sampling.temperature != 1):
            return (
                f"TensorRT-LLM {setup.version} gives the model's own log probabilities only with a temperature of "
                "0 or 1, and no penalty, bias, min_p or bad word"
            )
    if setup.sampler is Sampler.OLD_TORCH:
        unable = {
            "log probabilities of sampled tokens": logprobs and sampled,
            "min_tokens": sampling.min_tokens and sampling.end_ids,
            "length_penalty or early_stopping": beams and (sampling.length_penalty or sampling.early_stopping is False),
        }
        if what := next((what for what, asked in unable.items() if asked), None):
            return f"TensorRT-LLM {setup.version}'s TorchSampler cannot honour {what}"
    return None


def guide_fault(guide: Guide) -> str | None:
    """The library compiles a guide inside its loop, where an error can fail the whole batch."""
    grammar = importlib.import_module("xgrammar").Grammar  # it comes with TensorRT-LLM
    parse = {"json_schema": grammar.from_json_schema, "regex": grammar.from_regex, "ebnf_grammar": grammar.from_ebnf}
    try:
        if guide.kind in parse:
            parse[guide.kind](guide.source)
    except (RuntimeError, ValueError) as error:
        return f"the {guide.kind} guide is not valid: {str(error).strip()[:300]}"
    return None


def sampling_params(
    job: Job, setup: Setup, guide_end_id: int | None, banned: Sequence[int] = (), bad_texts: list[str] | None = None
) -> Any:
    """`guide_end_id` is the tokenizer's end token, for a job with a guide: a complete grammar allows no other.

    Tokens are `banned` as the next one only, so only that one is asked for.
    """
    from tensorrt_llm import SamplingParams

    sampling, done = job.sampling, len(job.generated)
    ends = list(dict.fromkeys([guide_end_id, *sampling.end_ids] if guide_end_id is not None else sampling.end_ids))
    max_tokens = 1 if banned else sampling.max_tokens - done
    min_tokens = min(max_tokens, max(0, sampling.min_tokens - done))
    # Without `end_id` the library adds the model's own end tokens, but only then does it read `bad`.
    end_id = None if bad_texts else ends[0] if ends else 0
    return SamplingParams(
        max_tokens=max_tokens,
        min_tokens=min_tokens if min_tokens and ends else None,
        end_id=end_id,
        ignore_eos=not ends,
        # These do not wait for min_tokens; the worker does.
        stop_token_ids=None if min_tokens else [token for token in ends if token != end_id],
        include_stop_str_in_output=True,
        bad=bad_texts,
        bad_token_ids=[*banned, *(ids[0] for ids in sampling.bad_ids if len(ids) == 1)] or None,
        detokenize=False,
        logprobs=None if sampling.logprobs is None else max(1, sampling.logprobs),  # on 1.2, 0 is off
        guided_decoding=_guided(sampling.guide) if sampling.guide else None,
        return_perf_metrics=setup.built,  # there, nothing else tells what was cached
        **_choice(sampling, setup),
        **_steering(job, setup),
    )


def _choice(sampling: Sampling, setup: Setup) -> dict[str, Any]:
    if (width := sampling.beam_width) > 1:
        early = None if sampling.early_stopping is None else int(sampling.early_stopping)
        search = {"length_penalty": sampling.length_penalty, "early_stopping": early}
        return {"use_beam_search": True, "best_of": width, "n": width, **search}
    if _greedy(sampling):
        return {"top_k": 1}
    seed = sampling.seed
    if seed is None and setup.sampler in (Sampler.BUILT, Sampler.CPP):
        seed = secrets.randbits(63)  # else every request gets the same one
    return {
        "temperature": sampling.temperature,
        "top_k": _top_k(sampling, setup),
        "top_p": sampling.top_p,  # even 1: without it the C++ sampler stays greedy
        "min_p": sampling.min_p or None,
        "seed": None if seed is None else seed % 2**64,
    }


def _steering(job: Job, setup: Setup) -> dict[str, Any]:
    sampling = job.sampling
    fields = {name: getattr(sampling, name) for name in sampling.features() if name.endswith("_penalty")}
    if sampling.presence_penalty or sampling.frequency_penalty:
        fields["prompt_ignore_length"] = len(job.prompt)  # so they count the answer, `generated` included
    if sampling.logit_bias:
        fields["embedding_bias"] = bias = [0.0] * setup.spec.shape.vocab
        for token, value in sampling.logit_bias.items():
            bias[token] = value
    return fields


def _guided(guide: Guide) -> Any:
    from tensorrt_llm.llmapi import GuidedDecodingParams

    if guide.kind == "json":
        return GuidedDecodingParams(json_object=True)
    field = {"json_schema": "json", "regex": "regex", "ebnf_grammar": "grammar"}[guide.kind]
    return GuidedDecodingParams(**{field: guide.source})


def _greedy(sampling: Sampling) -> bool:
    return sampling.temperature == 0 or sampling.top_k == 1 or sampling.top_p == 0


def _top_k(sampling: Sampling, setup: Setup) -> int:
    return sampling.top_k if sampling.top_k < setup.spec.shape.vocab else 0


def cached_tokens(result: Any, setup: Setup) -> int:
    if not setup.built:
        return int(result.cached_tokens)
    metrics = result.outputs[0].request_perf_metrics
    return int(metrics.kv_cache_metrics.num_reused_blocks * setup.built_block_tokens) if metrics else 0


def new_tokens(job: Job, result: Any, start: int, guide_end_id: int | None) -> Tokens:
    """What an answer has gained since it had `start` tokens."""
    if job.sampling.beam_width > 1:
        best, *others = (Tokens(job.id, list(beam.token_ids), True) for beam in result.outputs)
        best.beams = others
        return best
    output, wanted = result.outputs[0], job.sampling.logprobs
    tokens = Tokens(job.id, output.token_ids[start:], result.finished)
    if tokens.ids[-1:] == [guide_end_id] and guide_end_id not in job.sampling.end_ids:
        tokens.ids.pop()
    if wanted is not None:
        tokens.logprobs, tokens.alternatives = [], []
        for token, entry in zip(tokens.ids, output.logprobs[start:], strict=False):
            ranked = sorted(((other, p.logprob) for other, p in entry.items()), key=lambda pair: -pair[1])
            tokens.logprobs.append(dict(ranked).get(token, ranked[0][1]))  # absent only after a greedy tie
            tokens.alternatives.append(dict(ranked[:wanted]))
    return tokens

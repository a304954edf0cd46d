"""How each kind of OpenAI server is told a Sampling on /v1/completions, and what its events hold.

Every setting is sent, even a neutral one: vLLM takes its defaults from the model's generation_config.json, and
llama.cpp from its command line. Stop strings are never sent, since each kind limits and trims them in its own way.
"""

from typing import Any

import msgspec
from msgspec import Struct

from router.core.messages import Guide, Sampling
from router.model import releases

Json = dict[str, Any]

KINDS = VLLM, SGLANG, LLAMA_CPP, TRTLLM_SERVE, ROUTER = "vllm", "sglang", "llama.cpp", "trtllm-serve", "trtllm-router"

_PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
_AS_THEY_ARE = ("max_tokens", "min_tokens", "temperature", "top_p", "min_p", "skip_special_tokens", *_PENALTIES)
_BAN = -100.0  # the lowest bias that every kind takes
_GUIDE_FIELDS = {
    SGLANG: {"regex": "regex", "ebnf_grammar": "ebnf"},
    LLAMA_CPP: {"ebnf_grammar": "grammar"},
    VLLM: {"regex": "regex", "ebnf_grammar": "grammar"},  # within `structured_outputs`
}


class Unsupported(Exception):
    """Its arguments are a field of Sampling, and why this value of it cannot be honoured."""


class Logprobs(Struct, gc=False):
    tokens: list[str]
    token_logprobs: list[float]


class Choice(Struct, gc=False):
    text: str = ""
    token_ids: list[int] | None = None
    logprobs: Logprobs | None = None
    finish_reason: str | None = None


class Counts(Struct, gc=False):
    completion_tokens: int | None = None
    predicted_n: int | None = None  # in llama.cpp's timings


class Event(Struct, gc=False):
    choices: list[Choice] = []
    usage: Counts | None = None
    timings: Counts | None = None

    @property
    def tokens(self) -> int | None:
        """Of the answer so far."""
        return self.usage.completion_tokens if self.usage else self.timings.predicted_n if self.timings else None


decode_event = msgspec.json.Decoder(Event).decode


def refused(kind: str, version: str) -> dict[str, str]:
    """The fields of Sampling that this server would ignore or get wrong, each with the reason."""
    if kind == SGLANG:
        return {"seed": "SGLang ignores a seed unless it runs with deterministic inference"}
    if kind == LLAMA_CPP:
        logprobs = "llama.cpp's streams leave out the tokens that end within a character"
        return {"min_tokens": "llama.cpp has no such setting", "logprobs": logprobs}
    if kind != TRTLLM_SERVE:
        return {}
    ignored = () if releases.parse(version) >= releases.MENDED else ("seed", "min_p", "min_tokens", *_PENALTIES)
    guide = "trtllm-serve follows a guide only with a `guided_decoding_backend`, and does not say if it has one"
    return dict.fromkeys(ignored, "trtllm-serve's default sampler can ignore it before 1.3.0rc26") | {"guide": guide}


def completion_fields(kind: str, prompt: list[int], sampling: Sampling, own_end: bool, needs_ids: bool) -> Json:
    """`own_end` says that `sampling.end_ids` are the model's own. Raises Unsupported."""
    fields = {name: getattr(sampling, name) for name in _AS_THEY_ARE} | _ending(kind, sampling, own_end, needs_ids)
    fields |= {"prompt": prompt, "stream": True}
    fields["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
    fields["top_k"] = sampling.top_k or (-1 if kind in (VLLM, SGLANG) else 0)
    if (seed := sampling.seed) is not None:
        # llama.cpp's seed has 32 bits, and its highest asks for a random one. vLLM's is signed.
        fields["seed"] = seed % {LLAMA_CPP: 2**32 - 1, ROUTER: 2**64}.get(kind, 2**63)
    if any(len(ids) > 1 for ids in sampling.bad_ids):
        raise Unsupported("bad_ids", "OpenAI servers can ban only words of one token")
    if bias := sampling.logit_bias | {ids[0]: _BAN for ids in sampling.bad_ids}:
        fields["logit_bias"] = {str(token): value for token, value in bias.items()}
    if sampling.logprobs is not None:
        fields["logprobs"] = int(kind == TRTLLM_SERVE)  # to which 0 means none at all
    if sampling.guide:
        fields |= _guide(kind, sampling.guide)
    if needs_ids:
        fields |= {"detokenize": False} if kind == TRTLLM_SERVE else {"return_token_ids": True}
    if kind == SGLANG and sampling.repetition_penalty == 1:
        del fields["repetition_penalty"]  # its default; with the field, an answer could not go on from its ids
    if kind == TRTLLM_SERVE and (sampling.presence_penalty or sampling.frequency_penalty):
        fields["prompt_ignore_length"] = len(prompt)  # or they would count the prompt's tokens too
    if kind == LLAMA_CPP:
        fields |= {"repeat_penalty": sampling.repetition_penalty, "repeat_last_n": len(prompt) + sampling.max_tokens}
        fields |= {"samplers": ["penalties", "temperature", "top_k", "top_p", "min_p"]}
        fields |= {"mirostat": 0, "dynatemp_range": 0, "timings_per_token": True}
    return fields


def _ending(kind: str, sampling: Sampling, own_end: bool, needs_ids: bool) -> Json:
    if sampling.stop_ids and not needs_ids:
        raise Unsupported("stop_ids", "on OpenAI servers, it goes with a prompt of token ids")
    if sampling.stop and needs_ids and kind == TRTLLM_SERVE:
        raise Unsupported("stop", "trtllm-serve gives no text beside token ids")
    if own_end:
        return {"ignore_eos": False}
    if sampling.end_ids and kind == LLAMA_CPP:
        raise Unsupported("end_ids", "llama.cpp ends an answer only at the model's own end token")
    # With `ignore_eos`, vLLM writes freely once a guide is complete, and SGLang ignores `stop_token_ids` too.
    ignores = not (sampling.guide or (sampling.end_ids and kind == SGLANG and not needs_ids))
    return {"ignore_eos": ignores, "stop_token_ids": sampling.end_ids}


def _guide(kind: str, guide: Guide) -> Json:
    if name := _GUIDE_FIELDS.get(kind, {}).get(guide.kind):
        if kind == VLLM:  # its older releases know only the second form
            return {"structured_outputs": {name: guide.source}, f"guided_{name}": guide.source}
        return {name: guide.source}
    if guide.kind not in ("json", "json_schema"):
        raise Unsupported("guide", f"{kind} takes no {guide.kind}")
    try:
        schema = msgspec.json.decode(guide.source, type=Json) if guide.kind == "json_schema" else None
    except (ValueError, RecursionError) as error:
        raise Unsupported("guide", f"its schema is not a JSON object: {error}") from error
    if kind == LLAMA_CPP:
        return {"json_schema": {"type": "object"} if schema is None else schema}
    given = {"type": "json_schema", "json_schema": {"name": "guide", "schema": schema}}
    return {"response_format": {"type": "json_object"} if schema is None else given}


def tokenize_call(kind: str, model: str, text: str, add_special_tokens: bool) -> tuple[str, Json]:
    """The route and the body. Each kind answers with `tokens`. trtllm-serve always adds special tokens."""
    if kind == TRTLLM_SERVE:
        return "/_internal/tokenize", {"prompt": text}
    if kind == LLAMA_CPP:
        return "/tokenize", {"model": model, "content": text, "add_special": add_special_tokens}
    return "/tokenize", {"model": model, "prompt": text, "add_special_tokens": add_special_tokens}


def error_in(answer: bytes) -> Json:
    """The `message` and `code` of an error's body or event, where it has them."""
    try:
        body = msgspec.json.decode(answer.removeprefix(b"data:"), type=Json)
    except ValueError:
        return {}
    error = body.get("error") or body
    return error if isinstance(error, dict) else {"message": error}

"""What a server's model configs, and a few test requests, tell of its language model."""

import asyncio
import re
from collections.abc import Collection
from contextlib import aclosing, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

from router.backends.triton.channel import Channel
from router.config.schema import Model
from router.core.errors import Code, RequestError, SetupError
from router.core.messages import OPTIONAL_FEATURES, Limits, ServerLimits
from router.model.encoder import Encoder
from router.model.language import PROBE_TEXT, LanguageModel, check_tokenizer, no_tokenizer, open_tokenizer
from router.model.shape import Shape, read_shape
from router.model.tokenizer import end_ids
from router.protocols import triton_schemas
from router.protocols.tensors import read_outputs
from router.protocols.triton import ServerError, error_in
from router.protocols.triton_signature import Signature

_CONFIG_TIMEOUT_S = 2.0
_GUESSED_CONTEXT = 1 << 17  # TensorRT-LLM shortens an answer that would not fit, so too much does no harm
_TOO_LONG = (1 << 20) + 1
_LONGEST_PROMPT = re.compile(r"(?:exceeds maximum input length \(|must have from 1 to )(\d+)")
_PENALTIES = ["presence_penalty", "frequency_penalty"]


@dataclass(frozen=True, kw_only=True)
class ServedModel(LanguageModel):
    name: str
    signature: Signature
    encoder: Encoder


async def read_limits(channel: Channel, names: Collection[str]) -> ServerLimits:
    """Nothing, unless all the server's work is one engine's. A config's `max_batch_size` only limits a call's rows."""
    models = (await _signatures(channel, names)).values()
    engines = [one for one in models if one.takes_ids]
    if len(engines) != 1 or not all(one.takes_ids or one.steps or "tokenizer_dir" in one.parameters for one in models):
        return ServerLimits()
    engine, shape = engines[0], await _shape(engines[0].parameters.get("gpt_model_path"))
    build, given = shape and shape.build, engine.parameters
    # With either of these a request may take less of the KV cache than the router would set aside for it.
    packed = given.get("batch_scheduler_policy") == "max_utilization" or "max_attention_window_size" in given
    kv_tokens = 0 if packed else engine.number("max_tokens_in_paged_kv_cache") or 0
    sequences = (build.max_batch_size or 0) * build.pipeline_parallel if build else 0
    ranks = engine.number("lora_cache_max_adapter_size"), build.max_lora_rank if build else None
    return ServerLimits(
        max_batch_size=sequences * engine.instances or None,
        kv_cache_tokens=kv_tokens * engine.instances or None,
        max_seq_len=shape.max_seq_len if shape else None,
        prefix_cache=engine.flag("enable_kv_cache_reuse"),
        max_rank=min(filter(None, ranks), default=None),
    )


async def read_language_model(
    channel: Channel, ready: Collection[str], names: list[str], settings: Model
) -> ServedModel:
    """For the first of `names` that the server has, or else for its only language model."""
    models = await _signatures(channel, ready)

    async def probe(name: str, signature: Signature, **values: Any) -> list[dict[str, list[Any]]]:
        data, responses = signature.request(name, {"max_tokens": 1} | values).SerializeToString(), []
        async with aclosing(channel.infer(data, [], {}, False, settings.prefill_stall_s)) as messages:
            async for message in messages:
                if message.error_message:
                    raise error_in(message)
                responses.append(read_outputs(message.infer_response))
        return responses

    name, steps = _choose(models, names)
    model, given = models[name], (models[step].parameters.get("tokenizer_dir") for step in steps)
    if not (folder := settings.tokenizer or next(filter(None, given), None)):
        raise no_tokenizer("no model's config has a `tokenizer_dir`")
    encoder, streams, theirs = await open_tokenizer(folder), model.decoupled, None
    assert encoder.plain
    if step := next((step for step in steps if "QUERY" in models[step].inputs), None):
        theirs = (await probe(step, models[step], QUERY=PROBE_TEXT, REQUEST_OUTPUT_LEN=1))[0].get("INPUT_ID")
    if not model.takes_ids or model.is_routers_own:
        text_model = Signature(triton_schemas.config("ensemble")) if model.is_routers_own else model
        asked = {"prompt": PROBE_TEXT, "max_tokens": 8, "stream": streams, "return_num_input_tokens": True}
        responses = await probe(name, text_model, **asked, exclude_input_in_output=True)
        theirs = theirs or responses[0].get("num_input_tokens", [None])[0]
        # Text that is decoded a token at a time loses spaces and splits characters, so only a growing text will do.
        texts = [one["text_output"][0].decode().rstrip("\ufffd") for one in responses if "text_output" in one]
        streams = model.is_routers_own or (len(set(texts)) > 1 and all(b.startswith(a) for a, b in pairwise(texts)))
    if model.is_routers_own:  # it takes token ids under any name
        model = Signature(triton_schemas.config("tensorrt_llm"))
    fingerprint = await check_tokenizer(encoder, theirs or encoder.plain.encode(PROBE_TEXT, False))
    longest = None
    if model.takes_ids:  # only a refusal tells how long a prompt may be, and so how far an answer can be resumed
        try:
            await probe(name, model, prompt=[0] * _TOO_LONG, input_lengths=_TOO_LONG)
        except ServerError as error:
            if not (found := _LONGEST_PROMPT.search(error.message)):
                raise
            longest = int(found[1])
    engine = await _shape(model.parameters.get("gpt_model_path"))
    shape = engine or await _shape(encoder.source.folder)
    # A longest prompt of 4,095 tokens is what a context of 4,096 allows; one of 4,096 is a limit of its own.
    implied = longest + 1 if longest and not engine and (longest % 2 or model.is_routers_own) else None
    context = settings.max_seq_len or implied or (shape.max_seq_len if shape else _GUESSED_CONTEXT)
    limits = Limits(
        max_batch_size=0,
        max_seq_len=context,
        max_prompt_tokens=min(longest or context, context - 1),
        vocab_size=shape.vocab if shape else encoder.plain.size,
        prefix_cache=model.flag("enable_kv_cache_reuse") is not False,
        max_logprobs=0,
        refused=_refused(model, knows_vocabulary=engine is not None),
        restart_only=["seed", *_PENALTIES * model.is_routers_own],  # Triton's penalties count the prompt anyway
    )
    ends = end_ids(encoder.source, encoder.plain)
    known = encoder.encode, limits, ends, encoder.source, fingerprint, model.takes_ids, streams
    return ServedModel(*known, name=name, signature=model, encoder=encoder)


def _choose(models: dict[str, Signature], names: list[str]) -> tuple[str, list[str]]:
    """The model to call, which takes token ids if one does, and the others of its pipeline."""
    able = [name for name, one in models.items() if one.takes_ids]
    able = able or [name for name, one in models.items() if one.is_llm and "max_tokens" in one.fields]
    name = next((name for name in names if name in models), able[0] if len(able) == 1 else "")
    if name in models:
        name = next((step for step in models[name].steps if step in models and models[step].takes_ids), name)
        steps = [step for one in models.values() if name in one.steps for step in one.steps] or ["preprocessing"]
        if models[name].takes_ids or {"prompt", "max_tokens", "exclude_input_in_output"} <= models[name].fields.keys():
            return name, [step for step in (*steps, name) if step in models]
    advice = f"give one of these as 'model': {', '.join(sorted(able)[:20])}" if len(able) > 1 else "use /v2/ or gRPC"
    raise RequestError(Code.UNIMPLEMENTED, f"this API needs one TensorRT-LLM model of the Triton servers; {advice}")


def _refused(model: Signature, knows_vocabulary: bool) -> dict[str, str]:
    refused, given = {}, model.parameters
    if not model.takes_ids:
        needs_ids = "logprobs", "min_tokens", "stop_ids", "skip_special_tokens"
        refused = dict.fromkeys(needs_ids, "its servers give only text, without the special tokens of a tool call")
        if "sampling_param_max_tokens" in model.inputs:
            refused |= dict.fromkeys(["seed", *_PENALTIES], "the llmapi backend's default sampler ignores it")
    elif not model.is_routers_own:
        if "guided_decoding_backend" not in given:
            refused["guide"] = "set `guided_decoding_backend` in the servers' model config"
        if not knows_vocabulary:  # a bias of the wrong length fails every request of the batch
            refused["logit_bias"] = "the router must be able to read config.json in the servers' `gpt_model_path`"
        if "top_p" not in given.get("decoding_mode", "top_p"):
            refused["logprobs"] = "the servers' `decoding_mode` must allow top_p"
    return refused | {
        one: "the servers' model has no input for it" for one in OPTIONAL_FEATURES if one not in model.fields
    }


async def _signatures(channel: Channel, names: Collection[str]) -> dict[str, Signature]:
    return {name: Signature((await channel.ask("ModelConfig", _CONFIG_TIMEOUT_S, name=name)).config) for name in names}


async def _shape(folder: str | None) -> Shape | None:
    """Of an engine or a checkpoint, if this host has its folder too."""
    with suppress(SetupError, OSError):
        return await asyncio.to_thread(read_shape, Path(folder)) if folder and folder.startswith("/") else None
    return None

"""What a server's model configs, and a few test requests, tell of its language model."""

import asyncio
import re
from collections.abc import Awaitable, Callable, Collection
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, cast

from tritonclient.grpc import service_pb2 as pb

from router.config.schema import Model
from router.core.errors import Code, RequestError
from router.core.messages import Limits, ServerLimits
from router.model.encoder import Encoder
from router.model.language import PROBE_TEXT, LanguageModel, check_tokenizer, no_tokenizer, open_tokenizer
from router.model.shape import Shape, read_shape
from router.model.tokenizer import end_ids
from router.protocols import triton_schemas
from router.protocols.tensors import read_outputs
from router.protocols.triton import ServerError, error_in
from router.protocols.triton_signature import Signature
from router.transport.grpc_channel import Channel

_CONFIG_TIMEOUT_S = 2.0
_GUESSED_CONTEXT = 1 << 17  # TensorRT-LLM shortens an answer that would not fit, so too much does no harm
_TOO_LONG = (1 << 20) + 1
_LONGEST_PROMPT = re.compile(r"(?:exceeds maximum input length \(|must have from 1 to )(\d+)")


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
        gives_ids=True,
    )


async def read_language_model(channel: Channel, ready: Collection[str], names: list[str], config: Model) -> ServedModel:
    """For the first of `names` that the server has, or else for its only language model."""
    models, ask = await _signatures(channel, ready), partial(_ask, channel, config.prefill_stall_s)
    name, steps = _choose(models, names)
    folders = (models[step].parameters.get("tokenizer_dir") for step in steps)
    if not (folder := config.tokenizer or next(filter(None, folders), None)):
        raise no_tokenizer("no model's config has a `tokenizer_dir`")
    encoder = await open_tokenizer(folder)
    model, theirs, streams = models[name], None, models[name].decoupled
    if step := next((step for step in steps if "QUERY" in models[step].inputs), None):
        theirs = (await ask(step, models[step], QUERY=PROBE_TEXT, REQUEST_OUTPUT_LEN=1))[0].get("INPUT_ID")
    if model.is_routers_own or not model.takes_ids:
        asked = dict.fromkeys(("exclude_input_in_output", "return_num_input_tokens"), True) | {"stream": streams}
        text_model = Signature(triton_schemas.config("ensemble")) if model.is_routers_own else model
        responses = await ask(name, text_model, prompt=PROBE_TEXT, max_tokens=8, **asked)
        theirs = theirs or responses[0].get("num_input_tokens", [None])[0]
        # Text that is decoded a token at a time loses spaces and splits characters, so only a growing text will do.
        texts = [one["text_output"][0].decode().rstrip("\ufffd") for one in responses if "text_output" in one]
        streams = len(set(texts)) > 1 and all(later.startswith(text) for text, later in pairwise(texts))
    if model.is_routers_own:  # it takes token ids under any name
        model, streams = Signature(triton_schemas.config("tensorrt_llm")), True
    fingerprint = await check_tokenizer(encoder, theirs or await encoder.encode(PROBE_TEXT, False))
    longest = await _longest_prompt(partial(ask, name, model)) if model.takes_ids else None
    limits, ends = await _limits(model, encoder, longest, config), end_ids(encoder.source, cast(Any, encoder.plain))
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


async def _longest_prompt(ask: Callable[..., Awaitable[object]]) -> int | None:
    """Only the refusal of a longer one tells."""
    try:
        await ask(prompt=[0] * _TOO_LONG, input_lengths=_TOO_LONG, max_tokens=1)
    except ServerError as error:
        if error.code in (Code.UNAVAILABLE, Code.DEADLINE_EXCEEDED):
            raise
        if found := _LONGEST_PROMPT.search(error.message):
            return int(found[1])
    return None


async def _limits(model: Signature, encoder: Encoder, longest: int | None, config: Model) -> Limits:
    engine = await _shape(model.parameters.get("gpt_model_path"))
    shape = engine or await _shape(encoder.source.folder)
    # A longest prompt of 4,095 tokens is what a context of 4,096 allows; one of 4,096 is a limit of its own.
    implied = longest + 1 if longest and not engine and (longest % 2 or model.is_routers_own) else None
    context = config.max_seq_len or implied or (shape.max_seq_len if shape else _GUESSED_CONTEXT)
    # Triton's penalties count the prompt too, so they are the same after a resume. A router's are not.
    restart_only = ["seed", "presence_penalty", "frequency_penalty"] if model.is_routers_own else ["seed"]
    return Limits(
        max_batch_size=0,
        max_seq_len=context,
        max_prompt_tokens=min(longest or context, context - 1),
        vocab_size=shape.vocab if shape else cast(Any, encoder.plain).size,
        prefix_cache=model.flag("enable_kv_cache_reuse") is not False,
        max_logprobs=0,
        refused=model.refused(knows_vocabulary=engine is not None),
        restart_only=restart_only if longest else ["max_tokens"],  # which is every answer: its resume might not fit
    )


async def _ask(channel: Channel, timeout_s: float, name: str, model: Signature, **values: Any) -> list[dict[str, Any]]:
    """The outputs of each response."""
    return [read_outputs(response) for response in await infer_all(channel, model.request(name, values), timeout_s)]


async def infer_all(channel: Channel, request: pb.ModelInferRequest, timeout_s: float) -> list[pb.ModelInferResponse]:
    """A request of the router's own."""
    async with aclosing(channel.infer(request.SerializeToString(), [], {}, False, timeout_s)) as stream:
        messages = [message async for message in stream]
    if failed := next((message for message in messages if message.error_message), None):
        raise error_in(failed)
    return [message.infer_response for message in messages]


async def _signatures(channel: Channel, names: Collection[str]) -> dict[str, Signature]:
    return {name: Signature((await channel.ask("ModelConfig", _CONFIG_TIMEOUT_S, name=name)).config) for name in names}


async def _shape(folder: str | None) -> Shape | None:
    """Of an engine or a checkpoint, if this host has its folder too."""
    with suppress(Exception):  # the server names the folder, so it may hold anything
        return await asyncio.to_thread(read_shape, Path(folder)) if folder and folder.startswith("/") else None
    return None

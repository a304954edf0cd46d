"""Finds how to tokenise for an OpenAI server, and what it can honour."""

import asyncio
from typing import Any

import msgspec

from router.backends.openai.dialects import Offer
from router.config.schema import Model
from router.core.errors import Code, Lost, RequestError
from router.core.messages import Limits
from router.core.passthrough import COMPLETIONS
from router.model.language import PROBE_TEXT, LanguageModel, check_tokenizer, no_tokenizer, open_tokenizer
from router.protocols.completions import KINDS, LLAMA_CPP, TRTLLM_SERVE, refused, tokenize_call
from router.transport.http_client import Connection

_UNTOLD_SEQ_LEN = 1 << 17


async def read_language_model(connection: Connection, offer: Offer, settings: Model, model: str) -> LanguageModel:
    if not (kind := offer.kind) or kind not in KINDS:
        raise RequestError(Code.UNIMPLEMENTED, "this API needs to know the kind of server; set `server` in the config")
    model = model or next(iter(offer.models), "")

    async def ask(path: str, body: object = None) -> dict[str, Any]:
        """Empty if the server has no such route, or refuses."""
        try:
            status, answer = await asyncio.wait_for(connection.fetch(path, body), settings.stall_s)
            if status in (429, 500, 502, 503, 504):
                raise Lost(f"it answered {status}")
            return msgspec.json.decode(answer, type=dict[str, Any]) if status == 200 else {}
        except (TimeoutError, Lost, ValueError) as error:
            raise RequestError(Code.UNAVAILABLE, f"a server failed on {path}: {str(error) or 'no answer'}") from None

    async def encode(text: str, add_special_tokens: bool) -> list[int]:
        if (ids := (await ask(*tokenize_call(kind, model, text, add_special_tokens))).get("tokens")) is None:
            raise no_tokenizer("the server refused to tokenise a text")
        return list(ids if add_special_tokens or kind != TRTLLM_SERVE else ids[len(await encode("", True)) :])

    length = settings.max_seq_len or offer.max_seq_len or _UNTOLD_SEQ_LEN
    limits = Limits(max_batch_size=0, max_seq_len=length, max_prompt_tokens=length - 1, vocab_size=2**31)
    limits.prefix_cache, limits.max_logprobs = offer.limits.prefix_cache is not False, 0
    limits.refused = refused(kind, (await ask("/version")).get("version", "") if kind == TRTLLM_SERVE else "")
    end = (await ask("/props")).get("eos_token") if kind == LLAMA_CPP else None
    end_ids = await encode(end, False) if end else [-1]  # which stands for those that only the server knows
    theirs = (await ask(*tokenize_call(kind, model, PROBE_TEXT, False))).get("tokens")
    if theirs and not settings.tokenizer:
        return LanguageModel(encode, limits, end_ids, None, tuple(await encode(PROBE_TEXT, False)), kind != LLAMA_CPP)
    encoder = await open_tokenizer(settings.tokenizer or offer.source or model)
    if theirs is None:
        usage = (await ask(COMPLETIONS, {"model": model, "prompt": PROBE_TEXT, "max_tokens": 1})).get("usage") or {}
        theirs = usage.get("prompt_tokens", 0)
    assert encoder.plain
    limits.vocab_size, fingerprint = encoder.plain.size, await check_tokenizer(encoder, theirs)
    return LanguageModel(encoder.encode, limits, end_ids, encoder.source, fingerprint, kind != LLAMA_CPP)

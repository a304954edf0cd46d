"""What a server offers, and how each kind is told which adapter to use."""

import re
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

import msgspec

from router.backends.openai.limits import LlamaProps, read_page
from router.backends.openai.loader import PREFIX, loaded_name
from router.backends.server import Unable
from router.core.adapter import Adapter
from router.core.errors import Code, Lost, invalid, quote
from router.core.json import convert
from router.core.messages import ServerLimits
from router.core.passthrough import CHAT, COMPLETIONS, OpenAiCall
from router.core.request import Caller
from router.protocols import openai_routes as routes
from router.protocols.openai_listing import KINDS, ROUTER, Listing, LlamaAdapter, LlamaScale
from router.transport.http_client import Connection

_BY_MODEL_NAME = ("vllm", ROUTER)


@dataclass(slots=True)
class Offer:
    kind: str | None = None
    models: list[str] = field(default_factory=list)  # the first is the base model
    adapters: dict[str, str] = field(default_factory=dict)  # a name for clients -> the server's own
    numbered: dict[int, str] = field(default_factory=dict)  # llama.cpp's adapters
    loaded: dict[str, str] = field(default_factory=dict)  # what routers have loaded into it: name -> folder
    in_memory: list[str] = field(default_factory=list)  # the models that it can run without loading one
    source: str = ""  # the base model's folder or hub name
    max_seq_len: int | None = None
    gives_ids: bool = False  # in a streamed chat and a streamed completion
    process: str = ""  # differs after a restart, where the server shows that
    limits: ServerLimits = field(default_factory=ServerLimits)


async def read_offer(connection: Connection, kind: str | None, before: Offer | None, healthy: bool) -> Offer:
    """`before` is the last one, if the server has been in service ever since."""
    status, body = await connection.fetch("/v1/models")
    if status == 404 and healthy and kind in (None, "trtllm-serve"):
        return Offer(kind)  # the front of trtllm-serve's disaggregated servers lists no models
    cards = _decode("/v1/models", status, body, Listing).data
    offer = Offer(kind or (KINDS.get(cards[0].owned_by or "") if cards else None))
    offer.gives_ids = offer.kind == "vllm" or (offer.kind == ROUTER and all(card.gives_token_ids for card in cards))
    if models := [card for card in cards if not card.parent]:
        offer.models = [name for card in models for name in card.names]
        offer.in_memory = [card.id for card in models if card.in_memory]
        offer.source = models[0].root or ""
        offer.max_seq_len = max(card.max_seq_len or 0 for card in models) or None
    for card in [card for card in cards if card.parent]:
        if card.id.startswith(PREFIX):
            offer.loaded[card.id] = card.root or ""
        else:
            offer.adapters[card.id] = card.id
            if offer.kind == "sglang":
                offer.adapters[f"{card.parent}:{card.id}"] = card.id
    if offer.kind == "llama.cpp":
        props = await read_page(connection, "/props", LlamaProps) or LlamaProps()
        offer.process = props.media_marker
        # Asking for its adapters wakes a sleeping model, so we ask only if a restart may have renumbered them.
        if before and before.process == offer.process and (offer.process or props.is_sleeping or not before.numbered):
            offer.numbered = before.numbered
        else:
            offer.numbered = await _read_llama_adapters(connection, offer.models)
        offer.adapters |= {name: name for name in offer.numbered.values()}
    return offer


async def _read_llama_adapters(connection: Connection, models: list[str]) -> dict[int, str]:
    status, body = await connection.fetch("/lora-adapters")
    if status == 400:
        return {}  # it serves several models, and each applies the adapters that it was started with
    files = _decode("/lora-adapters", status, body, list[LlamaAdapter])
    stems = [PurePosixPath(file.path).stem for file in files]
    return {
        file.id: stem if stems.count(stem) == 1 and stem not in models else file.path
        for file, stem in zip(files, stems, strict=True)
    }


def _decode(path: str, status: int, body: bytes, kind: Any) -> Any:
    if status != 200:
        advice = "; set `api_key` to the server's key" if status in (401, 403) else ""
        raise Lost(f"it answered {path} with {status}{advice}")
    try:
        return msgspec.json.decode(body, type=kind)
    except ValueError as error:
        raise Lost(f"its answer to {path} cannot be read: {error}") from error


def translate(call: OpenAiCall, adapter: Adapter | None, caller: Caller, offer: Offer) -> dict[str, Any]:
    """The JSON for this server. Raises where the server would give the base model's answer for an adapter's."""
    kind = offer.kind
    if call.exact and call.model not in offer.models:
        raise Unable(Code.NOT_FOUND, f"the server does not have the model {quote(call.model)}")
    base = call.model if call.model in offer.models or not offer.models else offer.models[0]
    route = call.route
    has_model = route in routes.METHODS or "model" in call.fields
    fields = call.fields | ({"model": base} if has_model else {})
    if offer.numbered and route in routes.LLAMA_APPLYING_ALL:
        raise Unable(Code.INVALID_ARGUMENT, f"llama.cpp would apply all its adapters on {route}; use {CHAT}")
    if adapter:
        if not _applies_adapters(offer, call.route):
            raise _unable(adapter, f"this server is not known to apply one on {call.route}")
        fields |= _from_catalogue(adapter, kind) if adapter.weights else _from_server(call, adapter, offer)
    if "lora" in fields or (offer.numbered and not call.light):
        fields["lora"] = _scales(call, fields.get("lora", []), offer)
    if kind == "sglang" and route in routes.SGLANG_NATIVE:
        del fields["model"]
    if call.light or call.form:
        return fields
    # These run the lowest number first, as we do. Others go the other way, or by a flag that we cannot see.
    if caller.passes_priority and kind in ("vllm", ROUTER):
        fields["priority"] = caller.priority
    # trtllm-serve refuses fields that it does not know, and knows this one in chat only.
    if caller.cache_scope and (kind in ("vllm", "sglang", ROUTER) or (kind == "trtllm-serve" and route == CHAT)):
        salt: dict[str, Any] = {"cache_salt": caller.cache_scope}
        if route == routes.VERTEX:
            salt = {"parameters": convert(fields.get("parameters") or {}, dict[str, Any], "'parameters'") | salt}
        fields |= salt
    return fields


def _applies_adapters(offer: Offer, route: str) -> bool:
    if offer.kind == "sglang" and route in routes.SGLANG_EMBEDDINGS:  # older releases ignore `lora_path` there
        return not [0, 1] <= [int(part) for part in re.findall(r"\d{1,9}", offer.limits.version)[:3]] < [0, 5, 9]
    return offer.kind in _BY_MODEL_NAME or route in routes.TAKING_ADAPTERS.get(offer.kind, (COMPLETIONS, CHAT))


def _from_catalogue(adapter: Adapter, kind: str | None) -> dict[str, Any]:
    assert adapter.weights
    if not adapter.is_peft:
        raise _unable(adapter, "it is in Triton's format, which OpenAI servers cannot load; use PEFT's")
    if kind == "vllm":
        return {"model": loaded_name(adapter.weights)}
    if kind == "trtllm-serve":
        weights = adapter.weights
        return {"lora_request": {"lora_name": adapter.key, "lora_int_id": weights.id, "lora_path": weights.folder}}
    raise _unable(adapter, "the router can give its own adapters to vLLM and trtllm-serve only")


def _from_server(call: OpenAiCall, adapter: Adapter, offer: Offer) -> dict[str, Any]:
    if (name := offer.adapters.get(adapter.name)) is None:
        raise Unable(Code.NOT_FOUND, f"the server does not have the adapter {quote(adapter.name)}")
    call.check_adapter(name)
    if offer.kind in _BY_MODEL_NAME:
        return {"model": name}
    if offer.kind == "sglang":
        return {"lora_path": name}  # it takes a name there
    if offer.kind == "llama.cpp":
        return {"lora": [{"id": number, "scale": 1.0} for number, own in offer.numbered.items() if own == name]}
    raise _unable(adapter, "it is not known how this kind of server chooses one; set `server` in the config")


def _scales(call: OpenAiCall, wanted: object, offer: Offer) -> list[dict[str, float]]:
    """llama.cpp applies all its adapters unless told otherwise, and ignores a number that it does not have."""
    try:
        scales = {entry.id: entry.scale for entry in msgspec.convert(wanted, list[LlamaScale])}
    except msgspec.ValidationError as error:
        raise invalid(f"'lora' must be a list of objects with `id` and `scale`: {error}") from error
    for number, scale in scales.items():
        if number not in offer.numbered:
            message = f"'lora' has the id {quote(number)}, which the server lacks; give the adapter's name as 'model'"
            raise Unable(Code.INVALID_ARGUMENT, message)
        if scale and call.route not in routes.TAKING_ADAPTERS["llama.cpp"]:
            raise Unable(Code.INVALID_ARGUMENT, f"llama.cpp ignores 'lora' on {call.route}; leave it out")
        if scale:
            call.check_adapter(offer.numbered[number])
    return [{"id": number, "scale": scales.get(number, 0.0)} for number in offer.numbered]


def _unable(adapter: Adapter, why: str) -> Unable:
    return Unable(Code.INVALID_ARGUMENT, f"adapter {quote(adapter.name)} cannot be used: {why}")

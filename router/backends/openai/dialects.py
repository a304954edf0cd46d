"""What a server offers, and how each kind is told which adapter to use."""

from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any

import msgspec
from msgspec import Struct

from router.adapters.adapter import Adapter
from router.backends.openai.call import CHAT, COMPLETIONS, Call, Lost, Unable
from router.backends.openai.connection import Connection
from router.backends.openai.loader import PREFIX, loaded_name
from router.errors import Code, invalid, quote
from router.request import Caller

_ROUTER = "trtllm-router"
_KINDS = {  # by `owned_by`
    "vllm": "vllm",
    "sglang": "sglang",
    "llamacpp": "llama.cpp",
    "tensorrt_llm": "trtllm-serve",
    _ROUTER: _ROUTER,
}
_BY_MODEL_NAME = ("vllm", _ROUTER)


class _Card(Struct):
    id: str
    owned_by: str | None = None
    parent: str | None = None
    root: str | None = None


class _Listing(Struct):
    data: list[_Card]


class _LlamaAdapter(Struct):
    id: int
    path: str


class _Scale(Struct):
    id: int
    scale: float = 0.0


@dataclass(slots=True)
class Offer:
    kind: str | None = None
    models: list[str] = field(default_factory=list)  # the first is the base model
    adapters: dict[str, str] = field(default_factory=dict)  # a name for clients -> the server's own
    numbered: dict[int, str] = field(default_factory=dict)  # llama.cpp's adapters
    loaded: dict[str, str] = field(default_factory=dict)  # what routers have loaded into it: name -> folder


async def read_offer(connection: Connection, kind: str | None) -> Offer:
    status, body = await connection.fetch("/v1/models")
    if status in (401, 403):
        raise Lost(f"it answered /v1/models with {status}; set `api_key` to the server's key")
    cards = _decode("/v1/models", status, body, _Listing).data
    offer = Offer(kind or (_KINDS.get(cards[0].owned_by or "") if cards else None))
    for card in cards:
        if not card.parent:
            offer.models.append(card.id)
        elif card.id.startswith(PREFIX):
            offer.loaded[card.id] = card.root or ""
        else:
            offer.adapters[card.id] = card.id
            if offer.kind == "sglang":
                offer.adapters[f"{card.parent}:{card.id}"] = card.id
    if offer.kind == "llama.cpp":
        files = _decode("/lora-adapters", *await connection.fetch("/lora-adapters"), list[_LlamaAdapter])
        stems = [PurePosixPath(file.path).stem for file in files]
        for file, stem in zip(files, stems, strict=True):
            name = stem if stems.count(stem) == 1 and stem not in offer.models else file.path
            offer.numbered[file.id] = offer.adapters[name] = name
    return offer


def _decode(path: str, status: int, body: bytes, kind: Any) -> Any:
    if status != 200:
        raise Lost(f"it answered {path} with {status}")
    try:
        return msgspec.json.decode(body, type=kind)
    except ValueError as error:
        raise Lost(f"its answer to {path} cannot be read: {error}") from error


def translate(call: Call, adapter: Adapter | None, caller: Caller, offer: Offer) -> dict[str, Any]:
    """The JSON for this server. Raises where the server would give the base model's answer for an adapter's."""
    kind = offer.kind
    if call.exact and call.model not in offer.models:
        raise Unable(Code.NOT_FOUND, f"the server does not have the model {quote(call.model)}")
    base = call.model if call.model in offer.models or not offer.models else offer.models[0]
    fields = call.fields | {"model": base}
    if adapter:
        if kind not in _BY_MODEL_NAME and call.route not in (COMPLETIONS, CHAT):
            raise _unable(adapter, f"only vLLM is known to apply one on {call.route}")
        fields |= _from_catalogue(adapter, kind) if adapter.weights else _from_server(call, adapter, offer)
    if "lora" in fields or offer.numbered:
        fields["lora"] = _scales(call, fields.get("lora", []), offer)
    # These run the lowest number first, as we do. Others go the other way, or by a flag that we cannot see.
    if caller.passes_priority and kind in ("vllm", _ROUTER):
        fields["priority"] = caller.priority
    # trtllm-serve refuses fields that it does not know, and knows this one in chat only.
    if caller.cache_scope and (kind in ("vllm", "sglang", _ROUTER) or (kind == "trtllm-serve" and call.route == CHAT)):
        fields["cache_salt"] = caller.cache_scope
    return fields


def _from_catalogue(adapter: Adapter, kind: str | None) -> dict[str, Any]:
    assert adapter.weights
    if kind == "vllm":
        return {"model": loaded_name(adapter.weights)}
    if kind == "trtllm-serve":
        weights = adapter.weights
        return {"lora_request": {"lora_name": adapter.key, "lora_int_id": weights.id, "lora_path": weights.folder}}
    raise _unable(adapter, "the router can give its own adapters to vLLM and trtllm-serve only")


def _from_server(call: Call, adapter: Adapter, offer: Offer) -> dict[str, Any]:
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


def _scales(call: Call, wanted: object, offer: Offer) -> list[dict[str, float]]:
    """llama.cpp applies all its adapters unless told otherwise, and ignores a number that it does not have."""
    try:
        scales = {entry.id: entry.scale for entry in msgspec.convert(wanted, list[_Scale])}
    except msgspec.ValidationError as error:
        raise invalid(f"'lora' must be a list of objects with `id` and `scale`: {error}") from error
    for number, scale in scales.items():
        if number not in offer.numbered:
            message = f"'lora' has the id {quote(number)}, which the server lacks; give the adapter's name as 'model'"
            raise Unable(Code.INVALID_ARGUMENT, message)
        if scale:
            call.check_adapter(offer.numbered[number])
    return [{"id": number, "scale": scales.get(number, 0.0)} for number in offer.numbered]


def _unable(adapter: Adapter, why: str) -> Unable:
    return Unable(Code.INVALID_ARGUMENT, f"adapter {quote(adapter.name)} cannot be used: {why}")

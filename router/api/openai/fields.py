"""The fields of a request that becomes a Generate. Each takes effect, is harmless, or is refused by name."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from router.api.generation import MOST_WORDS
from router.chat.request import Chat
from router.core.errors import invalid, quote
from router.core.json import convert
from router.core.request import MOST_SEQUENCES

# These label a request, or hint at how to serve it, and cannot change its answer.
_HARMLESS = frozenset(
    {"user", "metadata", "safety_identifier", "service_tier", "prediction"}
    | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
)
# Clients send these features switched off.
_OFF = {
    "store": False,
    "modalities": ["text"],
    "suffix": "",
    "echo": False,
    "best_of": 1,
    "use_beam_search": False,
    "length_penalty": 1,
    "early_stopping": False,
}


class StreamOptions(Struct, forbid_unknown_fields=True):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_obfuscation: bool | None = None


class JsonSchema(Struct, forbid_unknown_fields=True):
    schema: dict[str, Any] | None = None
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # a guide always is


class ResponseFormat(Struct, forbid_unknown_fields=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class GivenIds(Struct, forbid_unknown_fields=True):
    prompt_token_ids: list[int]


class Text(Struct):
    prompt: str
    add_special_tokens: bool = True


class Tokens(Struct):
    tokens: list[Annotated[int, Meta(ge=0, lt=2**32)]]


class Fields(Struct, kw_only=True):
    model: str = ""
    stream: bool = False
    stream_options: StreamOptions = msgspec.field(default_factory=StreamOptions)
    n: Annotated[int, Meta(ge=1, le=MOST_SEQUENCES)] = 1
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    temperature: float = 1.0
    top_p: float = 1.0
    seed: Annotated[int, Meta(ge=-(2**63))] | None = None
    stop: str | list[str] = []
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    response_format: ResponseFormat | None = None

    # Not OpenAI's, but common to vLLM, SGLang and trtllm-serve
    top_k: int = 0
    min_p: float = 0.0
    min_tokens: int = 0
    repetition_penalty: float = 1.0
    ignore_eos: bool = False
    stop_token_ids: Annotated[list[int], Meta(max_length=MOST_WORDS)] = []
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    bad_words: list[str] = []
    return_token_ids: bool = False
    priority: Annotated[int, Meta(ge=0)] = 0
    cache_salt: Annotated[str, Meta(max_length=1024)] = ""

    lora_name: str | None = None
    lora_task_id: Annotated[int, Meta(ge=0)] | None = None


class CompletionFields(Fields, kw_only=True):
    prompt: str | list[int | str | list[int]]
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True


class ChatFields(Fields, kw_only=True):
    chat: Chat  # its fields stand beside the others in the request
    logprobs: bool = False
    top_logprobs: int = 0
    add_special_tokens: bool = False  # the template writes them
    kv_transfer_params: GivenIds | None = None  # vLLM's way to give a chat's prompt as token ids


FIELD_NAMES: dict[type, set[str]] = {
    CompletionFields: {*CompletionFields.__struct_fields__},
    ChatFields: {*ChatFields.__struct_fields__, *Chat.__struct_fields__} - {"chat"},
}


def read_fields[F: Fields](body: dict[str, Any], kind: type[F]) -> F:
    """Null means unset."""
    given = {}
    for name, value in body.items():
        if value is None or name in _HARMLESS:
            continue
        if name in FIELD_NAMES[kind]:
            given[name] = value
        elif value != _OFF.get(name):
            raise invalid(f"{quote(name)} cannot be honoured by this server; leave it out")
    if kind is ChatFields:
        given["chat"] = convert(given, Chat, "the request")
    fields = convert(given, kind, "the request")
    if fields.stream_options.include_obfuscation:
        raise invalid("'stream_options.include_obfuscation' cannot be honoured by this server; leave it out")
    return fields

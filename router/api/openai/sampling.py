"""From a request's fields to a Sampling, with OpenAI's defaults."""

from router.api.generation import Generator
from router.api.openai.fields import ChatFields, CompletionFields, ResponseFormat
from router.core.errors import invalid
from router.core.json import to_json
from router.core.messages import Guide, Sampling

_COMPLETION_MAX_TOKENS = 16
_AS_THEY_ARE = (
    *("min_tokens", "temperature", "top_p", "min_p", "logit_bias", "skip_special_tokens"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)


async def read_sampling(fields: CompletionFields | ChatFields, generator: Generator) -> Sampling:
    """`max_tokens` depends on the prompt, and is left for later."""
    sampling = Sampling(max_tokens=0, **{name: getattr(fields, name) for name in _AS_THEY_ARE})
    sampling.top_k = 0 if fields.top_k == -1 else fields.top_k
    sampling.seed = fields.seed + 2**64 if fields.seed and fields.seed < 0 else fields.seed
    sampling.stop = generator.words("stop", [fields.stop] if isinstance(fields.stop, str) else fields.stop)
    sampling.keep_stop = fields.include_stop_str_in_output
    sampling.end_ids = [] if fields.ignore_eos else generator.end_ids
    if sampling.keep_stop:
        sampling.stop_ids = [[token] for token in fields.stop_token_ids]
    else:
        sampling.end_ids = sampling.end_ids + fields.stop_token_ids
    sampling.bad_ids = await generator.word_ids("bad_words", fields.bad_words)
    sampling.guide = _guide(fields.response_format)
    if isinstance(fields, CompletionFields):
        sampling.logprobs = fields.logprobs
    elif fields.logprobs:
        sampling.logprobs = fields.top_logprobs
    elif fields.top_logprobs:
        raise invalid("'top_logprobs' needs 'logprobs' to be true")
    return sampling


def max_tokens(fields: CompletionFields | ChatFields, prompt: list[int], generator: Generator) -> int:
    for asked in (fields.max_completion_tokens, fields.max_tokens):
        if asked is not None:
            return asked
    limits = generator.limits
    room = max(1, min(limits.max_seq_len, limits.kv_cache_tokens or limits.max_seq_len) - len(prompt))
    return room if isinstance(fields, ChatFields) else min(room, _COMPLETION_MAX_TOKENS)


def names_for_messages(fields: CompletionFields | ChatFields) -> dict[str, str]:
    names = {"end_ids": "stop_token_ids", "stop_ids": "stop_token_ids", "bad_ids": "bad_words"}
    names["guide"] = "response_format"
    names["adapter"] = "lora_name" if fields.lora_name else "model" if fields.lora_task_id is None else "lora_task_id"
    if fields.max_completion_tokens is not None:
        names["max_tokens"] = "max_completion_tokens"
    if isinstance(fields, ChatFields):
        names |= {"prompt": "messages", "logprobs": "top_logprobs" if fields.top_logprobs else "logprobs"}
        if fields.chat.tool_choice not in ("none", "auto"):
            names["guide"] = "tool_choice"
    return names


def _guide(wanted: ResponseFormat | None) -> Guide | None:
    if wanted is None:
        return None
    if (wanted.type == "json_schema") != (wanted.json_schema is not None):
        raise invalid("'response_format' needs 'json_schema' if its type is json_schema, and only then")
    if wanted.json_schema and wanted.json_schema.schema is not None:
        return Guide("json_schema", to_json(wanted.json_schema.schema).decode())
    return None if wanted.type == "text" else Guide("json")

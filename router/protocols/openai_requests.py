"""What the fields of a chat or a completion mean for an answer that is interrupted."""

from typing import Any

# A list of the harmless, since any field that we do not know may be a guide or a penalty.
_CARRIED_OVER = {
    *("model", "prompt", "messages", "max_tokens", "max_completion_tokens", "stream", "stream_options", "lora"),
    *("user", "metadata", "store", "priority", "cache_salt", "prompt_cache_key", "safety_identifier"),
    *("service_tier", "prediction", "prompt_cache_retention", "prompt_cache_options"),
    *("temperature", "top_p", "top_k", "min_p", "logit_bias", "repetition_penalty"),
    *("stop", "stop_token_ids", "ignore_eos", "logprobs", "top_logprobs", "return_token_ids"),
    *("chat_template_kwargs", "add_generation_prompt", "continue_final_message", "add_special_tokens"),
    *("tools", "parallel_tool_calls", "reasoning_effort"),
}
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "presence_penalty": (0,),
    "frequency_penalty": (0,),
    "min_tokens": (0, 1),  # 1 is TensorRT-LLM's default, and has no effect once a token is made
    "modalities": (["text"],),
    "suffix": ("",),
    "echo": (False,),
    "use_beam_search": (False,),
    "include_reasoning": (True,),
    "skip_special_tokens": (True,),
    "include_stop_str_in_output": (False,),
    "response_format": ({"type": "text"},),
    "tool_choice": ("none", "auto"),
}
_SPOIL_IDS = ("echo", "use_beam_search", "best_of", "include_reasoning")  # vLLM hides the ids, or changes the text


def _is_set(fields: dict[str, Any], name: str) -> bool:
    return fields.get(name) not in (None, [], *_NEUTRAL.get(name, ()))


def is_repeatable(fields: dict[str, Any]) -> bool:
    """Whether a server should make the same token ids again, and would show them."""
    chosen = fields.get("temperature") == 0 or fields.get("top_k") == 1 or fields.get("seed") is not None
    return chosen and not any(_is_set(fields, name) for name in _SPOIL_IDS)


def is_extendable(fields: dict[str, Any]) -> bool:
    """Whether a server would go on in the same way if the tokens made so far were part of the prompt."""
    for name in fields.keys() - _CARRIED_OVER:
        if _is_set(fields, name) and not (name == "seed" and fields.get("temperature") == 0):
            return False
    if {type(fields.get(name)) for name in ("max_tokens", "max_completion_tokens")} - {int, type(None)}:
        return False
    if not isinstance(messages := fields.get("messages"), list):
        return type(fields.get("max_tokens")) is int  # what is left of a server's default would be a guess
    contents = [message.get("content") for message in messages if isinstance(message, dict)]
    parts = [part for content in contents if isinstance(content, list) for part in content]
    return all(isinstance(part, dict) and part.get("type") == "text" for part in parts)  # ids do not hold an image

"""Engines reserve KV cache for all the tokens that they are asked for, so a long answer is asked for in slices.

A worker cuts the slices and the scheduler follows them, each with this function, so they need no message for it.
"""

SLICE_TOKENS = 1024


def slice_end(prompt_tokens: int, made: int, max_tokens: int, slice_tokens: int, answer_cache: bool) -> int:
    """How long an answer of `made` tokens is at the end of its next slice. With no `slice_tokens` it is not cut."""
    context = prompt_tokens + made
    # A longer slice leaves more KV cache unused. That pays where each slice must prefill a long context again.
    tokens = max(slice_tokens, context // (8 if answer_cache else 2))
    return made + tokens if slice_tokens and max_tokens - made > 2 * tokens else max_tokens

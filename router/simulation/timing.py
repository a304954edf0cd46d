"""How long an engine's step takes."""

import math
from typing import Literal

from router.config.schema import Count, Positive, Section


class Timing(Section):
    """The defaults are fitted to timings of Llama-3-8B's shapes in bf16 on one H100, with rank-32 adapters."""

    step_s: float = 6.55e-3  # reading the weights
    sequence_s: float = 8.5e-6  # for each sequence that decodes
    context_token_s: float = 43e-9  # for each token in their KV cache
    prefill_token_s: float = 23e-6  # in the dense layers
    attention_tokens: Positive = 27_700  # attending to this many tokens before it doubles a prompt token's time
    host_token_s: float = 2.85e-6  # for each token of KV cache that comes back from host memory
    adapter_s: float = 53e-6  # for each distinct adapter in the batch
    host_load_s: float = 3.1e-3  # an adapter, from host memory to the GPU
    disk_load_s: float = 41e-3
    step_tokens: Count = 8192  # the most prompt tokens in one step
    speed: Positive = 1.0  # divides every time above
    cache: Literal["answers", "prompts", "nothing"] = "answers"  # what is kept for reuse; answers include their prompts

    def compute_s(self, prefill_tokens: int, attended_tokens: float) -> float:
        """A step's weights and prompts. `attended_tokens` counts each pair of a prompt token and one before it."""
        # Reading the weights overlaps with multiplying by them, so the longer of the two hides most of the other.
        dense_s = math.hypot(self.step_s, self.prefill_token_s * prefill_tokens)
        return dense_s + self.prefill_token_s * attended_tokens / self.attention_tokens

"""How many bytes a KV cache takes on one rank, for planning and for the worker."""

from bisect import bisect_right
from collections import Counter
from itertools import cycle, islice
from math import ceil

from router.plan import EngineSpec

_QUANTISED_BYTES = {"fp8": 1, "int8": 1, "nvfp4": 0.5 + 1 / 16}  # NVFP4 has a one-byte scale for every 16 values


def token_bytes(spec: EngineSpec) -> int:
    """While the token is within every layer's window."""
    shape = spec.shape
    usual = 2 * ceil(shape.kv_heads / spec.attention_parallel) * shape.head_dim
    if spec.engine != "trtllm":
        return shape.layers * usual * spec.value_bytes
    dtype = (spec.engine_args.get("kv_cache_config") or {}).get("dtype", "auto")
    value = _QUANTISED_BYTES.get(shape.kv_cache_dtype if dtype == "auto" else dtype, spec.value_bytes)
    layers = ceil((len(shape.windows) or shape.layers) / spec.pipeline_parallel)
    return ceil(layers * (shape.latent_dim or usual) * value)


def size_bytes(spec: EngineSpec, tokens: int) -> int:
    """A sliding layer keeps only its window of each request. The requests are taken to be of the longest kind."""
    if not spec.kv_windows:
        return tokens * token_bytes(spec)
    longest, layers = spec.max_seq_len, len(spec.shape.windows) or spec.shape.layers
    requests, rest = divmod(tokens, longest)
    windows = Counter(min(window or longest, longest) for window in islice(cycle(spec.kv_windows), layers))
    kept = sum(count * (requests * window + min(rest, window)) for window, count in windows.items())
    return kept * token_bytes(spec) // layers


def tokens_in(spec: EngineSpec, room_bytes: float) -> int:
    return max(0, bisect_right(range(2**48), room_bytes, key=lambda tokens: size_bytes(spec, tokens)) - 1)

"""The blocks that ended requests leave for later ones."""

import math
from collections import OrderedDict

from . import _settings
from ._sampler import compute

BLOCK = 32


class KvCache:
    def __init__(self, model, args):
        config = args.kv_cache_config
        token_bytes = 2 * model.layers * model.kv_width * (1 if config.dtype == "fp8" else model.value_bytes)
        limits = [config.max_tokens, config.max_gpu_total_bytes and config.max_gpu_total_bytes / token_bytes]
        self.blocks = (
            int(min([_settings.FREE_TOKENS * config.free_gpu_memory_fraction, *filter(None, limits)])) // BLOCK
        )
        self.host_blocks = (config.host_cache_size or 0) // token_bytes // BLOCK
        if not self.blocks:
            raise MemoryError("no room for the KV cache")

        if model.build:
            possible = model.build["plugin_config"]["use_paged_context_fmha"]
        else:
            possible = args.attn_backend != "FLASHINFER"
        reuse = config.enable_block_reuse and possible
        assert not (reuse and model.reuse_fails), (
            "mamba hybrid cache requires block reuse to be disabled in KV cache config"
        )
        self._reuse = reuse and not _settings.trap("NO_REUSE", model.hybrid)
        self._partial = config.enable_partial_reuse
        manager_v2 = getattr(config, "use_kv_cache_manager_v2", "auto")
        self.only_prompts = _settings.STORES_ONLY_PROMPTS if manager_v2 == "auto" else manager_v2
        self._children = {}  # the hash of all before a block -> its tokens -> their keys and values
        self._by_age = OrderedDict()

    def find(self, key, tokens):
        """The keys and values of the longest stored prefix. `key` is the adapter's id and the salt."""
        found, parent = compute([], 0), hash(key)
        for block in _split(tokens):
            stored = self._children.get(parent, {})
            if block not in stored:
                starts = [kv[: _shared(block, other)] for other, kv in stored.items()]
                return found + max(starts, key=len) if starts and self._partial else found
            found += stored[block]
            parent = hash((parent, block))
        return found

    def store(self, key, tokens, kv):
        if not self._reuse:
            return
        parent, path = hash(key), []
        for start, block in zip(range(0, len(tokens), BLOCK), _split(tokens), strict=True):
            if len(block) == BLOCK or self._partial:
                self._children.setdefault(parent, {}).setdefault(block, kv[start : start + len(block)])
                path.append((parent, block))
                parent = hash((parent, block))
        for entry in reversed(path):  # so that a prefix outlives what follows it
            self._by_age[entry] = None
            self._by_age.move_to_end(entry)

    def evict(self, used_blocks):
        while len(self._by_age) > self.blocks + self.host_blocks - used_blocks:
            (parent, block), _ = self._by_age.popitem(last=False)
            del self._children[parent][block]


def blocks_for(tokens):
    return math.ceil(tokens / BLOCK)


def _split(tokens):
    return (tuple(tokens[start : start + BLOCK]) for start in range(0, len(tokens), BLOCK))


def _shared(one, other):
    return next((n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))

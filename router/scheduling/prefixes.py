"""Which prompt prefixes an engine has cached, by chained hashes of their blocks."""

from array import array
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Hashable, Sequence

from router.model.token_ratio import CHARACTERS_PER_TOKEN

BLOCK_TOKENS = 64


def hash_blocks(prompt: Sequence[int] | str | bytes, salt: Hashable) -> list[int]:
    """Equal hashes mean equal salts, and equal prompts up to the end of that block."""
    if isinstance(prompt, str | bytes):
        data, size = prompt, BLOCK_TOKENS * CHARACTERS_PER_TOKEN
    else:
        data, size = array("I", prompt).tobytes(), BLOCK_TOKENS * array("I").itemsize
    chain = hash(salt)
    return [chain := hash((chain, data[at : at + size])) for at in range(0, len(data) - size + 1, size)]


class PrefixCache:
    """Drops the ends of prompts before their starts, so what it holds of any prompt is a prefix."""

    def __init__(self, tokens: int) -> None:
        self._most_blocks = tokens // BLOCK_TOKENS
        self._blocks: OrderedDict[int, None] = OrderedDict()

    def cached_tokens(self, blocks: Sequence[int]) -> int:
        held = self._blocks
        if not blocks or blocks[0] not in held:
            return 0
        return BLOCK_TOKENS * bisect_left(blocks, True, key=lambda block: block not in held)

    def add(self, blocks: Sequence[int]) -> None:
        held = self._blocks
        for block in reversed(blocks):
            held[block] = None
            held.move_to_end(block)
        for _ in range(len(held) - self._most_blocks):
            held.popitem(last=False)

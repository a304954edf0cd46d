"""Prompts as chained hashes of their blocks, by which prefix caches know them."""

from array import array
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

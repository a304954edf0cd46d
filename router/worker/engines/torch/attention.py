"""Attention over a batch with no padding: each new token is a batch row of its own, whatever its sequence.

Only attention relates one token to another, so the rest of the model runs as transformers wrote it.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Cells = NDArray[np.int64]  # places in the KV cache, one for each token of a sequence

# These bound the memory that one attention call takes.
_MOST_GATHERED_TOKENS = 32_768
_MOST_PAIRS = 1 << 20


@dataclass(slots=True)
class Piece:
    """One sequence's part in a step."""

    tokens: list[int]
    cells: Cells  # of the sequence so far, ending with those of `tokens`
    adapter: str | None = None


class Cache:
    """Each layer's keys and values, shaped by the first that it is given."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.layers: list[tuple[Tensor, Tensor]] = []

    def write(self, layer: int, cells: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        if layer == len(self.layers):
            self.layers.append((key.new_empty(self.size, *key.shape[1:]), value.new_empty(self.size, *value.shape[1:])))
        keys, values = self.layers[layer]
        return keys.index_copy_(0, cells, key), values.index_copy_(0, cells, value)


@dataclass(slots=True)
class _Block:
    """Sequences that share an attention call."""

    rows: Tensor  # [sequences, new tokens]
    positions: Tensor  # likewise
    cells: Tensor  # [sequences, the longest's length]


class Batch:
    def __init__(self, pieces: list[Piece], cache: Cache, device: torch.device) -> None:
        def put(values: Any) -> Tensor:
            return torch.as_tensor(np.asarray(values), device=device)

        self._cache = cache
        self._layer = 0
        ends = np.cumsum([len(piece.tokens) for piece in pieces])
        positions = np.concatenate([np.arange(len(p.cells) - len(p.tokens), len(p.cells)) for p in pieces])
        self.tokens = put([token for piece in pieces for token in piece.tokens])[:, None]
        self.positions = put(positions)[:, None]
        self.last_rows = put(ends - 1)
        self._new_cells = put(np.concatenate([piece.cells[-len(piece.tokens) :] for piece in pieces]))
        self._blocks = []
        for members in _alike(pieces):
            rows = np.stack([np.arange(ends[n] - len(pieces[n].tokens), ends[n]) for n in members])
            cells = np.empty((len(members), len(pieces[members[0]].cells)), np.int64)
            for padded, n in zip(cells, members, strict=True):
                # Padding is masked, but a NaN in somebody else's cell would still spread.
                padded[:] = pieces[n].cells[0]
                padded[: len(pieces[n].cells)] = pieces[n].cells
            self._blocks.append(_Block(put(rows), put(positions[rows]), put(cells)))

    def attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: int | None, **options: Any
    ) -> tuple[Tensor, None]:
        """transformers' attention interface. Tensors are [tokens, heads, 1, size]; the mask is from `window_of`."""
        if options.get("s_aux") is not None:
            raise NotImplementedError("it has attention sinks")
        keys, values = self._cache.write(self._layer, self._new_cells, key[:, :, 0], value[:, :, 0])
        self._layer += 1
        scale = options.get("scaling") or query.shape[-1] ** -0.5
        output = query.new_empty(*query.shape[:2], value.shape[-1])
        for block in self._blocks:
            past_keys, past_values = _gather(keys, block.cells), _gather(values, block.cells)
            past = torch.arange(block.cells.shape[1], device=query.device)
            stride = max(1, _MOST_PAIRS // block.cells.numel())
            for at in range(0, block.rows.shape[1], stride):
                rows, positions = block.rows[:, at : at + stride], block.positions[:, at : at + stride, None]
                seen = past <= positions
                if attention_mask is not None:
                    seen &= past > positions - attention_mask
                queries = _gather(query[:, :, 0], rows)
                output[rows] = _attend(queries, past_keys, past_values, seen, scale, options.get("softcap"))
        return output[:, None], None


def window_of(local_size: int | None = None, **_: Any) -> int | None:
    """transformers' mask interface. In place of a mask, each layer gets the size of its sliding window."""
    return local_size


def _alike(pieces: list[Piece]) -> list[list[int]]:
    """Put together decoding sequences of about one length, longest first, so that padding costs little."""
    blocks = [[n] for n, piece in enumerate(pieces) if len(piece.tokens) > 1]
    longest = 0
    for length, n in sorted(((len(p.cells), n) for n, p in enumerate(pieces) if len(p.tokens) == 1), reverse=True):
        if 0 < longest <= 2 * length + 64 and (len(blocks[-1]) + 1) * longest <= _MOST_GATHERED_TOKENS:
            blocks[-1].append(n)
        else:
            blocks.append([n])
            longest = length
    return blocks


def _gather(source: Tensor, index: Tensor) -> Tensor:
    """[tokens, heads, size] by [sequences, length] gives [sequences, heads, length, size]."""
    return source.index_select(0, index.flatten()).view(*index.shape, *source.shape[1:]).transpose(1, 2)


def _attend(query: Tensor, key: Tensor, value: Tensor, seen: Tensor, scale: float, softcap: float | None) -> Tensor:
    sequences, heads, length, size = query.shape
    # Heads that share keys become more queries of one head, so that the keys are not copied for each.
    query = query.reshape(sequences, key.shape[1], -1, size)
    seen = seen.repeat(1, heads // key.shape[1], 1)[:, None]
    if softcap:
        scores = torch.tanh(query @ key.mT * (scale / softcap)) * softcap
        output = scores.masked_fill(~seen, -torch.inf).softmax(-1, dtype=torch.float32).to(value.dtype) @ value
    else:
        output = torch.nn.functional.scaled_dot_product_attention(query, key, value, seen, scale=scale)
    return output.reshape(sequences, heads, length, -1).transpose(1, 2)

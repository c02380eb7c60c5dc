"""The arithmetic of `Chunks`: a context's ids go in, and its chunks and the number of its placeholders come out."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Sequence

import numpy as np

from plait._core.ragged import Array, Ragged, owners, ranges
from plait._encoding.text.slot import Chunks


def ratios_of(chunks: Chunks) -> list[int]:
    return list(chunks.ratio) if isinstance(chunks.ratio, Sequence) else [chunks.ratio]


def wrap_chunks(chunks: Chunks, ids: Array) -> Array:
    """Divide the ids into chunks, each with its special tokens, and join those. All but the last have `size` tokens."""
    frame = chunks.tokenizer.frames["single"]
    before, after = frame.arrays
    step = chunks.size - frame.size
    arrays = [array for start in range(0, len(ids), step) for array in (before, ids[start : start + step], after)]
    return np.concatenate([ids[:0], *arrays])


def count_placeholders(chunks: Chunks, tokens: int, ratio: int) -> int:
    special_tokens = chunks.tokenizer.frames["single"].size
    full, rest = divmod(tokens, chunks.size - special_tokens)
    if chunks.select is not None:
        return (full + 1 if rest else full) * len(chunks.select)
    last_chunk = rest + special_tokens if rest else 0
    return full * math.ceil(chunks.size / ratio) + math.ceil(last_chunk / ratio)


def tokens_that_fit(chunks: Chunks, placeholders: int, tokens: int, ratio: int) -> int:
    """Return how many of a context's `tokens` this many placeholders can stand for, but at least one."""
    too_many = bisect_right(range(tokens + 1), placeholders, key=lambda count: count_placeholders(chunks, count, ratio))
    return max(1, too_many - 1)


def selected_positions(chunks: Chunks, lengths: Array, ratios: Array) -> Ragged:
    """Return the selected positions in chunks of these lengths. A position past a chunk's end moves to that end."""
    if chunks.select is not None:
        select, last = np.array(chunks.select), lengths[:, None] - 1
        positions = np.clip(np.where(select < 0, last + 1 + select, select), 0, last)
        return Ragged.from_lengths(positions.ravel(), np.full(len(lengths), len(select)))
    counts = -(-lengths // ratios)
    chunk = owners(counts)
    return Ragged.from_lengths(np.minimum(ranges(1, counts) * ratios[chunk], lengths[chunk]) - 1, counts)

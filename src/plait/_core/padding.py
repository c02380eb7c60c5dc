"""Turning ragged rows into padded matrices. These functions copy whole rows, never single tokens."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from plait._core.chain import ChainedArray
from plait._core.ragged import Array, SlidingWindows

IGNORED = -100  # the label that torch's losses skip


def padded_width(lengths: Array, multiple: int | None = None) -> int:
    longest = int(lengths[lengths.argmax()]) if len(lengths) else 0  # `max` takes longer to start than this to finish
    return -(-longest // multiple) * multiple if multiple else longest


def length_mask(lengths: Array, width: int, *, left: bool = False, dtype: Any = np.int64) -> Array:
    """Lengths [1, 2] at width 3 give [[1, 0, 0], [1, 1, 0]], or with `left` [[0, 0, 1], [0, 1, 1]]."""
    return _masks_by_length(width, left, dtype)[lengths]


def pad_rows(
    values: Array, starts: Array, lengths: Array, width: int, fill: float, *, left: bool = False, dtype: Any = np.int64
) -> Array:
    """Return a matrix whose row `i` is `values[starts[i]:starts[i] + lengths[i]]`, padded with `fill` to `width`."""
    firsts = starts + lengths - width if left else starts
    rows = gather_windows(values, firsts, width)
    if fill == 0 and rows.dtype.kind in "iu":  # a product in the store's narrow type is the cheapest mask
        rows *= length_mask(lengths, width, left=left, dtype=rows.dtype)
        return rows.astype(dtype, copy=False)
    rows = rows.astype(dtype, copy=False)
    np.copyto(rows, fill, where=length_mask(width - lengths, width, left=not left, dtype=np.bool_))
    return rows


def gather_windows(values: Array, starts: Array, width: int) -> Array:
    """Return a matrix whose row `i` is `values[starts[i]:starts[i] + width]`. Past either end it holds any values."""
    if isinstance(values, ChainedArray):
        return values.windows(starts, width)
    if not len(starts) or not width:
        return np.zeros((len(starts), width), values.dtype)
    last = len(values) - width
    if starts[starts.argmin()] >= 0 and starts[starts.argmax()] <= last:
        return SlidingWindows(values, width)[starts]
    zeros = np.zeros(width, values.dtype)
    if last < len(starts) * width:
        return SlidingWindows(np.concatenate([zeros, values, zeros]), width)[starts + width]
    # `values` may be a map of gigabytes, so only its two ends are copied.
    rows = SlidingWindows(values, width)[np.minimum(np.maximum(starts, 0), last)]
    ends = SlidingWindows(np.concatenate([values[last:], zeros, values[:width]]), width)
    over = ((starts < 0) | (starts > last)).nonzero()[0]
    rows[over] = ends[np.where(starts[over] < 0, starts[over] + 2 * width, starts[over] - last)]
    return rows


@lru_cache(maxsize=256)
def _masks_by_length(width: int, left: bool, dtype: Any) -> SlidingWindows:
    """Return a table whose row `n` holds `n` ones."""
    step = np.zeros(2 * width, dtype)
    step[slice(width, None) if left else slice(width)] = 1
    return SlidingWindows(step, width, backwards=not left)


def row_starts(offsets: Array, firsts: Array, width: int, rows: int) -> Array:
    """Fill so many rows with whole sequences, in their order, from each of `firsts` on.

    The result is [rows + 1, len(firsts)]: each row's first sequence, and last the first sequence that is left over.
    The lengths [3, 2, 4, 1, 3] in 2 rows of width 5 give [0, 2, 4] from the first.
    """
    starts = [firsts]
    for _ in range(rows):
        starts.append(offsets.searchsorted(offsets[starts[-1]] + width, "right") - 1)
    return np.array(starts)

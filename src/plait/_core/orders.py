"""Sorted, random and evenly spread orders, which are the same on every machine."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from plait._core.ragged import Array
from plait._core.randomness import draw_below, hash_with

_GOLDEN = 0.6180339887498949


def strides(steps: Array, count: int, key: np.uint64) -> Array:
    """Return where a walk round a circle of `count` positions stands after these steps, which are below `count`.

    The walk meets each position once. Its stride is near the golden section, so any run of steps is spread evenly:
    0, 7, 4, 1, 8, 5, ... for 10 positions.
    """
    stride = round(count * _GOLDEN)
    while math.gcd(stride, count) != 1:
        stride += 1
    positions = steps * stride + int(key) % count
    positions -= positions // count * count  # several times faster in NumPy than a remainder
    return positions


def jittered(count: int, reach: int, key: np.uint64) -> Array:
    """Shuffle `range(count)` locally: no number comes before one that is `reach` or more below it."""
    numbers = np.arange(count)
    return sorting_order(numbers + draw_below(hash_with(numbers, key), reach))


def interleaved(bounds: Sequence[Array], totals: Sequence[int]) -> Array:
    """Merge several lists so that all advance at the same pace. Their items are numbered end to end.

    Item `i` of a list covers its `bounds[i]` to `bounds[i + 1]`, out of its total. Lists of 4 and 2 equal items have
    the bounds [0, 1, 2, 3, 4] and [0, 1, 2], and give [0, 1, 4, 2, 3, 5].
    """
    count = sum(len(run) - 1 for run in bounds)
    moments, filled = np.empty(count, np.uint64), 0
    for number, (run, total) in enumerate(zip(bounds, totals, strict=True)):
        phase = (number + 0.5) / len(bounds)  # or lists of one size would all come in a clump
        moments[filled : filled + len(run) - 1] = (run[:-1] + phase * np.diff(run)) * (2**31 / max(total, 1))
        filled += len(run) - 1
    return sorting_order(moments)


def sorting_order(keys: Array) -> Array:
    """Return a stable `argsort`, for keys small enough to share 64 bits with their index.

    NumPy's quick sorts order ties differently from one CPU to the next, and its stable sort is several times slower.
    """
    shift = np.uint64(len(keys).bit_length())
    packed = keys.astype(np.uint64) << shift
    packed |= np.arange(len(keys), dtype=np.uint64)
    packed.sort()
    packed &= (np.uint64(1) << shift) - np.uint64(1)
    return packed.view(np.int64)


def random_order(count: int, key: np.uint64) -> Array:
    return sorting_order(hash_with(np.arange(count, dtype=np.uint64), key) >> np.uint64(count.bit_length()))

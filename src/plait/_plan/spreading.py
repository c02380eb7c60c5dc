"""Orders of which every stretch is a fair sample."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from plait._core.hashing import below, mix
from plait._core.ragged import Array
from plait._plan.order import sorting_order

_GOLDEN = 0.6180339887498949


def strides(steps: Array, count: int, key: np.uint64) -> Array:
    """Where a walk round `count` places stands after these steps, which are below `count`. It meets each place once.

    Its stride is near the golden section, so any stretch of it is spread evenly: 0, 7, 4, 1, 8, 5, ... for 10 places.
    """
    stride = round(count * _GOLDEN)
    while math.gcd(stride, count) != 1:
        stride += 1
    places = steps * stride + int(key) % count
    places -= places // count * count  # NumPy divides by a constant several times faster than it takes a remainder
    return places


def jittered(count: int, reach: int, key: np.uint64) -> Array:
    """A random order in which no number comes before one that is `reach` or more below it."""
    numbers = np.arange(count)
    return sorting_order(numbers + below(mix(numbers, key), reach))


def interleaved(bounds: Sequence[Array], totals: Sequence[int]) -> Array:
    """An order for the items of several runs, numbered end to end, in which all runs advance at the same pace.

    Item `i` of a run covers its `bounds[i]` to `bounds[i + 1]`, out of its total. Runs of 4 and 2 equal items, with the
    bounds [0, 1, 2, 3, 4] and [0, 1, 2], give [0, 1, 4, 2, 3, 5].
    """
    count = sum(len(run) - 1 for run in bounds)
    moments, filled = np.empty(count, np.uint64), 0
    for number, (run, total) in enumerate(zip(bounds, totals, strict=True)):
        phase = (number + 0.5) / len(bounds)  # or runs of one size would all come in a clump
        moments[filled : filled + len(run) - 1] = (run[:-1] + phase * np.diff(run)) * (2**31 / max(total, 1))
        filled += len(run) - 1
    return sorting_order(moments)

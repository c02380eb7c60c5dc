"""An order of rows by their lengths in all streams at once."""

from __future__ import annotations

import numpy as np

from plait._core.orders import sorting_order
from plait._core.ragged import Array
from plait._core.randomness import draw_below, hash_with
from plait._loading.planner.cost import Footprints, padded_widths


def length_order(footprints: Footprints, key: np.uint64) -> Array:
    """Return an order in which neighbours are of like length in every padded stream. Ties keep their order.

    Each row is a point with one axis for each stream. The order follows a Hilbert curve through the points, any section
    of which stays inside a small box. With one stream that is a sort, longest first.
    """
    axes = _axes(footprints)
    count = len(next(iter(footprints.values())).rows)
    if not axes:
        return np.arange(count)
    if len(axes) == 1:
        return sorting_order(axes[0])
    extent = max(int(axis.max()) for axis in axes) + 1
    # Where the curve lies over the points decides which of them meet, so it moves from one epoch to the next.
    moves = draw_below(hash_with(np.arange(len(axes)), key), extent // 2 + 1)
    needed = (extent + extent // 2).bit_length()
    bits = min(needed, 16, (64 - count.bit_length()) // len(axes))
    cells = [((axis + move) >> (needed - bits)).astype(np.uint16) for axis, move in zip(axes, moves, strict=True)]
    return sorting_order(_hilbert_index(cells, bits))


def _axes(footprints: Footprints) -> list[Array]:
    """Return, for each stream whose width varies, about how many tokens each row is short of the longest."""
    streams = [
        (padded_widths(stream, stream.longest), int(stream.rows.sum(dtype=np.int64)))
        for stream in footprints.values()
        if not stream.packed and stream.width is None
    ]
    streams = [(widths, rows) for widths, rows in streams if widths.min() < widths.max()]
    fewest = min((rows for _, rows in streams), default=1)
    axes = []
    for widths, rows in streams:
        if widths.max() > 256:  # long records seldom tie, so without a blur they would keep their neighbours for ever
            # Add up to 0.4% to each width, by the row's place in the pool. Those places are random already.
            widths = widths + (widths * (np.arange(len(widths)) & 255) >> 16)
        axes.append((widths.max() - widths) * round(rows / fewest))  # one more column costs a token in every row
    return axes


def _hilbert_index(cells: list[Array], bits: int) -> Array:
    """Return how far along the curve each point is, by Skilling's method ("Programming the Hilbert curve", 2004)."""
    first, one = cells[0], np.uint16(1)
    for bit in range(bits - 1, 0, -1):
        lower = np.uint16((1 << bit) - 1)
        for cell in cells:  # where the bit is set, reflect the first axis; elsewhere, exchange it with this one
            reflect = ((cell >> np.uint16(bit)) & one) * lower
            exchange = (first ^ cell) & (reflect ^ lower)
            cell ^= exchange
            first ^= reflect | exchange
    index, digit = np.zeros(len(first), np.uint64), np.zeros_like(first)
    for bit in range(bits - 1, -1, -1):
        digits: Array = np.zeros(len(first), np.uint16 if len(cells) <= 16 else np.uint64)
        for cell in cells:
            digit ^= (cell >> np.uint16(bit)) & one  # decodes the Gray code
            digits += digits + digit
        index <<= np.uint64(len(cells))
        index |= digits
    return index

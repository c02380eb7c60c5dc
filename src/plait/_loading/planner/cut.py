"""Divide a run of rows into the longest batches that a budget allows."""

from __future__ import annotations

import numpy as np

from plait._core.ragged import Array, Ragged, offsets_of, ranges
from plait._core.randomness import draw_below, hash_with
from plait._loading.planner.cost import Footprints, caps, count_fitting, least_costs

_LANE_BATCHES = 96  # each lane ends on a batch that is half empty, which at this length costs 0.5% of the budget
_FEW_BATCHES = 8


def cut(footprints: Footprints, max_tokens: int, key: np.uint64) -> Array:
    """Return the offsets of the batches. Every row must fit alone.

    Each cut depends on the one before. So the rows are split into long runs, or *lanes*, and every step cuts one batch
    off each lane.
    """
    bounds = [(offsets_of(least_costs(footprints)), max_tokens)]
    bounds += [(offsets_of(sizes), most) for stream in footprints.values() for sizes, most in caps(stream).values()]
    lanes = _lanes(*max(bounds, key=lambda bound: bound[0][-1] / bound[1]), key)
    starts, stops, cuts = lanes[:-1], lanes[1:], [lanes[:1]]
    while len(starts):
        reach = stops  # no batch gets further than it would without padding
        for sums, most in bounds:
            reach = np.minimum(reach, sums.searchsorted(sums.take(starts) + most, "right") - 1)
        lengths = reach - starts
        starts = starts + count_fitting(footprints, Ragged.from_lengths(ranges(starts, lengths), lengths), max_tokens)
        cuts.append(starts)
        unfinished = starts < stops
        starts, stops = starts[unfinished], stops[unfinished]
    return np.sort(np.concatenate(cuts))


def _lanes(sums: Array, most: int, key: np.uint64) -> Array:
    """Return the offsets of lanes of equal cost. They start at random, so that the cuts move from epoch to epoch."""
    total, count = int(sums[-1]), len(sums) - 1
    if total < _FEW_BATCHES * most:
        return np.array([0, count])
    step = min(total, _LANE_BATCHES * most)
    first = int(draw_below(hash_with(np.arange(1), key), step)[0])
    return np.unique(np.concatenate([[0, count], sums.searchsorted(np.arange(first, total, step))]))

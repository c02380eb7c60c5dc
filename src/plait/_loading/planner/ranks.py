"""Deal a plan's batches to ranks, so that all make the same number of steps.

Ranks take turns, and every step takes the next stretch of the plan's records. So one number, the records delivered,
says how far an epoch has come. What is dealt from there on depends on that number and the world size alone.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from plait._core.ragged import Array, Ragged, ranges


@dataclass(frozen=True)
class Share:
    """One rank's batches. If `filler`, the rank has no record left for the last step, and no batch here for it."""

    batches: Ragged
    filler: bool
    delivered: Array  # after each step, by all ranks together


def count_steps(batches: int, world_size: int, *, drop_last: bool) -> int:
    return batches // world_size if drop_last else -(-batches // world_size)


def deal(plan: Ragged, delivered: int, rank: int, world_size: int, *, drop_last: bool) -> Share:
    """What is left for `rank` once the plan's first `delivered` records are gone."""
    bounds = np.append(delivered, plan.offsets[plan.offsets > delivered])
    steps = count_steps(len(bounds) - 1, world_size, drop_last=drop_last)
    if not drop_last and (len(bounds) - 1) % world_size:
        bounds = _even_out(bounds, steps, world_size)
    bounds = bounds[: steps * world_size + 1]
    starts, lengths = bounds[:-1][rank::world_size], np.diff(bounds)[rank::world_size]
    filler = bool(steps and not lengths[-1])
    starts, lengths = starts[: steps - filler], lengths[: steps - filler]
    batches = Ragged.from_lengths(plan.values[ranges(starts, lengths)], lengths)
    return Share(batches, filler, bounds[world_size::world_size])


def _even_out(bounds: Array, steps: int, world_size: int) -> Array:
    """Split batches, as late as possible, until there is one for every rank at every step."""
    first, end = bounds[0], bounds[-1]
    step = np.arange(steps + 1)
    whole = bounds[np.minimum(step * world_size, len(bounds) - 1)]
    # A step holds records back if later ones would lack one a rank, but keeps one a rank for itself.
    stops = np.minimum(whole, end - (steps - step) * world_size)
    stops = np.minimum(np.maximum(stops, first + step * world_size), end)
    tail = int(np.flatnonzero(np.append(stops[1:-1] != whole[1:-1], True))[0])
    inside = bounds[(bounds > stops[tail]) & (bounds < stops[tail + 1])]
    last = split_batches(np.concatenate([[stops[tail]], inside, [stops[tail + 1]]]), world_size)
    singles = stops[tail + 1] + np.arange(1, (steps - tail - 1) * world_size + 1)
    return np.concatenate([bounds[: tail * world_size + 1], last, np.minimum(singles, end)])


def split_batches(bounds: Array, count: int) -> Array:
    """The ends of `count` pieces of these batches, as even as can be. If records run out, the last are empty."""
    sizes = np.diff(bounds)
    pieces = np.ones_like(sizes)
    for _ in range(min(count, int(sizes.sum())) - len(sizes)):
        pieces[(sizes / pieces).argmax()] += 1
    ends = bounds[:-1].repeat(pieces) + ranges(1, pieces) * sizes.repeat(pieces) // pieces.repeat(pieces)
    return np.append(ends, np.full(count - len(ends), bounds[-1]))

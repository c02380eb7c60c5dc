"""Dealing a plan's batches to ranks, so that all make the same number of steps.

Ranks take turns, and every step takes the plan's next rows. So one number, the rows delivered, says how far an epoch
has come. What is dealt from there on depends only on that number and the world size.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from plait._core.ragged import Array, Ragged, offsets_of, owners, ranges


@dataclass(frozen=True)
class Share:
    """One rank's batches. If `filler`, the rank has no record left for the last step, and no batch here for it."""

    batches: Ragged
    filler: bool
    delivered: Array  # after each step, by all ranks together


def count_steps(batches: int, world_size: int, *, drop_last: bool) -> int:
    return batches // world_size if drop_last else -(-batches // world_size)


def deal(plan: Ragged, delivered: int, rank: int, world_size: int, *, drop_last: bool) -> Share:
    """Return what is left for `rank` once the plan's first `delivered` rows are gone."""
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
    """Split these batches into `count` pieces, as even as can be, and return their ends. The last may be empty."""
    sizes = np.diff(bounds)
    pieces = np.ones_like(sizes)
    for _ in range(min(count, int(sizes.sum())) - len(sizes)):
        pieces[(sizes / pieces).argmax()] += 1
    ends = bounds[:-1].repeat(pieces) + ranges(1, pieces) * sizes.repeat(pieces) // pieces.repeat(pieces)
    return np.append(ends, np.full(count - len(ends), bounds[-1]))


Position = tuple[int, ...]
"""For each plan, the rows that all ranks together have delivered."""


@dataclass(frozen=True)
class Steps:
    """One rank's steps through one plan, or through several that take turns. All ranks follow the same plan at a step.

    Attributes:
        batches: The rows of all steps but the fillers.
        fillers: For each step that is a filler, the row that it is made from.
        plans, delivered: For each step, the number of its plan, and that plan's position after it.
    """

    start: Position
    batches: Ragged
    fillers: dict[int, int]
    plans: Array
    delivered: Array

    @classmethod
    def of(cls, shares: Sequence[Share], start: Position, order: Array, filler_rows: Sequence[int]) -> Steps:
        """Put the shares' steps, numbered end to end, into this `order`."""
        counts = np.array([len(share.delivered) for share in shares])
        is_filler = np.zeros(len(order), np.bool_)
        is_filler[counts.cumsum()[[share.filler for share in shares]] - 1] = True
        batches = shares[0].batches
        if len(shares) > 1:
            batches = Ragged.concatenate([share.batches for share in shares])
            batches = batches.take(offsets_of(~is_filler)[order[~is_filler[order]]])
        delivered = np.concatenate([share.delivered for share in shares])
        plans = owners(counts)[order]
        fillers = {step: filler_rows[plans[step]] for step in is_filler[order].nonzero()[0].tolist()}
        return cls(start, batches, fillers, plans, delivered[order])

    def __len__(self) -> int:
        return len(self.plans)

    def position_after(self, steps: int) -> Position:
        taken = slice(max(steps - 1, 0) if len(self.start) == 1 else 0, steps)  # with one plan, the last step tells
        position = np.array(self.start)
        np.maximum.at(position, self.plans[taken], self.delivered[taken])
        return tuple(position.tolist())

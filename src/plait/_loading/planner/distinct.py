"""Keep records that share a key, such as a query or a positive, out of one batch."""

from __future__ import annotations

from itertools import pairwise

import numpy as np

from plait._core.orders import sorting_order
from plait._core.ragged import Ragged, offsets_of


def shared_keys(keys: Ragged) -> Ragged:
    """Keep the keys that occur more than once, and renumber them from 0."""
    _, numbers, counts = np.unique(keys.flat, return_inverse=True, return_counts=True)
    recurs = counts > 1
    kept = recurs[numbers]
    return Ragged((recurs.cumsum() - 1)[numbers[kept]], offsets_of(kept)[keys.offsets - keys.offsets[0]])


def separate(batches: Ragged, shared: Ragged) -> Ragged:
    """Refill the batches in order, each to its old size, passing a record on until it is beyond all that share a key.

    Records that are passed beyond the last batch make further ones. Each choice depends on the one before, so this is
    the planner's one loop over records; it takes time in proportion to their number however the keys are spread.
    """
    keys = shared.take(batches.values)
    if not len(keys.values):
        return batches
    numbers, room = keys.values.tolist(), batches.lengths.tolist()
    full_size = max(room)
    barred_before = [0] * (int(keys.values.max()) + 1)
    first_open, chosen = 0, []
    for start, stop in pairwise(keys.offsets.tolist()):
        batch, own = first_open, numbers[start:stop]
        for number in own:
            if barred_before[number] > batch:
                batch = barred_before[number]
        while batch < len(room) and not room[batch]:
            batch += 1
        if batch == len(room):
            room.append(full_size)
        if not own:
            first_open = batch
        for number in own:
            barred_before[number] = batch + 1
        room[batch] -= 1
        chosen.append(batch)
        if batch == first_open and not room[batch]:
            first_open += 1
    batch_of = np.array(chosen)
    return Ragged.from_lengths(batches.values[sorting_order(batch_of)], np.bincount(batch_of))

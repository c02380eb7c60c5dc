"""The batches of a mix, whose rows come in an order that keeps its datasets' proportions."""

from __future__ import annotations

import numpy as np

from plait._core.orders import jittered, strides
from plait._core.ragged import Array, Ragged
from plait._loading.planner.cost import Footprints
from plait._loading.planner.planner import POOL, Settings, count_off, evened, fill, largest_first

_ALIKE = 4  # neighbouring batches, which hold about the same datasets and so may change places


def plan_mixed(
    count: int,
    footprints: Footprints,
    settings: Settings,
    epoch: int,
    *,
    shared: Ragged | None,
    copies: Array | None,
    is_one_dataset: bool,
) -> Ragged:
    """As `plan_epoch`. `copies` says of each row how often it came before in this epoch."""
    if not count:
        return Ragged.from_lengths(np.arange(0), [])
    if settings.max_tokens is None:
        batches = count_off(np.arange(count), footprints, settings, epoch, shared, copies)
    else:
        pools = np.array_split(np.arange(count), -(-count // POOL))
        batches = Ragged.concatenate(
            [part for pool in pools for part in fill(pool, footprints, settings, epoch, shared, copies)]
        )
    if settings.group_by_length and len(batches):
        # Sorting by length has sorted the datasets too. Strides through that order bring their proportions back.
        order = strides(np.arange(len(batches)), len(batches), settings.key(epoch, "strides"))
        order = jittered(len(batches), _ALIKE, settings.key(epoch, "batches"))[order]
        batches = batches.take(evened(order, batches, footprints, settings) if is_one_dataset else order)
    if settings.largest_first and len(batches):
        batches = batches.take(largest_first(batches, footprints))
    return batches

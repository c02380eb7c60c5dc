"""One epoch's plan: all its batches in one order, whatever the number of ranks."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from plait._core.orders import jittered, random_order, sorting_order, strides
from plait._core.ragged import Array, Ragged, ranges
from plait._core.randomness import salt
from plait._loading.planner.cost import Footprints, batch_costs, count_fitting, in_several_rows, select
from plait._loading.planner.cut import cut
from plait._loading.planner.distinct import separate
from plait._loading.planner.order import length_order
from plait._loading.planner.pack import can_pack, pack, pack_in_rows

POOL = 2**18  # records that are grouped together: more would save little padding, and would not fit the CPU's cache
_RUN = 16  # so many neighbouring rows go to one pool, because their lengths share a cache line
_SWEEP = 64  # batches that `evened` sorts by cost at a time


@dataclass(frozen=True, kw_only=True)
class Settings:
    """All that a plan depends on besides the data and the epoch. One of `batch_size` and `max_tokens` is set."""

    batch_size: int | None = None
    max_tokens: int | None = None
    shuffle: bool = True
    seed: int = 0
    drop_last: bool = False
    group_by_length: bool = False
    largest_first: bool = False
    count: str = "padded"
    together: str | None = None

    @property
    def needs_lengths(self) -> bool:
        return self.max_tokens is not None or self.group_by_length or self.largest_first

    def key(self, epoch: int, *purpose: object) -> np.uint64:
        """Return the random key for one choice in a plan. Without `shuffle`, it is the same in every epoch."""
        return salt("plan", self.seed, epoch, *purpose) if self.shuffle else salt("plan", *purpose)


def plan_epoch(
    count: int, footprints: Footprints, settings: Settings, epoch: int, shared: Ragged | None = None
) -> Ragged:
    """Return the batches, as lists of indices below `count`. Rows with a key in common in `shared` are kept apart.

    The footprints may be left out unless `settings.needs_lengths`, and must have passed `check_limits`.
    """
    if settings.max_tokens is not None:
        pools = _pools(count, settings, epoch)
        batches = Ragged.concatenate(
            [part for pool in pools for part in batches_within_budget(pool, footprints, settings, epoch, shared)]
        )
    else:
        order = random_order(count, settings.key(epoch, "records")) if settings.shuffle else np.arange(count)
        batches = batches_of_size(order, footprints, settings, epoch, shared)
    if settings.shuffle and (settings.group_by_length or settings.max_tokens):
        order = random_order(len(batches), settings.key(epoch, "batches"))
        batches = batches.take(evened(order, batches, footprints, settings))
    if settings.largest_first and len(batches):
        batches = batches.take(largest_first(batches, footprints))
    return batches


def _pools(count: int, settings: Settings, epoch: int) -> Iterator[Array]:
    """Divide the rows into equal pools. If the settings shuffle, each is a fair sample in random order."""
    starts = np.arange(0, count, _RUN)
    if settings.shuffle:
        starts = starts[random_order(len(starts), settings.key(epoch, "pools"))]
    for number, part in enumerate(np.array_split(starts, -(-count // POOL))):
        pool = ranges(part, np.minimum(count - part, _RUN))
        yield pool[random_order(len(pool), settings.key(epoch, "pool", number))] if settings.shuffle else pool


def batches_within_budget(
    pool: Array,
    footprints: Footprints,
    settings: Settings,
    epoch: int,
    shared: Ragged | None,
    copies: Array | None = None,
) -> Iterator[Ragged]:
    """Yield batches of all the rows in a pool. `shared` is as for `plan_epoch`, and `copies` as for `plan_mixed`."""
    max_tokens = settings.max_tokens or 0
    while len(pool):
        own = select(footprints, pool)
        by_rows = settings.group_by_length and bool(in_several_rows(own))
        if by_rows:
            batches = pack_in_rows(own, settings.key(epoch, "rows"))
        elif settings.group_by_length and can_pack(own):
            batches = pack(own, max_tokens)
        else:
            order = _by_length(pool, own, settings, epoch, copies) if settings.group_by_length else np.arange(len(pool))
            batches = Ragged(order, cut(select(own, order), max_tokens, settings.key(epoch, "lanes")))
        batches = Ragged(pool[batches.values], batches.offsets)
        if shared is not None:
            batches = separate(batches, shared)
        elif not by_rows:
            yield batches
            return
        # Another stream, or records that changed places, may put a batch over a bound. The excess goes round again.
        kept = np.maximum(count_fitting(footprints, batches, max_tokens), 1)  # `inspect` plans rows that do not fit
        yield Ragged.from_lengths(batches.values[ranges(batches.starts, kept)], kept)
        pool = batches.values[ranges(batches.starts + kept, batches.lengths - kept)]


def batches_of_size(
    order: Array,
    footprints: Footprints,
    settings: Settings,
    epoch: int,
    shared: Ragged | None,
    copies: Array | None = None,
) -> Ragged:
    """Cut `order` into batches of `batch_size`. It may be rearranged."""
    count = len(order)
    size = settings.batch_size or count
    if settings.group_by_length:
        whole = count - count % size  # the short batch is left as drawn, or drop_last would always drop the shortest
        step = size * max(POOL // size, 1)
        for start in range(0, whole, step):
            pool = order[start : min(start + step, whole)]
            pool[:] = pool[_by_length(pool, select(footprints, pool), settings, epoch, copies)]
    batches = Ragged(order, np.append(np.arange(0, count, size), count))
    if shared is not None:
        batches = separate(batches, shared)
    return batches.take(np.flatnonzero(batches.lengths == size)) if settings.drop_last else batches


def _by_length(pool: Array, own: Footprints, settings: Settings, epoch: int, copies: Array | None) -> Array:
    """Sort a pool by length. In a mix all first copies come before the second ones, or copies would fill a batch."""
    order = length_order(own, settings.key(epoch, "curve"))
    return order if copies is None else order[sorting_order(copies[pool[order]])]


def evened(order: Array, batches: Ragged, footprints: Footprints, settings: Settings) -> Array:
    """Change an order of batches slightly, so that neighbours cost about the same: ranks take them at one step."""
    if settings.max_tokens is not None or not len(order):
        return order
    costs, sweep = batch_costs(footprints, batches)[order], np.arange(len(order)) // _SWEEP
    top = costs.max()
    return order[sorting_order(sweep * (top + 1) + np.where(sweep % 2, costs, top - costs))]  # down, then up again


def largest_first(batches: Ragged, footprints: Footprints) -> Array:
    """Put first the batch with the most tokens, then the one with the longest row, which attention needs most for."""
    longest = np.maximum.reduce([stream.longest for stream in footprints.values()]).take(batches.values)
    widest = batches.offsets.searchsorted(longest.argmax(), "right") - 1
    front = list(dict.fromkeys([int(batch_costs(footprints, batches).argmax()), int(widest)]))
    return np.concatenate([front, np.delete(np.arange(len(batches)), front)])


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
    """Do as `plan_epoch` for a mix, whose rows come in an order that keeps its datasets' proportions.

    `copies` says of each row how often it came before in this epoch.
    """
    if not count:
        return Ragged.from_lengths(np.arange(0), [])
    if settings.max_tokens is None:
        batches = batches_of_size(np.arange(count), footprints, settings, epoch, shared, copies)
    else:
        pools = np.array_split(np.arange(count), -(-count // POOL))
        batches = Ragged.concatenate(
            [
                part
                for pool in pools
                for part in batches_within_budget(pool, footprints, settings, epoch, shared, copies)
            ]
        )
    if settings.group_by_length and len(batches):
        # Sorting by length has sorted the datasets too. Strides through that order bring their proportions back.
        order = strides(np.arange(len(batches)), len(batches), settings.key(epoch, "strides"))
        order = jittered(len(batches), _ALIKE, settings.key(epoch, "batches"))[order]
        batches = batches.take(evened(order, batches, footprints, settings) if is_one_dataset else order)
    if settings.largest_first and len(batches):
        batches = batches.take(largest_first(batches, footprints))
    return batches

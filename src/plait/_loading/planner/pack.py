"""Fill packed batches to the brim.

Batches are opened in waves, each for a part of what is left. A batch starts from one of the longest records, takes
others as they come, and fills the room that is left by best fit. So batches mix long and short records, as
random ones do.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from plait._core.footprint import Footprint
from plait._core.orders import random_order, sorting_order
from plait._core.ragged import Array, Ragged, offsets_of, owners, ranges
from plait._loading.planner.cost import Footprints, caps, in_several_rows, least_costs

_WAVE_SHARE = 3  # a wave takes a third of what is left, and so has twice as much again to choose from
_TRADES = 3
_FREE = -1


def can_pack(footprints: Footprints) -> bool:
    """Say whether some stream is packed, and a row costs the same whichever rows it is batched with."""
    streams = footprints.values()
    return any(stream.packed for stream in streams) and all(stream.packed or stream.width for stream in streams)


def pack(footprints: Footprints, max_tokens: int) -> Ragged:
    """Make batches of all the rows, which come in random order. Every row must fit alone."""
    sizes, capacity = _bounds(footprints, max_tokens)
    batch_of = np.full(sizes.shape[1], _FREE)
    free, opened = sorting_order(sizes[0]), 0
    while len(free):
        count = int(sizes[0].take(free).sum()) // (_WAVE_SHARE * max(int(capacity[0]), 1))
        wave = _Wave(sizes, capacity, free, min(max(count, 1), len(free)))
        wave.fill()
        placed = np.flatnonzero(wave.batch_of != _FREE)
        batch_of[placed] = wave.batch_of[placed] + opened
        free, opened = wave.free, opened + wave.count
    return Ragged.from_lengths(sorting_order(batch_of), np.bincount(batch_of))


def pack_in_rows(footprints: Footprints, key: np.uint64) -> Ragged:
    """Fill single rows of the fullest stream that has several, and make batches of those. Other bounds may not hold."""

    def batches_needed(stream: Footprint) -> float:
        return int(stream.tokens.sum(dtype=np.int64)) / ((stream.width or 1) * stream.packed_rows)

    stream = max(in_several_rows(footprints), key=batches_needed)
    rows = pack({"": replace(stream, max_rows=None, packed_rows=1)}, stream.width or 0)
    # They come with the longest records first. The last has what was left, and goes to the batch that is short anyway.
    rows = rows.take(np.append(random_order(len(rows) - 1, key), len(rows) - 1))
    return Ragged(rows.values, np.append(rows.starts[:: stream.packed_rows], len(rows.values)))


def _bounds(footprints: Footprints, max_tokens: int) -> tuple[Array, Array]:
    """Return what each row takes of every bound, as [bounds, rows], and the bounds. The tightest comes first."""
    bounds = [bound for stream in footprints.values() for bound in caps(stream).values()]
    growing = {name: stream for name, stream in footprints.items() if not (stream.packed and stream.width)}
    if growing:
        budget = max_tokens - sum(stream.width or 0 for stream in footprints.values() if stream.packed)
        multiples = [stream.multiple or 1 for stream in growing.values() if stream.packed]
        rounding = budget % multiples[0] if len(multiples) == len(growing) == 1 else sum(multiples) - len(multiples)
        bounds.append((least_costs(growing), budget - rounding))
    bounds.sort(key=lambda bound: -int(bound[0].sum(dtype=np.int64)) / max(bound[1], 1))
    return np.array([sizes for sizes, _ in bounds], np.int64), np.array([most for _, most in bounds])


class _Wave:
    """Batches that are filled side by side. `free` lists the records in no batch yet, shortest first."""

    def __init__(self, sizes: Array, capacity: Array, free: Array, count: int) -> None:
        self.sizes, self.count, self.free = sizes, count, free[:-count]
        self.batch_of = np.full(sizes.shape[1], _FREE, np.int32)
        self.batch_of[free[-count:]] = np.arange(count)
        self.room = capacity[:, None] - sizes[:, free[-count:]]

    def fill(self) -> None:
        records, batches = self._pour()
        self._top_up()
        starts = np.flatnonzero(np.diff(batches, prepend=-1))
        lengths = np.diff(starts, append=len(batches))
        for nth in range(_TRADES):
            indices = starts[lengths > nth] + nth
            self._trade(batches[indices], records[indices])

    def _pour(self) -> tuple[Array, Array]:
        """Lay the free rows end to end beside the batches' rooms. Each room takes the rows wholly within it."""
        queue = np.sort(self.free.astype(np.int32))
        ends, rooms = offsets_of(self.sizes[0].take(queue)), offsets_of(np.maximum(self.room[0], 0))
        starts = np.minimum(ends.searchsorted(rooms[:-1]), len(queue))
        stops = np.minimum(ends.searchsorted(rooms[1:], "right") - 1, np.append(starts[1:], len(queue)))
        for sizes, room in zip(self.sizes, self.room, strict=True):
            sums = offsets_of(sizes.take(queue[: max(starts[-1], stops[-1])]))
            stops = np.minimum(stops, sums.searchsorted(sums[starts] + room, "right") - 1)
        lengths = np.maximum(stops - starts, 0)
        poured = Ragged.from_lengths(queue[ranges(starts, lengths)], lengths)
        for sizes, room in zip(self.sizes, self.room, strict=True):
            room -= Ragged(sizes.take(poured.values), poured.offsets).reduce(np.add)
        batches = owners(lengths)
        self.batch_of[poured.values] = batches
        self.free = self.free[self.batch_of.take(self.free) == _FREE]
        return poured.values, batches

    def _top_up(self) -> None:
        batches = np.arange(self.count)
        while len(batches):
            chosen, indices = self._best_fits(self.room[:, batches])
            batches = batches[chosen]
            self._assign(batches, indices)

    def _trade(self, batches: Array, records: Array) -> None:
        """Give each record back for a longer one that leaves its batch less room."""
        has_room = self.room[0, batches] > 0
        batches, records = batches[has_room], records[has_room]
        chosen, indices = self._best_fits(self.room[:, batches] + self.sizes[:, records])
        gains = self.sizes[0, self.free[indices]] > self.sizes[0, records[chosen]]
        batches, records = batches[chosen[gains]], records[chosen[gains]]
        if not len(batches):
            return
        self._assign(batches, indices[gains])
        self.room[:, batches] += self.sizes[:, records]
        self.batch_of[records] = _FREE
        records = records[sorting_order(self.sizes[0, records])]
        self.free = np.insert(self.free, self.sizes[0].take(self.free).searchsorted(self.sizes[0, records]), records)

    def _best_fits(self, room: Array) -> tuple[Array, Array]:
        """Return the rooms that some free row fits, and for each the index in `free` of the longest, no two alike."""
        rooms = sorting_order(np.maximum(room[0], 0))
        indices = self.sizes[0].take(self.free).searchsorted(room[0, rooms], "right") - 1
        turn = np.arange(len(rooms))
        # Rivals for a record move on to shorter ones.
        indices = np.minimum.accumulate((indices - turn)[::-1])[::-1] + turn
        rooms, indices = rooms[indices >= 0], indices[indices >= 0]
        fits = (self.sizes[:, self.free[indices]] <= room[:, rooms]).all(axis=0)
        return rooms[fits], indices[fits]

    def _assign(self, batches: Array, indices: Array) -> None:
        records = self.free[indices]
        self.batch_of[records] = batches
        self.room[:, batches] -= self.sizes[:, records]
        self.free = np.delete(self.free, indices)

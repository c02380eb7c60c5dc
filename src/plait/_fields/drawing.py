"""Which of a group's stored members each record gets in an epoch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from plait._core.columns import RECORD_KEYS, Columns
from plait._core.epochs import Epoch, epoch_salt
from plait._core.hashing import mix
from plait._core.ragged import Array, Ragged, extents, ranges, side_by_side
from plait._fields.take import Take


class Drawn(NamedTuple):
    """The members of some records: each record's bounds and count, and each member's stored row, Take and key."""

    offsets: Array
    sizes: Array
    rows: Array
    roles: Array
    keys: Array

    def between(self, start: int, stop: int) -> Drawn:
        offsets = self.offsets[start : stop + 1]
        members = slice(offsets[0], offsets[-1])
        return Drawn(offsets, self.sizes[start:stop], self.rows[members], self.roles[members], self.keys[members])


class Candidates:
    """All members that a group stores: record by record, Take by Take, in the file's order.

    Two records with 1 + 2 and 1 + 0 members have the `offsets` [0, 1, 3, 4, 4]. If any Take sorts, `order` has, for
    each rank in a list, the place in that list of the member that ranks there. `records` are stored rows.
    """

    def __init__(self, path: str, takes: Sequence[Take]) -> None:
        self._path, self._takes = path, takes
        self.offsets, self.order = f"{path}.offsets", f"{path}.order"
        self.is_sorted = any(take.sort for take in takes)

    def of_role(self, columns: Columns, records: Array, role: int) -> tuple[Array, Array]:
        """Where each record's members of one Take start, and how many there are."""
        return extents(columns[self.offsets], records * len(self._takes) + role)

    def of_records(self, columns: Columns, records: Array) -> tuple[Array, Array]:
        """Where each record's members start, and how many there are over all Takes."""
        starts = columns[self.offsets].take(records * len(self._takes))
        return starts, columns[self.offsets].take((records + 1) * len(self._takes)) - starts

    def available(self, columns: Columns, records: Array, role: int) -> Array:
        """How many members one Take can choose from."""
        return self._takes[role]._available(self.of_role(columns, records, role)[1])

    def sizes(self, columns: Columns, records: Array) -> Array:
        """How many members each record gets, which is the same in every epoch."""
        return np.sum([take._sizes(self.available(columns, records, role)) for role, take in enumerate(self._takes)], 0)

    def draw(self, columns: Columns, records: Array, epoch: Epoch, seed: int) -> tuple[Ragged, Array]:
        """The stored rows of each record's members in this epoch, and their roles."""
        picks = [self._draw(columns, records, role, epoch, seed) for role in range(len(self._takes))]
        return side_by_side(picks, len(records), np.int64)

    def one_or_all(self, columns: Columns, records: Array, only: Array) -> tuple[Ragged, Array]:
        """As `draw`, in inference: each record's member at the place `only`, or for -1 all of them."""
        starts, counts = self.of_records(columns, records)
        counts = np.where(only < 0, counts, 1)
        rows = ranges(starts + np.maximum(only, 0), counts)
        roles = (columns[self.offsets].searchsorted(rows, "right") - 1) % len(self._takes)
        return Ragged.from_lengths(rows, counts), roles

    def drawable(self, columns: Columns, records: Array, role: int) -> Ragged:
        """The stored rows that some epoch may give each record from one Take."""
        take = self._takes[role]
        if not take._varies:
            return self._draw(columns, records, role, 0, 0)
        starts, counts = self.of_role(columns, records, role)
        available = take._available(counts)
        return self._at_ranks(columns, starts, Ragged.from_lengths(ranges(take._first_rank, available), available))

    def places(self, columns: Columns, records: Array, drawn: Drawn) -> Array:
        """Each member's place in its Take's list."""
        return drawn.rows - columns[self.offsets][records.repeat(drawn.sizes) * len(self._takes) + drawn.roles]

    def _draw(self, columns: Columns, records: Array, role: int, epoch: Epoch, seed: int) -> Ragged:
        take = self._takes[role]
        starts, counts = self.of_role(columns, records, role)
        available = take._available(counts)
        ranks = take._first(available, epoch + seed % (1 << 31))
        if take.pick == "random":
            keys = mix(columns[RECORD_KEYS][records], epoch_salt(seed, epoch, self._path, role))
            ranks = take._at_random(ranks, available, keys)
        ranks = take._in_order(ranks)
        return self._at_ranks(columns, starts, Ragged(ranks.values + take._first_rank, ranks.offsets))

    def _at_ranks(self, columns: Columns, starts: Array, ranks: Ragged) -> Ragged:
        starts = starts.repeat(ranks.lengths)
        places = columns[self.order][starts + ranks.values] if self.is_sorted else ranks.values
        return Ragged(starts + places, ranks.offsets)

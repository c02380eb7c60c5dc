"""Which of a group's stored members each record gets in an epoch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from plait._core.arrays import RECORD_KEYS, Arrays, ragged_arrays, ragged_in
from plait._core.ragged import Array, Ragged, owners, ranges, side_by_side, starts_and_lengths
from plait._core.randomness import Epoch, epoch_salt, hash_with
from plait._encoding.fields.take import Take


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

    With several Takes, `left_out` has for each list the ranks that are never drawn. Older stores lack it.
    """

    def __init__(self, path: str, takes: Sequence[Take]) -> None:
        self._path, self.takes = path, takes
        self.offsets, self.order, self.left_out = f"{path}.offsets", f"{path}.order", f"{path}.left_out"
        self.is_sorted = any(take.sort for take in takes)

    def leave_out(self, columns: Arrays, members: Array) -> dict[str, Array]:
        """The columns that keep the members with these stored rows, which are in order, out of every draw."""
        offsets = columns[self.offsets]
        starts = offsets[offsets.searchsorted(members, "right") - 1]
        if self.is_sorted:
            at_each_rank = offsets[:-1].repeat(np.diff(offsets)) + columns[self.order]
            members = np.isin(at_each_rank, members).nonzero()[0]
        return ragged_arrays(self.left_out, Ragged((members - starts).astype(np.int32), members.searchsorted(offsets)))

    def completed(self, columns: Arrays) -> Arrays:
        """With `left_out`, so that an older store can be joined to one that has it."""
        if self.left_out in columns or len(self.takes) == 1:
            return columns
        nothing = Ragged(np.zeros(0, np.int32), np.zeros(len(columns[self.offsets]), np.int64))
        return {**columns, **ragged_arrays(self.left_out, nothing)}

    def of_role(self, columns: Arrays, records: Array, role: int) -> tuple[Array, Array]:
        """Where each record's members of one Take start, and how many there are."""
        return starts_and_lengths(columns[self.offsets], records * len(self.takes) + role)

    def of_records(self, columns: Arrays, records: Array) -> tuple[Array, Array]:
        """Where each record's members start, and how many there are over all Takes."""
        starts = columns[self.offsets].take(records * len(self.takes))
        return starts, columns[self.offsets].take((records + 1) * len(self.takes)) - starts

    def available(self, columns: Arrays, records: Array, role: int) -> Array:
        """How many members one Take can choose from."""
        counts = self.of_role(columns, records, role)[1]
        if (left_out := self._left_out(columns, records, role)) is not None:
            counts = counts - left_out.lengths
        return self.takes[role]._available(counts)

    def sizes(self, columns: Arrays, records: Array) -> Array:
        """How many members each record gets, which is the same in every epoch."""
        return np.sum([take._sizes(self.available(columns, records, role)) for role, take in enumerate(self.takes)], 0)

    def draw(self, columns: Arrays, records: Array, epoch: Epoch, seed: int) -> tuple[Ragged, Array]:
        """The stored rows of each record's members in this epoch, and their roles."""
        picks = [self._draw(columns, records, role, epoch, seed) for role in range(len(self.takes))]
        return side_by_side(picks, len(records), np.int64)

    def one_or_all(self, columns: Arrays, records: Array, only: Array) -> tuple[Ragged, Array]:
        """As `draw`, in inference: each record's member at the place `only`, or for -1 all of them."""
        starts, counts = self.of_records(columns, records)
        counts = np.where(only < 0, counts, 1)
        rows = ranges(starts + np.maximum(only, 0), counts)
        roles = (columns[self.offsets].searchsorted(rows, "right") - 1) % len(self.takes)
        return Ragged.from_lengths(rows, counts), roles

    def drawable(self, columns: Arrays, records: Array, role: int) -> Ragged:
        """The stored rows that some epoch may give each record from one Take."""
        take = self.takes[role]
        if not take._varies:
            return self._draw(columns, records, role, 0, 0)
        available = self.available(columns, records, role)
        ranks = Ragged.from_lengths(ranges(take._first_rank, available), available)
        return self._at_ranks(columns, records, role, ranks)

    def places(self, columns: Arrays, records: Array, drawn: Drawn) -> Array:
        """Each member's place in its Take's list."""
        return drawn.rows - columns[self.offsets][records.repeat(drawn.sizes) * len(self.takes) + drawn.roles]

    def _draw(self, columns: Arrays, records: Array, role: int, epoch: Epoch, seed: int) -> Ragged:
        take, available = self.takes[role], self.available(columns, records, role)
        ranks = take._first(available, epoch + seed % (1 << 31))
        if take.pick == "random":
            keys = hash_with(columns[RECORD_KEYS][records], epoch_salt(seed, epoch, self._path, role))
            ranks = take._at_random(ranks, available, keys)
        ranks = take._in_order(ranks)
        return self._at_ranks(columns, records, role, Ragged(ranks.values + take._first_rank, ranks.offsets))

    def _left_out(self, columns: Arrays, records: Array, role: int) -> Ragged | None:
        """None if the store leaves out nothing, as most do."""
        if self.left_out not in columns or not len(columns[self.left_out]):
            return None
        return ragged_in(columns, self.left_out).take(records * len(self.takes) + role)

    def _at_ranks(self, columns: Arrays, records: Array, role: int, ranks: Ragged) -> Ragged:
        if (left_out := self._left_out(columns, records, role)) is not None:
            ranks = _past(left_out, ranks)
        starts = self.of_role(columns, records, role)[0].repeat(ranks.lengths)
        places = columns[self.order][starts + ranks.values] if self.is_sorted else ranks.values
        return Ragged(starts + places, ranks.offsets)


def _past(left_out: Ragged, ranks: Ragged) -> Ragged:
    """From ranks among the members that are drawn to ranks among all: with 1 left out, [0, 1, 2] gives [0, 2, 3]."""
    drawn_before = left_out.values - ranges(0, left_out.lengths)
    record = owners(ranks.lengths)
    # With the record in the upper bits, one search serves all records.
    passed = (owners(left_out.lengths) << 32 | drawn_before).searchsorted(record << 32 | ranks.values, "right")
    return Ragged(ranks.values + passed - left_out.starts[record], ranks.offsets)

"""All the members that a group stores, and which of them each record gets in an epoch."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from plait._core.arrays import RECORD_KEYS, Arrays, ragged_arrays, ragged_in
from plait._core.footprint import Footprint
from plait._core.ragged import Array, Ragged, offsets_of, owners, ranges, side_by_side, starts_and_lengths
from plait._core.randomness import Epoch, epoch_salt, hash_with
from plait._encoding.fields.groups.take import Picker
from plait._encoding.fields.node import Node


class DrawnMembers(NamedTuple):
    """The members that some records get: each record's bounds and count, and each member's stored row, role and key."""

    offsets: Array
    sizes: Array
    rows: Array
    roles: Array
    keys: Array

    def between(self, start: int, stop: int) -> DrawnMembers:
        offsets = self.offsets[start : stop + 1]
        members = slice(offsets[0], offsets[-1])
        return DrawnMembers(
            offsets, self.sizes[start:stop], self.rows[members], self.roles[members], self.keys[members]
        )


class Candidates:
    """Finds a group's stored members, which lie record by record, Take by Take, in the file's order.

    A member's *role* is the number of its Take. In every method, `records` are the records' stored rows.

    Attributes:
        offsets: The array of each list's bounds. Two records with 1 + 2 and 1 + 0 members have [0, 1, 3, 4, 4].
        order: If any Take sorts, the array that has, for each rank of a list, the index of the member with that rank.
        left_out: With several Takes, the array of each list's ranks that are never drawn. Older stores lack it.
    """

    def __init__(self, path: str, pickers: Sequence[Picker]) -> None:
        self._path, self.pickers = path, pickers
        self.offsets, self.order, self.left_out = f"{path}.offsets", f"{path}.order", f"{path}.left_out"
        self.is_sorted = any(picker.take.sort for picker in pickers)

    def leave_out(self, arrays: Arrays, members: Array) -> dict[str, Array]:
        """Return the arrays that keep some members out of every draw. `members` are their stored rows, in order."""
        offsets = arrays[self.offsets]
        starts = offsets[offsets.searchsorted(members, "right") - 1]
        if self.is_sorted:
            at_each_rank = offsets[:-1].repeat(np.diff(offsets)) + arrays[self.order]
            members = np.isin(at_each_rank, members).nonzero()[0]
        return ragged_arrays(self.left_out, Ragged((members - starts).astype(np.int32), members.searchsorted(offsets)))

    def completed(self, arrays: Arrays) -> Arrays:
        """Add an empty `left_out` to an older store's arrays, so that they can be joined to a newer one's."""
        if self.left_out in arrays or len(self.pickers) == 1:
            return arrays
        nothing = Ragged(np.zeros(0, np.int32), np.zeros(len(arrays[self.offsets]), np.int64))
        return {**arrays, **ragged_arrays(self.left_out, nothing)}

    def of_role(self, arrays: Arrays, records: Array, role: int) -> tuple[Array, Array]:
        """Return where each record's members of one Take start, and how many there are."""
        return starts_and_lengths(arrays[self.offsets], records * len(self.pickers) + role)

    def of_records(self, arrays: Arrays, records: Array) -> tuple[Array, Array]:
        """Return where each record's members start, and how many there are over all Takes."""
        starts = arrays[self.offsets].take(records * len(self.pickers))
        return starts, arrays[self.offsets].take((records + 1) * len(self.pickers)) - starts

    def available(self, arrays: Arrays, records: Array, role: int) -> Array:
        """Return how many members one Take can choose from."""
        counts = self.of_role(arrays, records, role)[1]
        if (left_out := self._left_out(arrays, records, role)) is not None:
            counts = counts - left_out.lengths
        return self.pickers[role].available(counts)

    def sizes(self, arrays: Arrays, records: Array) -> Array:
        """Return how many members each record gets, which is the same in every epoch."""
        return np.sum([each.sizes(self.available(arrays, records, role)) for role, each in enumerate(self.pickers)], 0)

    def draw(self, arrays: Arrays, records: Array, epoch: Epoch, seed: int) -> tuple[Ragged, Array]:
        """Return the stored rows of each record's members in this epoch, and their roles."""
        picks = [self._draw(arrays, records, role, epoch, seed) for role in range(len(self.pickers))]
        return side_by_side(picks, len(records), np.int64)

    def one_or_all(self, arrays: Arrays, records: Array, only: Array) -> tuple[Ragged, Array]:
        """Do as `draw`, for a group that is spread: give each record its member at index `only`, or for -1 all."""
        starts, counts = self.of_records(arrays, records)
        counts = np.where(only < 0, counts, 1)
        rows = ranges(starts + np.maximum(only, 0), counts)
        roles = (arrays[self.offsets].searchsorted(rows, "right") - 1) % len(self.pickers)
        return Ragged.from_lengths(rows, counts), roles

    def drawable(self, arrays: Arrays, records: Array, role: int) -> Ragged:
        """Return the stored rows that any epoch may give each record from one Take."""
        picker = self.pickers[role]
        if not picker.varies:
            return self._draw(arrays, records, role, 0, 0)
        available = self.available(arrays, records, role)
        ranks = Ragged.from_lengths(ranges(picker.first_rank, available), available)
        return self._at_ranks(arrays, records, role, ranks)

    def indices_in_lists(self, arrays: Arrays, records: Array, drawn: DrawnMembers) -> Array:
        """Return each member's index in the list that its Take reads."""
        return drawn.rows - arrays[self.offsets][records.repeat(drawn.sizes) * len(self.pickers) + drawn.roles]

    def _draw(self, arrays: Arrays, records: Array, role: int, epoch: Epoch, seed: int) -> Ragged:
        picker, keys = self.pickers[role], None
        if picker.take.pick == "random":
            keys = hash_with(arrays[RECORD_KEYS][records], epoch_salt(seed, epoch, self._path, role))
        ranks = picker.pick(self.available(arrays, records, role), epoch + seed % (1 << 31), keys)
        return self._at_ranks(arrays, records, role, ranks)

    def _left_out(self, arrays: Arrays, records: Array, role: int) -> Ragged | None:
        """Return the ranks that are never drawn, or None if the store has none, as most do."""
        if self.left_out not in arrays or not len(arrays[self.left_out]):
            return None
        return ragged_in(arrays, self.left_out).take(records * len(self.pickers) + role)

    def _at_ranks(self, arrays: Arrays, records: Array, role: int, ranks: Ragged) -> Ragged:
        if (left_out := self._left_out(arrays, records, role)) is not None:
            ranks = _ranks_among_all(left_out, ranks)
        starts = self.of_role(arrays, records, role)[0].repeat(ranks.lengths)
        indices = arrays[self.order][starts + ranks.values] if self.is_sorted else ranks.values
        return Ragged(starts + indices, ranks.offsets)


def _ranks_among_all(left_out: Ragged, ranks: Ragged) -> Ragged:
    """Skip the ranks that are left out: with rank 1 left out, the ranks [0, 1, 2] become [0, 2, 3]."""
    drawn_before = left_out.values - ranges(0, left_out.lengths)
    record = owners(ranks.lengths)
    # With the record in the upper bits, one search serves all records.
    passed = (owners(left_out.lengths) << 32 | drawn_before).searchsorted(record << 32 | ranks.values, "right")
    return Ragged(ranks.values + passed - left_out.starts[record], ranks.offsets)


def worst_footprints(
    nodes: Sequence[Node], candidates: Candidates, arrays: Arrays, records: Array
) -> dict[str, Footprint]:
    """Return the most room that a group can take in a batch, whichever members an epoch draws."""
    worst: dict[str, Footprint] = {}
    for role, picker in enumerate(candidates.pickers):
        members = candidates.drawable(arrays, records, role)
        sizes = picker.sizes(candidates.available(arrays, records, role))
        for node in nodes:
            for path, stream in node.footprints(arrays, members.values, None, 0).items():
                longest = Ragged(stream.longest, members.offsets).reduce(np.maximum)
                rows, tokens = (_largest_sum(each, members.lengths, sizes) for each in (stream.rows, stream.tokens))
                if before := worst.get(path):
                    rows, tokens = rows + before.rows, tokens + before.tokens
                    longest = np.maximum(longest, before.longest)
                worst[path] = replace(stream, rows=rows, longest=longest, tokens=tokens)
    return worst


def _largest_sum(values: Array, counts: Array, sizes: Array) -> Array:
    """For each record, sum the `sizes` largest of its `counts` values, starting over if there are too few."""
    # One sort of 64-bit numbers, with the record above and the value's complement below, orders every record's values.
    descending = ~np.sort(owners(counts) << 32 | ~values.astype(np.uint32)).astype(np.uint32)
    picks = offsets_of(counts)[:-1].repeat(sizes) + ranges(0, sizes) % counts.repeat(sizes)
    return Ragged.from_lengths(descending[picks].astype(np.int64), sizes).reduce(np.add)

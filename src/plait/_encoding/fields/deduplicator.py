"""Storing each different row of a field once, within one part of the input."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from plait._core.errors import Fault
from plait._core.notes import Note
from plait._core.ragged import Array, Ragged, offsets_of, ranges, starts_and_lengths


class Deduplicator:
    """Gives each item its stored row: the identities "a", "b", "a" get [0, 1, 0], and later "b" and "c" get [1, 2].

    Attributes:
        keys, cut: Each stored row's hash, and whether it was cut.
        faults, notes: Those of the stored rows that have any. They go to every item with that row.
    """

    def __init__(self) -> None:
        self._seen: dict[Hashable, int] = {}
        self.keys, self.cut = np.zeros(0, np.uint64), np.zeros(0, np.bool_)
        self._window_bounds = np.zeros(1, np.int64)
        self.faults: dict[int, Fault] = {}
        self.notes: dict[int, Sequence[Note]] = {}

    def __len__(self) -> int:
        return len(self.keys)

    def forget(self) -> None:
        """Store the rows that were seen so far again if they recur."""
        self._seen = {}

    def assign(self, identities: Sequence[Hashable] | None, count: int) -> tuple[Array, list[int]]:
        """Return each item's stored row, and the indices of the items that are the first with their identity.

        With no `identities`, each of the `count` items gets a new row.
        """
        first = len(self)
        if identities is None:
            return np.arange(first, first + count, dtype=np.int32), list(range(count))
        seen, refs = self._seen, []
        new: list[int] = []
        for number, identity in enumerate(identities):
            ref = seen.get(identity)
            if ref is None:
                ref = seen[identity] = first + len(new)
                new.append(number)
            refs.append(ref)
        return np.array(refs, np.int32), new

    def extend(self, keys: Array, cut: Array, faults: Mapping[int, Fault], notes: Mapping[int, Sequence[Note]]) -> None:
        """Add what became of the new rows, which count from 0."""
        self.notes |= {len(self) + number: own for number, own in notes.items()}
        self.faults |= {len(self) + number: fault for number, fault in faults.items()}
        self.keys, self.cut = np.concatenate([self.keys, keys]), np.concatenate([self.cut, cut])

    def windows_of(self, refs: Array, new_sizes: Array | Sequence[int]) -> Ragged:
        """Return the stored windows of each of `refs`. `new_sizes` says how many windows each new row has."""
        self._window_bounds = np.append(self._window_bounds, self._window_bounds[-1] + offsets_of(new_sizes)[1:])
        starts, sizes = starts_and_lengths(self._window_bounds, refs)
        return Ragged.from_lengths(ranges(starts, sizes).astype(np.int32), sizes)

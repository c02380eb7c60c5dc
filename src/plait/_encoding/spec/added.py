"""Values that were added to a dataset after it was prepared."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from plait._core.padding import IGNORED
from plait._core.ragged import Array, offsets_of, ranges, starts_and_lengths
from plait._encoding.fields.labels.value import LABEL_NAMES


class AddedName(NamedTuple):
    group: str | None
    name: str

    def __str__(self) -> str:
        return self.name if self.group is None else f"{self.group}.{self.name}"


@dataclass(frozen=True)
class AddedValues:
    """Record `n` has the `values` from `offsets[n]` up to `offsets[n + 1]`.

    That is one value or, in a group, one for each candidate in the file's order. Those that are not `present` are 0.
    """

    values: Array
    present: Array
    offsets: Array

    @classmethod
    def concatenate(cls, pieces: Sequence[AddedValues]) -> AddedValues:
        return cls(
            np.concatenate([piece.values for piece in pieces]),
            np.concatenate([piece.present for piece in pieces]),
            offsets_of(np.concatenate([np.diff(piece.offsets) for piece in pieces])),
        )

    def take(self, records: Array) -> AddedValues:
        starts, counts = starts_and_lengths(self.offsets, records)
        rows = ranges(starts, counts)
        return AddedValues(self.values[rows], self.present[rows], offsets_of(counts))

    def rows_of(self, records: Array, candidates: Array | int = 0) -> Array:
        """Return where the records' values are or, with `candidates`, those of these members of each record."""
        return self.offsets.take(records) + candidates


Added = Mapping[AddedName, AddedValues]


def put(entries: dict[str, Any], name: str, values: Array, *, filler: bool) -> None:
    """Add values to a batch. If they replace an optional `Value`, its mask says that none is missing."""
    is_ignored = filler and name in LABEL_NAMES and values.dtype.kind == "i"
    entries[name] = np.full_like(values, IGNORED) if is_ignored else values
    if f"{name}_mask" in entries:
        entries[f"{name}_mask"] = np.full(len(values), not filler)

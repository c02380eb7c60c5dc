"""What a batch is made of: rows, of which a record has one or several."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from plait._core.arrays import Arrays
from plait._core.ragged import Array, starts_and_lengths
from plait._encoding.fields.group import GroupNode
from plait._encoding.fields.node import Node


@dataclass(frozen=True, slots=True)
class PlanRows:
    """Record 7 in two windows and record 9 in one have the `records` [7, 7, 9] and the `windows` [0, 1, 0].

    Attributes:
        stored: The records' stored rows in the columns.
        windows: None if each record is one row.
        members: Where a group is spread: the place of a row's one member, or -1 for a row with all its record's.
    """

    records: Array
    stored: Array
    windows: Array | None = None
    members: Array | None = None

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, chosen: Array | slice) -> PlanRows:
        windows = None if self.windows is None else self.windows[chosen]
        members = None if self.members is None else self.members[chosen]
        return PlanRows(self.records[chosen], self.stored[chosen], windows, members)

    def of(self, node: Node, columns: Arrays) -> Array:
        """As that field numbers them."""
        if node.row_bounds is None or self.windows is None:
            return self.stored
        return columns[node.row_bounds].take(self.stored) + self.windows

    def only(self, group: GroupNode) -> Array | None:
        return self.members if group.spreads else None


def count_rows(bounds: str | None, columns: Arrays, stored: Array) -> Array | None:
    """Those of each record, or None if the spec makes one of each."""
    return None if bounds is None else np.asarray(starts_and_lengths(columns[bounds], stored)[1])

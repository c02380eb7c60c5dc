"""The arrays that a store would have if it held only some records. No other record's tokens are among them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from plait._core.arrays import Arrays
from plait._core.ragged import Array, offsets_of, ranges
from plait._data.dataset.stored import ROWS
from plait._data.store.joining import StreamedArray
from plait._data.store.paged import PagedArray
from plait._encoding.fields.custom import CustomNode
from plait._encoding.fields.groups.group import GroupNode
from plait._encoding.fields.node import Node
from plait._encoding.fields.streams.stream import StreamNode
from plait._encoding.spec.compiled import CompiledSpec


class RowRanges(NamedTuple):
    """Some ranges of a stored array's rows, which are not read yet."""

    starts: Array
    lengths: Array


def arrays_of(compiled: CompiledSpec, arrays: Arrays, stored: Array) -> dict[str, StreamedArray]:
    """Return the arrays for the records in these stored rows, in that order. Tokens are read as they are written."""
    return {
        name: StreamedArray.gathered(arrays[name], *own) if isinstance(own, RowRanges) else StreamedArray.of(own)
        for name, own in find_subset(compiled, arrays, stored).items()
    }


def find_subset(
    compiled: CompiledSpec, arrays: Mapping[str, Array | PagedArray], stored: Array
) -> dict[str, Array | RowRanges]:
    """Return these records' `.offsets` and `.ref` arrays, numbered afresh, and their rows in all other arrays."""
    subset = _Subset(arrays)
    subset.take([name for name in subset.under("/record") if name != ROWS], stored)
    for node in compiled.nodes:
        subset.take_field(node, stored)
    return dict(sorted(subset.taken.items()))


def table_rows_of(group: GroupNode, table: Arrays, rows: Mapping[str, Array]) -> dict[str, Array]:
    """Copy some stored rows of a table. `rows` has them by the path of the group's ids, and of each of its streams."""
    subset, ids = _Subset(table), f"{group.path}.id"
    subset.take(subset.under(ids), rows[ids])
    for node in group.nodes:
        if node.path in rows:
            subset.take_field(node, rows[node.path])
    return {
        name: table[name][ranges(*own)] if isinstance(own, RowRanges) else own for name, own in subset.taken.items()
    }


class _Subset:
    """Follows the `.offsets` and `.ref` arrays from some records to all that is theirs, and numbers it afresh."""

    def __init__(self, arrays: Mapping[str, Array | PagedArray]) -> None:
        self._arrays = arrays
        self.taken: dict[str, Array | RowRanges] = {}

    def under(self, path: str) -> list[str]:
        """List the arrays of a path that are not yet taken."""
        return [name for name in self._arrays if name.startswith(f"{path}.") and name not in self.taken]

    def take_field(self, node: Node, rows: Array) -> None:
        """Take a field's arrays for some records or, in a group, for some members."""
        if isinstance(node, GroupNode):
            self._take_group(node, rows)
            return
        if node.row_bounds:
            self.take([name for name in self.under(f"{node.path}.rows") if name != node.row_bounds], rows)
            rows = ranges(*self._take_bounds(node.row_bounds, rows))
        rows = self._follow_refs(node.path, rows)
        if isinstance(node, CustomNode):  # a bad item has no row, and its ref may point past the last
            rows = rows[rows < len(self._arrays[node.key_array])]
        if isinstance(node, StreamNode):
            tokens = self._take_bounds(node.names.offsets, rows)
            for name in set(self.under(node.path)).intersection(node.token_arrays):
                if f"{name}.offsets" not in self.under(node.path):  # or else it has bounds of its own
                    self.taken[name] = tokens
            if context := node.context:
                self.take([f"{context.path}.ratio", f"{context.path}.at"], rows)  # the others are by context
                contexts = self._follow_refs(context.path, rows)
                self.take(self.under(context.path), contexts)
        self.take(self.under(node.path), rows)

    def _take_group(self, group: GroupNode, records: Array) -> None:
        takes, candidates = len(group.takes), group.candidates
        lists = ranges(records * takes, np.full(len(records), takes))
        members = ranges(*self._take_bounds(candidates.offsets, lists))
        self.take([name for name in self.under(group.path) if name.startswith(candidates.left_out)], lists)
        ids = self._follow_refs(f"{group.path}.id", members)
        self.take(self.under(f"{group.path}.id"), ids)
        self.take(self.under(group.path), members)
        for node in group.nodes:
            self.take_field(node, members)

    def take(self, names: Iterable[str], rows: Array) -> None:
        """Take these rows of arrays that have one entry for each row, or a list with its `.offsets`."""
        for name in names:
            bounds = f"{name}.offsets"
            if name.endswith(".offsets"):
                if name.removesuffix(".offsets") not in self._arrays:  # or else it is taken with its list
                    self._take_bounds(name, rows)
            elif bounds in self._arrays:
                self.taken[name] = self._take_bounds(bounds, rows)
            else:
                self.taken[name] = RowRanges(rows, np.broadcast_to(1, len(rows)))

    def _take_bounds(self, name: str, rows: Array) -> RowRanges:
        """Take an `.offsets` array, and return the starts and lengths that the rows had in it."""
        bounds = self._arrays[name].take(np.stack([rows, rows + 1], axis=1).ravel())  # in one read
        starts, lengths = bounds[::2], bounds[1::2] - bounds[::2]
        self.taken[name] = offsets_of(lengths)
        return RowRanges(starts, lengths)

    def _follow_refs(self, path: str, rows: Array) -> Array:
        """Take a path's `.ref` array if it has one, and return the stored rows that it leads to, each once."""
        if (name := f"{path}.ref") not in self._arrays:
            return rows
        used, refs = np.unique(self._arrays[name].take(rows), return_inverse=True)
        self.taken[name] = refs.astype(np.int32)
        return used.astype(np.int64)

"""The rows of a plan, of which a record has one or several, and what a planner needs to know of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from plait._core.arrays import Arrays
from plait._core.errors import SpecError, show, suggest
from plait._core.footprint import Footprint
from plait._core.ragged import Array, Ragged, side_by_side, starts_and_lengths
from plait._core.randomness import Epoch, epochs_of_rows
from plait._encoding.fields.groups.group import GroupNode
from plait._encoding.fields.node import Node
from plait._encoding.spec.compiled import CompiledSpec


@dataclass(frozen=True, slots=True)
class PlanRows:
    """Rows of a plan. Record 7 in two windows and record 9 in one have `records` [7, 7, 9] and `windows` [0, 1, 0].

    Attributes:
        stored: Each record's stored row.
        windows: None if each record is one row.
        members: Where a group is spread: the index of a row's one member, or -1 for a row with all its record's.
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

    def of(self, node: Node, arrays: Arrays) -> Array:
        """Return the rows as that field numbers them: by window if it has windows, and else by record."""
        if node.row_bounds is None or self.windows is None:
            return self.stored
        return arrays[node.row_bounds].take(self.stored) + self.windows

    def only(self, group: GroupNode) -> Array | None:
        return self.members if group.spreads else None


def count_rows(bounds: str | None, arrays: Arrays, stored: Array) -> Array | None:
    """Count each record's rows. Return None if the spec makes one row of each."""
    return None if bounds is None else np.asarray(starts_and_lengths(arrays[bounds], stored)[1])


_BLOCK = 8192  # records at a time, so that their members never all stand in memory


def footprints(
    compiled: CompiledSpec, arrays: Arrays, rows: PlanRows, *, epoch: Epoch | None, seed: int
) -> dict[str, Footprint]:
    """Return the room that the rows take in each stream in that epoch or, with no epoch, the most in any."""
    found: dict[str, Footprint] = {}
    for start in range(0, len(rows) or 1, _BLOCK):
        block = slice(start, start + _BLOCK)
        own_epoch = None if epoch is None else epochs_of_rows(epoch, block)
        for node in compiled.nodes:
            for path, own in _of_node(node, arrays, rows[block], own_epoch, seed).items():
                has_one_row_each = "/" not in path
                if path not in found:
                    found[path] = _unfilled(own, len(rows), has_one_row_each)
                found[path].longest[block] = own.longest
                if not has_one_row_each:
                    found[path].rows[block], found[path].tokens[block] = own.rows, own.tokens
    return found


def _of_node(node: Node, arrays: Arrays, rows: PlanRows, epoch: Epoch | None, seed: int) -> dict[str, Footprint]:
    if isinstance(node, GroupNode) and (only := rows.only(node)) is not None:
        return node.footprints_of(arrays, node.candidates.one_or_all(arrays, rows.stored, only)[0], epoch, seed)
    return node.footprints(arrays, rows.of(node, arrays), epoch, seed)


def distinct_keys(compiled: CompiledSpec, arrays: Arrays, stored: Array, names: Sequence[str] | None) -> Ragged:
    """Return the keys that two records of one batch may not share: of these fields, or else of streams and groups."""
    nodes = {node.name: node for node in compiled.nodes}
    if names is None:
        with_tokens = (node.name for node in compiled.nodes if node not in compiled.groups and node.has_tokens(arrays))
        names = [*with_tokens, *(group.name for group in compiled.groups)]
    pieces = []
    for name in names:
        node = nodes.get(name)
        if isinstance(node, GroupNode):
            pieces.append(node.positive_keys(arrays, stored))
        elif node and (keys := node.content_keys(arrays, stored)) is not None:
            pieces.append(Ragged(keys, np.arange(len(stored) + 1)))
        elif (keys := compiled.subject_keys(arrays, stored, name)) is not None:
            pieces.append(Ragged.from_lengths(keys[keys != 0], (keys != 0).astype(np.int64)))
        else:
            raise SpecError(f"{show(name)} is no stream, value or group of the spec. {suggest(name, nodes)}.")
    return side_by_side(pieces, len(stored), np.uint64)[0]


def _unfilled(like: Footprint, count: int, has_one_row_each: bool) -> Footprint:
    longest = np.empty(count, np.int32)
    if has_one_row_each:  # then one array serves, which is a third of the memory
        return replace(like, rows=np.broadcast_to(np.int32(1), count), longest=longest, tokens=longest)
    return replace(like, rows=np.empty_like(longest), longest=longest, tokens=np.empty_like(longest))

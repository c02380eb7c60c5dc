"""What a planner asks of a spec. `stored` are records' rows in the columns."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from plait._core.arrays import Arrays
from plait._core.errors import SpecError, show, suggest
from plait._core.footprint import Footprint
from plait._core.ragged import Array, Ragged, side_by_side
from plait._core.randomness import Epoch, epochs_of_rows
from plait._encoding.fields.group import GroupNode
from plait._encoding.fields.node import Node
from plait._encoding.spec.compiled import CompiledSpec
from plait._encoding.spec.plan_rows import PlanRows

_BLOCK = 8192  # records at a time, so that their members never all stand in memory


def footprints(
    compiled: CompiledSpec, columns: Arrays, rows: PlanRows, *, epoch: Epoch | None, seed: int
) -> dict[str, Footprint]:
    """By stream, for that epoch's members; with no epoch, the most that any epoch's can take."""
    found: dict[str, Footprint] = {}
    for start in range(0, len(rows) or 1, _BLOCK):
        block = slice(start, start + _BLOCK)
        own_epoch = None if epoch is None else epochs_of_rows(epoch, block)
        for node in compiled.nodes:
            for path, own in _of_node(node, columns, rows[block], own_epoch, seed).items():
                has_one_row_each = "/" not in path
                if path not in found:
                    found[path] = _unfilled(own, len(rows), has_one_row_each)
                found[path].longest[block] = own.longest
                if not has_one_row_each:
                    found[path].rows[block], found[path].tokens[block] = own.rows, own.tokens
    return found


def _of_node(node: Node, columns: Arrays, rows: PlanRows, epoch: Epoch | None, seed: int) -> dict[str, Footprint]:
    if isinstance(node, GroupNode) and (only := rows.only(node)) is not None:
        return node.footprints_of(columns, node.candidates.one_or_all(columns, rows.stored, only)[0], epoch, seed)
    return node.footprints(columns, rows.of(node, columns), epoch, seed)


def distinct_keys(compiled: CompiledSpec, columns: Arrays, stored: Array, names: Sequence[str] | None) -> Ragged:
    """Each record's keys for these fields, by default its streams and groups."""
    nodes = {node.name: node for node in compiled.nodes}
    if names is None:
        names = [*compiled.streams, *(group.name for group in compiled.groups)]
    pieces = []
    for name in names:
        keys = nodes[name].distinct_keys(columns, stored) if name in nodes else None
        if keys is None:
            raise SpecError(f"{show(name)} is no stream, value or group of the spec. {suggest(name, nodes)}.")
        pieces.append(keys)
    return side_by_side(pieces, len(stored), np.uint64)[0]


def _unfilled(like: Footprint, count: int, has_one_row_each: bool) -> Footprint:
    longest = np.empty(count, np.int32)
    if has_one_row_each:  # then one array serves, which is a third of the memory
        return replace(like, rows=np.broadcast_to(np.int32(1), count), longest=longest, tokens=longest)
    return replace(like, rows=np.empty_like(longest), longest=longest, tokens=np.empty_like(longest))

"""What a loader asks of a spec. `rows` are records' numbers in the source."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from plait._core.columns import Columns
from plait._core.errors import SpecError, show, suggest
from plait._core.footprint import Footprint
from plait._core.ragged import Array, Ragged, ranges, side_by_side
from plait._fields.group import GroupNode
from plait._fields.node import Extent
from plait._spec.assembling import assemble
from plait._spec.batch import Batch
from plait._spec.spec import Spec

_BLOCK = 8192  # records at a time, so that their members never all stand in memory


def build_batches(
    spec: Spec, columns: Columns, batches: Ragged, *, epoch: int, seed: int, return_tensors: str, filler: bool = False
) -> Iterator[Batch]:
    return assemble(spec._compiled, columns, batches, epoch, seed, return_tensors, filler)


def varies_by_epoch(spec: Spec) -> bool:
    return any(group.varies for group in spec._compiled.groups)


def footprints(spec: Spec, columns: Columns, rows: Array, *, epoch: int | None, seed: int) -> dict[str, Footprint]:
    """By stream, for that epoch's members; with no epoch, the most that any epoch's can take."""
    found: dict[str, Footprint] = {}
    for start in range(0, len(rows) or 1, _BLOCK):
        block = slice(start, start + _BLOCK)
        for path, extent in _extents(spec, columns, rows[block], epoch, seed):
            if path not in found:
                found[path] = extent.layout.footprint(*_arrays(len(rows), one_row_each="/" not in path))
            footprint = found[path]
            footprint.longest[block] = extent.longest
            if "/" in path:
                footprint.rows[block], footprint.tokens[block] = extent.rows, extent.tokens
    return found


def content_keys(spec: Spec, columns: Columns, rows: Array, names: Sequence[str] | None) -> Ragged:
    """Each record's keys for these fields, by default its streams and groups. A group's are those of its first Take."""
    compiled = spec._compiled
    nodes = {node.name: node for node in compiled.nodes}
    if names is None:
        names = [*compiled.streams, *(group.name for group in compiled.groups)]
    pieces = []
    for name in names:
        node = nodes.get(name)
        if isinstance(node, GroupNode):
            starts, counts = node.candidates(columns, rows, 0)
            pieces.append(Ragged.from_lengths(node.member_keys(columns, ranges(starts, counts)), counts))
        elif node and (keys := node.content_keys(columns, rows)) is not None:
            pieces.append(Ragged(keys, np.arange(len(rows) + 1)))
        else:
            raise SpecError(f"{show(name)} is no stream, value or group of the spec. {suggest(name, nodes)}.")
    return side_by_side(pieces, len(rows), np.uint64)[0]


def _extents(spec: Spec, columns: Columns, rows: Array, epoch: int | None, seed: int) -> Iterator[tuple[str, Extent]]:
    for node in spec._compiled.nodes:
        if isinstance(node, GroupNode):
            yield from node.drawn_extents(columns, rows, epoch, seed)
        else:
            yield from node.extents(columns, rows)


def _arrays(count: int, *, one_row_each: bool) -> tuple[Array, Array, Array]:
    longest = np.empty(count, np.int32)
    if one_row_each:
        return np.broadcast_to(np.int32(1), count), longest, longest
    return np.empty(count, np.int32), longest, np.empty(count, np.int32)

"""Records and batches as rows of labelled tokens."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from plait._core.columns import Columns
from plait._core.padding import padded_width
from plait._core.ragged import Array, extents, owners, ranges
from plait._dataset import Dataset
from plait._fields.chunks import ChunkedContext
from plait._fields.node import get_ragged
from plait._fields.positions import PositionsNode
from plait._fields.rendered import RenderedNode
from plait._fields.stream import StreamNode
from plait._fields.value import ValueNode
from plait._layouts import Layout
from plait._report.model import BatchView, Choice, Line, RecordView, Run, StreamView
from plait._report.scopes import Scope, beside, drawn, name_of
from plait._report.tokens import SELECTED, as_runs, plain_kinds, spell, stream_runs

_RECORD_ROWS, _BATCH_ROWS = 4, 8


class Stream(NamedTuple):
    """`lines` decodes each row only when it is asked for."""

    name: str
    layout: Layout
    lengths: Array
    lines: Iterator[Line]


def record_view(data: Dataset, number: int, *, full: bool) -> RecordView:
    scopes = list(drawn(data, np.array([number])))
    lines, more = [], {}
    for stream in (stream for scope in scopes for stream in streams_of(scope, data._columns)):
        shown = list(islice(stream.lines, None if full else _RECORD_ROWS))
        lines += shown
        if len(shown) < len(stream.lengths):
            more[stream.name] = len(stream.lengths) - len(shown)
    return RecordView(number, lines, more, _values(scopes[0], data._columns, 0))


def batch_view(data: Dataset, records: Array, *, epoch: int = 0, seed: int = 0, full: bool = False) -> BatchView:
    streams = (stream for scope in drawn(data, records, epoch, seed) for stream in streams_of(scope, data._columns))
    return BatchView(records.tolist(), [_padded(stream, full) for stream in streams])


def streams_of(scope: Scope, columns: Columns) -> Iterator[Stream]:
    for node in scope.streams:
        stored = node.stored_rows(columns, scope.rows)
        lengths = extents(columns[f"{node.path}.ids.offsets"], stored)[1] - node.shift
        yield Stream(name_of(node), node.layout, lengths, _lines(node, scope, columns, stored))
        if isinstance(node, RenderedNode) and node.context:
            yield _chunks(beside(node, "chunks.text"), node.context, scope, columns, stored)


def _padded(stream: Stream, full: bool) -> StreamView:
    layout, lengths = stream.layout, stream.lengths
    width = layout.width or padded_width(lengths.sum(keepdims=True) if layout.packed else lengths, layout.multiple)
    shape = [1 if layout.packed else len(lengths), width]
    lines = []
    for length, line in zip(lengths[: None if full else _BATCH_ROWS].tolist(), stream.lines, strict=False):
        padding = [Run("padding", width - length)] if length < width and not layout.packed else []
        lines.append(replace(line, runs=padding + line.runs if layout.left else line.runs + padding))
    cells = shape[0] * width
    return StreamView(stream.name, shape, len(lengths), 1 - int(lengths.sum()) / cells if cells else 0.0, lines)


def _lines(node: StreamNode, scope: Scope, columns: Columns, stored: Array) -> Iterator[Line]:
    pointers = [other for other in scope.having(PositionsNode) if other.field.stream == node.name]
    for place, row in enumerate(stored.tolist()):
        spans = [get_ragged(columns, f"{other.path}.places")[scope.rows[place]] for other in pointers]
        first, last, _ = np.concatenate([np.zeros((0, 3), np.int64), *spans]).T
        choices = []
        if isinstance(node, RenderedNode) and node.choices:
            gold = int(columns[f"{node.path}.gold"][row, 0])
            choices = [Choice(answer, number == gold) for number, answer in enumerate(node.choices.answers)]
        yield Line(
            int(scope.records[place]),
            name_of(node),
            _member(scope, columns, place),
            stream_runs(node, columns, row, ranges(first, last + 1 - first)),
            _values(scope, columns, place) if scope.group else {},
            choices,
        )


def _chunks(name: str, context: ChunkedContext, scope: Scope, columns: Columns, stored: Array) -> Stream:
    sizes, starts, lengths, selected = context.split(columns, stored)

    def lines() -> Iterator[Line]:
        tokenizer = context.chunks.tokenizer
        for chunk, (owner, place) in enumerate(zip(owners(sizes), ranges(0, sizes), strict=True)):
            ids = columns[f"{context.path}.ids"][starts[chunk] : starts[chunk] + lengths[chunk]]
            kinds = plain_kinds(tokenizer, ids)
            kinds[selected[chunk]] = SELECTED
            runs = as_runs(spell(tokenizer, ids.tolist()), kinds)
            yield Line(int(scope.records[owner]), name, f"chunk {place}", runs, {"placeholders": len(selected[chunk])})

    return Stream(name, context.layout, lengths, lines())


def _member(scope: Scope, columns: Columns, place: int) -> str | None:
    if scope.group is None or scope.roles is None:
        return None
    role = int(scope.roles[place])
    starts, _ = scope.group.candidates(columns, scope.records[place : place + 1], role)
    return f"{scope.group.takes[role]._columns[0]}[{scope.rows[place] - starts[0]}]"


def _values(scope: Scope, columns: Columns, place: int) -> dict[str, object]:
    """Those that the row has."""
    row = scope.rows[place]
    return {
        node.name: columns[f"{node.path}.values"][row].tolist()
        for node in scope.having(ValueNode)
        if not node.optional or columns[f"{node.path}.mask"][row]
    }

"""Records and batches as rows of labelled tokens."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from plait._core.padding import padded_width
from plait._core.ragged import Array, owners, ranges
from plait._data.dataset import RecordSet
from plait._encoding.fields.labels.annotation import Annotation
from plait._encoding.fields.streams.chunks import ChunkedContext
from plait._encoding.fields.streams.stream import StreamNode
from plait._encoding.layouts import LayoutSettings
from plait._encoding.text.rendered import plain_kinds
from plait._report.model import BatchView, Choice, Line, RecordView, Run, StreamView
from plait._report.scopes import Scope, beside, drawn, name_of
from plait._report.tokens import SELECTED, as_runs, spell, stream_runs

_RECORD_ROWS, _BATCH_ROWS = 4, 8


class StreamLines(NamedTuple):
    """`lines` decodes each row only when it is asked for."""

    name: str
    layout: LayoutSettings
    lengths: Array
    lines: Iterator[Line]


def record_view(data: RecordSet, number: int, *, full: bool) -> RecordView:
    scopes = list(drawn(data, data.rows_of(np.array([number]))))
    lines, more = [], {}
    for stream in (stream for scope in scopes for stream in streams_of(scope)):
        shown = list(islice(stream.lines, None if full else _RECORD_ROWS))
        lines += shown
        if len(shown) < len(stream.lengths):
            more[stream.name] = len(stream.lengths) - len(shown)
    return RecordView(number, lines, more, _values(scopes[0], 0))


def batch_view(data: RecordSet, rows: Array, *, epoch: int = 0, seed: int = 0, full: bool = False) -> BatchView:
    streams = (stream for scope in drawn(data, rows, epoch, seed) for stream in streams_of(scope))
    return BatchView(data.row_records[rows].tolist(), [_padded(stream, full) for stream in streams])


def streams_of(scope: Scope) -> Iterator[StreamLines]:
    for node in scope.streams:
        stored = scope.stored_rows(node)
        _, lengths = node.spans(scope.arrays, stored)
        yield StreamLines(name_of(node), node.layout, lengths, _lines(node, scope, stored))
        if node.context:
            yield _chunks(beside(node, "chunks.text"), node.context, scope, stored)


def _padded(stream: StreamLines, full: bool) -> StreamView:
    layout, lengths = stream.layout, stream.lengths
    width = layout.width or padded_width(lengths.sum(keepdims=True) if layout.packed else lengths, layout.multiple)
    shape = [1 if layout.packed else len(lengths), width]
    lines = []
    for length, line in zip(lengths[: None if full else _BATCH_ROWS].tolist(), stream.lines, strict=False):
        padding = [Run("padding", width - length)] if length < width and not layout.packed else []
        lines.append(replace(line, runs=padding + line.runs if layout.left else line.runs + padding))
    cells = shape[0] * width
    return StreamView(stream.name, shape, len(lengths), 1 - int(lengths.sum()) / cells if cells else 0.0, lines)


def _lines(node: StreamNode, scope: Scope, stored: Array) -> Iterator[Line]:
    arrays = scope.arrays
    annotations = [(each, scope.rows_of(each)) for each in scope.nodes if isinstance(each, Annotation)]
    for place, row in enumerate(stored.tolist()):
        marks = (each.marked_tokens(arrays, rows[place]) for each, rows in annotations if each.stream.name == node.name)
        selected = {at: text for tokens in marks for at, text in tokens.items()}
        choices = []
        if node.choices:
            [gold] = node.right_choices(arrays, stored[place : place + 1]).tolist()
            choices = [Choice(answer, number == gold) for number, answer in enumerate(node.choices.answers)]
        yield Line(
            int(scope.records[place]),
            name_of(node),
            _member(scope, place),
            stream_runs(node, arrays, row, selected),
            _values(scope, place) if scope.group else {},
            choices,
        )


def _chunks(name: str, context: ChunkedContext, scope: Scope, stored: Array) -> StreamLines:
    sizes, starts, lengths, selected = context.split(scope.arrays, stored)

    def lines() -> Iterator[Line]:
        tokenizer = context.chunks.tokenizer
        for chunk, (owner, place) in enumerate(zip(owners(sizes), ranges(0, sizes), strict=True)):
            ids = scope.arrays[context.names.ids][starts[chunk] : starts[chunk] + lengths[chunk]]
            kinds = plain_kinds(tokenizer, ids)
            kinds[selected[chunk]] = SELECTED
            runs = as_runs(spell(tokenizer, ids.tolist()), kinds)
            yield Line(int(scope.records[owner]), name, f"chunk {place}", runs, {"placeholders": len(selected[chunk])})

    return StreamLines(name, context.layout, lengths, lines())


def _member(scope: Scope, place: int) -> str | None:
    if scope.group is None or scope.roles is None:
        return None if scope.windows is None else f"row {scope.windows[place]}"
    role, record = int(scope.roles[place]), scope.data.locate(scope.records[place : place + 1])
    starts, _ = scope.group.candidates.of_role(scope.arrays, record, role)
    return f"{scope.group.list_names[role]}[{scope.rows[place] - starts[0]}]"


def _values(scope: Scope, place: int) -> dict[str, object]:
    """Those that the row has."""
    numbers = scope.numbers(np.array([place]))
    return {name: values[0].tolist() for name, (values, present) in numbers.items() if present[0]}

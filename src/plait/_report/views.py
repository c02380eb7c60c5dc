"""Some records and a batch as rows of tokens, each token marked with what made it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from plait._core.arrays import Arrays
from plait._core.errors import RecordError
from plait._core.padding import padded_width
from plait._core.ragged import Array, owners, ranges
from plait._data.dataset import RecordSet
from plait._encoding.fields.labels.annotation import Annotation
from plait._encoding.fields.streams.chunks import ChunkedContext
from plait._encoding.fields.streams.stream import StreamNode
from plait._encoding.layouts import LayoutSettings
from plait._encoding.text.rendered import Kind, infer_kinds
from plait._report.contents import BatchView, Choice, EntryView, Line, RecordView, Run, StreamView
from plait._report.custom_fields import custom_views
from plait._report.images import image_view, named_images
from plait._report.scopes import Scope, batch_scopes, name_of, name_of_chunks
from plait._report.tokens import SELECTED, as_runs, spell

_RECORD_ROWS, _BATCH_ROWS = 4, 8  # shown of each stream, unless the report is full
_RECORD_IMAGES = 12


class StreamLines(NamedTuple):
    """The rows of a stream. `lines` decodes a row only when it is asked for it."""

    name: str
    layout: LayoutSettings
    lengths: Array
    lines: Iterator[Line]


def record_view(data: RecordSet, number: int, *, full: bool) -> RecordView:
    """Show a record as a loader would draw it in epoch 0 under seed 0."""
    rows = data.rows_of(np.array([number]))
    streams, entries, problem = _views(data, rows, epoch=0, seed=0, most_rows=None if full else _RECORD_ROWS)
    lines = [
        replace(line, runs=[run for run in line.runs if run.kind != "padding"])
        for stream in streams
        for line in stream.lines
    ]
    more = {stream.name: stream.rows - len(stream.lines) for stream in streams if stream.rows > len(stream.lines)}
    scopes = list(batch_scopes(data, rows))
    images = named_images(scopes)
    shown = [image_view(*each) for each in images[: None if full else _RECORD_IMAGES]]
    if problems := [f"record {number}: {image.problem}." for image in shown if image.problem]:
        problem = problem or problems[0]
    return RecordView(number, lines, more, scopes[0].row_values(0), entries, shown, len(images) - len(shown), problem)


def batch_view(data: RecordSet, rows: Array, *, epoch: int = 0, seed: int = 0, full: bool = False) -> BatchView:
    """Show the batch that has these rows of a plan."""
    streams, entries, problem = _views(data, rows, epoch=epoch, seed=seed, most_rows=None if full else _BATCH_ROWS)
    return BatchView(data.row_records[rows].tolist(), streams, entries, problem)


def _views(
    data: RecordSet, rows: Array, *, epoch: int, seed: int, most_rows: int | None
) -> tuple[list[StreamView], list[EntryView], str | None]:
    scopes = batch_scopes(data, rows, epoch, seed)
    built_in = [_stream_view(stream, most_rows) for scope in scopes for stream in streams_of(scope)]
    try:
        custom, entries = custom_views(data, rows, epoch=epoch, seed=seed, most_rows=most_rows)
    except RecordError as error:  # such as for an image that has changed
        return built_in, [], str(error)
    return built_in + custom, entries, None


def streams_of(scope: Scope) -> Iterator[StreamLines]:
    """Yield each built-in stream of the scope, followed by its chunks if it has any."""
    for node in scope.streams:
        arrays, stored = scope.as_drawn(node)
        _, lengths = node.starts_and_lengths(arrays, stored)
        yield StreamLines(name_of(node), node.layout, lengths, _lines(node, scope, arrays, stored))
        if node.context:
            yield _chunks(name_of_chunks(node), node.context, scope, stored)


def batch_shape(lengths: Array, layout: LayoutSettings) -> list[int]:
    """Return the shape of the ids of a batch whose sequences have these lengths."""
    if layout.packed:
        return [layout.packed.rows or 1, layout.width or padded_width(lengths.sum(keepdims=True), layout.multiple)]
    return [len(lengths), layout.width or padded_width(lengths, layout.multiple)]


def _stream_view(stream: StreamLines, most_rows: int | None) -> StreamView:
    shape = batch_shape(stream.lengths, stream.layout)
    lines = []
    for line, length in zip(islice(stream.lines, most_rows), stream.lengths.tolist(), strict=False):
        if length < shape[1] and not stream.layout.packed:
            padding = Run("padding", shape[1] - length)
            line = replace(line, runs=[padding, *line.runs] if stream.layout.left else [*line.runs, padding])
        lines.append(line)
    cells = math.prod(shape)
    padding_share = 1 - int(stream.lengths.sum()) / cells if cells else 0.0
    return StreamView(stream.name, shape, len(stream.lengths), padding_share, lines)


def _lines(node: StreamNode, scope: Scope, arrays: Arrays, stored: Array) -> Iterator[Line]:
    annotations = [
        (each, scope.rows_of(each))
        for each in scope.nodes
        if isinstance(each, Annotation) and each.stream.name == node.name
    ]
    for index, row in enumerate(stored.tolist()):
        marks: dict[int, str] = {}
        for annotation, own_rows in annotations:
            marks |= annotation.marked_tokens(arrays, own_rows[index])
        choices = []
        if node.choices:
            [right] = node.right_choices(arrays, stored[index : index + 1]).tolist()
            choices = [Choice(answer, number == right) for number, answer in enumerate(node.choices.answers)]
        values = scope.row_values(index) if scope.group else {}
        runs = _runs(node, arrays, row, marks)
        yield Line(int(scope.records[index]), name_of(node), scope.row_label(index), runs, values, choices)


def _runs(node: StreamNode, arrays: Arrays, stored: int, marks: Mapping[int, str]) -> list[Run]:
    """Spell a stored row, with its cuts put back. `marks` has the selected positions, each with a text to add there."""
    indices = np.arange(*arrays[node.names.offsets][stored : stored + 2])
    ids = arrays[node.names.ids].take(indices)
    texts = spell(node.tokenizer, ids.tolist())
    kinds = node.token_kinds(arrays, indices, texts)
    if is_label := node.label_finder(arrays):
        labels = is_label(indices)
        labels[: node.shift] = False
        kinds[labels] = Kind.SUPERVISED
    for position, mark in marks.items():
        kinds[position] = SELECTED
        texts[position] += mark

    runs: list[Run] = []
    done = 0
    for position, count, *preview in node.cuts(arrays, np.array([stored])).values.tolist():
        before = ids[max(position - 1, 0) : position].tolist()  # a word's first token has its space only after another
        lost = spell(node.tokenizer, before + [id for id in preview if id >= 0])[len(before) :]
        runs += [*as_runs(texts[done:position], kinds[done:position]), Run("cut", count, lost)]
        done = position
    return runs + as_runs(texts[done:], kinds[done:])


def _chunks(name: str, context: ChunkedContext, scope: Scope, stored: Array) -> StreamLines:
    sizes, starts, lengths, selected = context.split(scope.arrays, stored)

    def lines() -> Iterator[Line]:
        tokenizer = context.chunks.tokenizer
        for chunk, (owner, index) in enumerate(zip(owners(sizes), ranges(0, sizes), strict=True)):
            ids = scope.arrays[context.names.ids][starts[chunk] : starts[chunk] + lengths[chunk]]
            kinds = infer_kinds(tokenizer, ids)
            kinds[selected[chunk]] = SELECTED
            runs = as_runs(spell(tokenizer, ids.tolist()), kinds)
            yield Line(int(scope.records[owner]), name, f"chunk {index}", runs, {"placeholders": len(selected[chunk])})

    return StreamLines(name, context.layout, lengths, lines())

"""The figures of a whole dataset, a column at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from plait._core.columns import Columns
from plait._core.hashing import below, mix
from plait._core.ragged import Array, Ragged, extents, ranges
from plait._dataset import Dataset
from plait._fields.node import get_ragged
from plait._fields.rendered import RenderedNode
from plait._fields.stream import StreamNode
from plait._fields.text import TextNode
from plait._fields.tokens import TokensNode
from plait._fields.value import ValueNode
from plait._report.model import Count, Distribution, Duplicates, GroupStats, StreamStats, ValueStats
from plait._report.scopes import Scope, beside, candidates, name_of
from plait._report.tokens import blank_keys, label_finder
from plait._text.draft import Kind

_EXAMPLES = 3
_FEWEST, _MOST = 2_000, 100_000  # records in a sample
_BUDGET = 100_000_000  # tokens in a sample, between those bounds
_BLOCK = 1 << 22  # tokens at a time


def sample(data: Dataset) -> Array:
    """All usable records, or as many as can be measured in about a second. The same ones every time."""
    pilot, columns = _spread(data._rows, _FEWEST), data._columns
    tokens = sum(
        int(extent.tokens.sum())
        for scope in candidates(data, pilot)
        for node in scope.nodes
        for _, extent in node.extents(columns, scope.rows)
    )
    return _spread(data._rows, min(max(_BUDGET * len(pilot) // max(tokens, 1), _FEWEST), _MOST))


def _spread(rows: Array, count: int) -> Array:
    """One at random from each of `count` equal stretches, which is fair to sorted and to periodic files alike."""
    if len(rows) <= count:
        return np.array(rows)
    bounds = np.arange(count + 1) * len(rows) // count
    return rows[bounds[:-1] + below(mix(np.arange(count), 1), np.diff(bounds))]


def stream_stats(scope: Scope, columns: Columns) -> Iterator[StreamStats]:
    for node in scope.streams:
        stored = node.stored_rows(columns, scope.rows)
        starts, lengths = extents(columns[f"{node.path}.ids.offsets"], stored)
        starts, lengths = starts + node.shift, lengths - node.shift
        lost, is_label = _lost(node, columns, stored), label_finder(node, columns)
        labels = _count_tokens(is_label, starts, lengths) if is_label else None
        yield StreamStats(
            name=name_of(node),
            limit=node.limit,
            lengths=Distribution.of(lengths + lost, node.limit),
            tokens=int(lengths.sum()),
            cut_tokens=int(lost.sum()),
            cut=_count(lost > 0, scope.records),
            blank=_count(_blank(node, columns, stored), scope.records),
            answers=_answers(node, columns, stored),
            supervised_tokens=None if labels is None else int(labels.sum()),
            unsupervised=None if labels is None else _count(labels == 0, scope.records),
        )
        if isinstance(node, RenderedNode) and node.context:
            size = node.context.chunks.size
            tokens = node.context.extent(columns, stored).tokens
            counts = -(-tokens // size)
            chunks = np.minimum(tokens.repeat(counts) - ranges(0, counts) * size, size)
            name, none = beside(node, "chunks.text"), Count(0, len(chunks), [])
            yield StreamStats(
                name, size, Distribution.of(chunks, size), int(chunks.sum()), 0, none, none, {}, None, None
            )


def group_stats(data: Dataset, records: Array) -> Iterator[GroupStats]:
    compiled, columns = data._spec_as_stored._compiled, data._columns
    for group in compiled.groups:
        for role, take in enumerate(group.takes):
            sizes = group.candidates(columns, records, role)[1]
            name = group.name + f": {take._columns[0]}" * (take._columns[0] != group.name)
            yield GroupStats(name, take.count, Distribution.of(sizes), _count(sizes < (take.count or 1), records))
    for node in compiled.streams.values():
        if isinstance(node, RenderedNode) and node.context:
            sizes = node.context.extent(columns, node.stored_rows(columns, records)).rows
            yield GroupStats("chunks", None, Distribution.of(sizes), _count(sizes == 0, records))


def value_stats(scope: Scope, columns: Columns) -> Iterator[ValueStats]:
    for node in scope.having(ValueNode):
        present = columns[f"{node.path}.mask"][scope.rows] if node.optional else np.ones(len(scope.rows), np.bool_)
        rows = _spread(scope.rows[present], max(_BLOCK // (node.field.size or 1), 1))
        values = columns[f"{node.path}.values"][rows].ravel()
        yield ValueStats(name_of(node), Distribution.of(values), _count(~present, scope.records))


def repeated_records(data: Dataset) -> Iterator[Duplicates]:
    """Over all records, since a sample would miss most pairs."""
    compiled, columns, rows = data._spec_as_stored._compiled, data._columns, data._rows
    if not compiled.streams and not compiled.groups:
        return
    whole = _repeats(columns["/record.key"].take(rows), rows)
    yield Duplicates("record", None, whole)
    if compiled.streams and len(compiled.streams) + len(compiled.groups) > 1:
        node = next(iter(compiled.streams.values()))
        alone = _repeats(node.content_keys(columns, rows), rows)
        if alone.count > whole.count:
            yield Duplicates("stream", node.name, alone)


def repeated_members(scope: Scope, columns: Columns, records: Array) -> Iterator[Duplicates]:
    """Records in which two Takes offer the same member, such as a positive that is also a negative."""
    if scope.group is None or scope.roles is None or len(scope.group.takes) < 2:
        return
    keys = mix(scope.group.member_keys(columns, scope.rows), scope.records)
    order = keys.argsort()
    twice = (np.diff(keys[order]) == 0) & (np.diff(scope.roles[order]) != 0)
    yield Duplicates("member", scope.group.name, _count(np.isin(records, scope.records[order[1:][twice]]), records))


def _repeats(keys: Array, records: Array) -> Count:
    """Those beyond the first of their kind. The examples are copies of one another."""
    ordered = np.sort(keys)
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    examples = records[keys == repeated[len(repeated) // 2]][:_EXAMPLES].tolist() if len(repeated) else []
    return Count(len(repeated), len(keys), examples)


def _count(happens: Array, records: Array) -> Count:
    return Count(int(happens.sum()), len(happens), np.unique(records[happens])[:_EXAMPLES].tolist())


def _lost(node: StreamNode, columns: Columns, stored: Array) -> Array:
    """Each row's tokens that were cut away. What a chunked context lost counts as the placeholders it would take."""
    cuts = get_ragged(columns, f"{node.path}.cuts").take(stored)
    lost = cuts.values[:, 1].astype(np.int64)
    if isinstance(node, RenderedNode) and node.context:
        ratios = columns[f"{node.context.path}.ratio"][stored].repeat(cuts.lengths)
        lost = np.where(cuts.values[:, 2] < 0, -(-lost // ratios), lost)
    return Ragged(lost, cuts.offsets).reduce(np.add)


def _blank(node: StreamNode, columns: Columns, stored: Array) -> Array:
    starts, lengths = extents(columns[f"{node.path}.ids.offsets"], stored)
    if isinstance(node, RenderedNode) and node.has_kinds:
        kinds = columns[f"{node.path}.kinds"]
        counts = _count_tokens(lambda at: np.isin(kinds.take(at), (Kind.CONTENT, Kind.PLACEHOLDER)), starts, lengths)
        return (counts == 0) & counts.any()  # if no row has any, the template has only an answer
    if isinstance(node, TextNode) and node.slots and not (node.needs or node.may_be_empty):
        return np.isin(columns[f"{node.path}.key"].take(stored), blank_keys(node))
    return (lengths == 0) & isinstance(node, TokensNode)


def _count_tokens(counts: Callable[[Array], Array], starts: Array, lengths: Array) -> Array:
    """For each row, its tokens that count. `counts` is asked about their places in the store."""
    blocks = np.array_split(np.arange(len(starts)), 1 + int(lengths.sum()) // _BLOCK)
    marks = (Ragged.from_lengths(counts(ranges(starts[rows], lengths[rows])), lengths[rows]) for rows in blocks)
    return np.concatenate([block.reduce(np.add, np.int64) for block in marks])


def _answers(node: StreamNode, columns: Columns, stored: Array) -> dict[str, int]:
    if not isinstance(node, RenderedNode) or not node.choices:
        return {}
    golds, answers = columns[f"{node.path}.gold"][stored, 0], node.choices.answers
    return dict(zip(answers, np.bincount(golds[golds >= 0], minlength=len(answers)).tolist(), strict=True))

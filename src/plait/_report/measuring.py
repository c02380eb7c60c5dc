"""The figures of a whole dataset, a column at a time."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from plait._core.arrays import Arrays
from plait._core.ragged import Array, count_in_ranges
from plait._core.randomness import draw_below, hash_with
from plait._data.dataset import RecordSet
from plait._encoding.fields.labels.classes import ClassNode
from plait._encoding.fields.streams.stream import StreamNode
from plait._encoding.spec.rows import count_rows
from plait._encoding.text.backend import backend_of
from plait._report.model import ClassCounts, Count, Distribution, Duplicates, GroupStats, StreamStats, ValueStats
from plait._report.scopes import Scope, beside, candidates, name_of

_EXAMPLES = 3
_FEWEST, _MOST = 2_000, 100_000  # records in a sample
_BUDGET = 100_000_000  # tokens in a sample, between those bounds
_BLOCK = 1 << 22  # numbers in a plot


def sample(data: RecordSet) -> Array:
    """All usable records, or as many as can be measured in about a second. The same ones every time."""
    pilot = _spread(data.usable, _FEWEST)
    tokens = sum(
        int(footprint.tokens.sum())
        for scope in candidates(data, pilot)
        for node in scope.streams
        for footprint in node.footprints(data.arrays, scope.rows_of(node), 0, 0).values()
    )
    return _spread(data.usable, min(max(_BUDGET * len(pilot) // max(tokens, 1), _FEWEST), _MOST))


def _spread(rows: Array, count: int) -> Array:
    """One at random from each of `count` equal stretches, which is fair to sorted and to periodic files alike."""
    if len(rows) <= count:
        return np.array(rows)
    bounds = np.arange(count + 1) * len(rows) // count
    return rows[bounds[:-1] + draw_below(hash_with(np.arange(count), 1), np.diff(bounds))]


def stream_stats(scope: Scope) -> Iterator[StreamStats]:
    arrays = scope.arrays
    for node in scope.streams:
        stored = scope.stored_rows(node)
        starts, lengths = node.spans(arrays, stored)
        lost, is_label = node.lost_tokens(arrays, stored), node.label_finder(arrays)
        labels = count_in_ranges(is_label, starts + node.shift, lengths) if is_label else None
        yield StreamStats(
            name=name_of(node),
            limit=node.limit,
            lengths=Distribution.of(lengths + lost, node.limit),
            tokens=int(lengths.sum()),
            cut_tokens=int(lost.sum()),
            cut=_count(lost > 0, scope.records),
            blank=_count(node.are_blank(arrays, stored), scope.records),
            answers=_answers(node, arrays, stored),
            supervised_tokens=None if labels is None else int(labels.sum()),
            unsupervised=None if labels is None else _count(labels == 0, scope.records),
            unknown_tokens=_unknown_tokens(node, arrays, starts, lengths),
        )
        if node.context:
            size, chunks = node.context.chunks.size, node.context.lengths(arrays, stored)
            name, none = beside(node, "chunks.text"), Count(0, len(chunks), [])
            yield StreamStats(
                name, size, Distribution.of(chunks, size), int(chunks.sum()), 0, none, none, {}, None, None
            )


def _unknown_tokens(node: StreamNode, arrays: Arrays, starts: Array, lengths: Array) -> int:
    if node.tokenizer is None:
        return 0
    traits, ids = node.tokenizer.traits, arrays[node.names.ids]
    unknown = backend_of(node.tokenizer).id_of(traits.named_tokens.get("unk_token", ""))
    if unknown in (None, traits.bos_id, traits.eos_id):  # GPT-2 names its end token so, and knows every text
        return 0
    return int(count_in_ranges(lambda places: ids.take(places) == unknown, starts, lengths).sum())


def group_stats(data: RecordSet, records: Array) -> Iterator[GroupStats]:
    arrays, stored = data.arrays, data.locate(records)
    for group in data.compiled.groups:
        for role, (take, list_name) in enumerate(zip(group.takes, group.list_names, strict=True)):
            sizes = group.candidates.available(arrays, stored, role)
            name = group.name if list_name == group.name else f"{group.name}: {list_name}"
            yield GroupStats(name, take.count, Distribution.of(sizes), _count(sizes < (take.count or 1), records))
    for node in data.compiled.streams.values():
        if node.context:
            rows = data.find(data.rows_of(records))
            sizes = node.context.footprint(arrays, node.stored_rows(arrays, rows.of(node, arrays))).rows
            yield GroupStats("chunks", None, Distribution.of(sizes), _count(sizes == 0, rows.records))
    if (counts := count_rows(data.compiled.row_bounds, arrays, stored)) is not None:
        yield GroupStats("rows of a record", None, Distribution.of(counts), _count(counts == 0, records))


def value_stats(scope: Scope) -> Iterator[ValueStats]:
    """Of long vectors, only those of an even sample of the rows."""
    places = np.arange(len(scope.rows))
    widest = max((values.size for values, _ in scope.numbers(places[:1]).values()), default=1)
    places = _spread(places, max(_BLOCK // max(widest, 1), 1))
    for name, (values, present) in scope.numbers(places).items():
        name = f"{scope.group.name}.{name}" if scope.group else name
        yield ValueStats(name, Distribution.of(values[present].ravel()), _count(~present, scope.records[places]))


def class_counts(scope: Scope) -> Iterator[ClassCounts]:
    for node in scope.nodes:
        if isinstance(node, ClassNode) and (counts := node.class_counts(scope.arrays, scope.rows_of(node))):
            yield ClassCounts(name_of(node), counts)


def repeated_records(data: RecordSet) -> Iterator[Duplicates]:
    """Over all records, since a sample would miss most pairs."""
    compiled, stored = data.compiled, data.locate(data.usable)
    if not compiled.streams and not compiled.groups:
        return
    whole = _repeats(data.content_keys(data.usable), data.usable)
    yield Duplicates("record", None, whole)
    if compiled.streams and len(compiled.streams) + len(compiled.groups) > 1:
        node = next(iter(compiled.streams.values()))
        alone = _repeats(node.content_keys(data.arrays, stored), data.usable)
        if alone.count > whole.count:
            yield Duplicates("stream", node.name, alone)


def repeated_members(scope: Scope, records: Array) -> Iterator[Duplicates]:
    """Records in which two Takes offer the same member, such as a positive that is also a negative."""
    if scope.group is None or scope.roles is None or len(scope.group.takes) < 2:
        return
    keys = hash_with(scope.group.member_keys(scope.arrays, scope.rows), scope.records)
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


def _answers(node: StreamNode, arrays: Arrays, stored: Array) -> dict[str, int]:
    if not node.choices:
        return {}
    golds, answers = node.right_choices(arrays, stored), node.choices.answers
    return dict(zip(answers, np.bincount(golds[golds >= 0], minlength=len(answers)).tolist(), strict=True))

"""The figures of a whole dataset, computed on whole arrays."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from plait._core.arrays import Arrays
from plait._core.ragged import Array, count_in_ranges
from plait._core.randomness import draw_below, hash_with
from plait._data.dataset import RecordSet
from plait._data.mix import Mixture
from plait._encoding.fields.labels.classes import ClassNode
from plait._encoding.fields.streams.stream import StreamNode
from plait._encoding.spec.rows import count_rows
from plait._encoding.text.backend import backend_of
from plait._report.contents import (
    ClassCounts,
    Count,
    DatasetShare,
    Distribution,
    Duplicates,
    EpochShares,
    GroupStats,
    StreamStats,
    ValueStats,
)
from plait._report.scopes import Scope, name_of, name_of_chunks, whole_scopes

_EXAMPLES = 3
_FEWEST_RECORDS, _MOST_RECORDS = 2_000, 100_000  # in a sample
_SAMPLE_TOKENS = 100_000_000  # as far as those bounds allow
_MOST_NUMBERS = 1 << 22  # in one histogram of values
_BINS = 32


def sample_records(data: RecordSet) -> Array:
    """Return all usable records, or as many as can be measured in about a second. The sample is always the same."""
    pilot = _even_sample(data.usable, _FEWEST_RECORDS)
    tokens = sum(
        int(footprint.tokens.sum())
        for scope in whole_scopes(data, pilot)
        for node in (*scope.streams, *scope.custom_nodes)
        for footprint in node.footprints(data.arrays, scope.rows_of(node), 0, 0).values()
    )
    affordable = _SAMPLE_TOKENS * len(pilot) // max(tokens, 1)
    return _even_sample(data.usable, min(max(affordable, _FEWEST_RECORDS), _MOST_RECORDS))


def _even_sample(items: Array, count: int) -> Array:
    """Draw an item from each of `count` equal stretches, which is fair to sorted and to periodic files alike."""
    if len(items) <= count:
        return np.array(items)
    bounds = np.arange(count + 1) * len(items) // count
    return items[bounds[:-1] + draw_below(hash_with(np.arange(count), 1), np.diff(bounds))]


def stream_stats(scope: Scope) -> Iterator[StreamStats]:
    """Yield the figures of each stream, of its chunks, and of each entry that a user's own field gives lengths for."""
    for node in scope.streams:
        arrays, stored = scope.as_drawn(node)
        starts, lengths = node.starts_and_lengths(arrays, stored)
        lost = node.lost_tokens(arrays, stored)
        is_label = node.label_finder(arrays)
        labels = count_in_ranges(is_label, starts + node.shift, lengths) if is_label else None
        yield StreamStats(
            name=name_of(node),
            limit=node.limit,
            lengths=_distribution(lengths + lost, node.limit),
            tokens=int(lengths.sum()),
            cut_tokens=int(lost.sum()),
            cut=_count(lost > 0, scope.records),
            blank=_count(node.are_blank(arrays, stored), scope.records),
            answers=_count_answers(node, arrays, stored),
            supervised_tokens=None if labels is None else int(labels.sum()),
            unsupervised=None if labels is None else _count(labels == 0, scope.records),
            unknown_tokens=_count_unknown_tokens(node, arrays, starts, lengths),
        )
        if node.context:
            yield _length_stats(name_of_chunks(node), node.context.lengths(arrays, stored), node.context.chunks.size)
    for name, lengths in scope.custom_lengths().items():
        yield _length_stats(name, lengths, None, custom=True)


def _length_stats(name: str, lengths: Array, limit: int | None, *, custom: bool = False) -> StreamStats:
    never = Count(0, len(lengths), [])
    distribution = _distribution(lengths, limit)
    return StreamStats(name, limit, distribution, int(lengths.sum()), 0, cut=never, blank=never, custom=custom)


def _count_answers(node: StreamNode, arrays: Arrays, stored: Array) -> dict[str, int]:
    if not node.choices:
        return {}
    right, answers = node.right_choices(arrays, stored), node.choices.answers
    return dict(zip(answers, np.bincount(right[right >= 0], minlength=len(answers)).tolist(), strict=True))


def _count_unknown_tokens(node: StreamNode, arrays: Arrays, starts: Array, lengths: Array) -> int:
    if node.tokenizer is None:
        return 0
    traits, ids = node.tokenizer.traits, arrays[node.names.ids]
    unknown = backend_of(node.tokenizer).id_of(traits.named_tokens.get("unk_token", ""))
    if unknown in (
        None,
        traits.bos_id,
        traits.eos_id,
    ):  # GPT-2 can spell any text, and its `unk_token` is its end token
        return 0
    return int(count_in_ranges(lambda indices: ids.take(indices) == unknown, starts, lengths).sum())


def group_stats(data: RecordSet, records: Array) -> Iterator[GroupStats]:
    """Yield how many members each Take has, and how many chunks and rows each record has."""
    arrays, stored = data.arrays, data.locate(records)
    for group in data.compiled.groups:
        for role, (take, list_name) in enumerate(zip(group.takes, group.list_names, strict=True)):
            sizes = group.candidates.available(arrays, stored, role)
            name = group.name if list_name == group.name else f"{group.name}: {list_name}"
            yield GroupStats(name, take.count, _distribution(sizes), _count(sizes < (take.count or 1), records))
    for node in data.compiled.streams.values():
        if node.context:
            rows = data.find(data.rows_of(records))
            sizes = node.context.footprint(arrays, node.stored_rows(arrays, rows.of(node, arrays))).rows
            yield GroupStats("chunks", None, _distribution(sizes), _count(sizes == 0, rows.records))
    if (counts := count_rows(data.compiled.row_bounds, arrays, stored)) is not None:
        yield GroupStats("rows of a record", None, _distribution(counts), _count(counts == 0, records))


def value_stats(scope: Scope) -> Iterator[ValueStats]:
    """Yield each value's figures, in a group for each Take. Long vectors are measured on a sample of the rows."""
    prefix = f"{scope.group.name}." if scope.group else ""
    for take, own in scope.by_take():
        indices = np.arange(len(own.rows))
        widest = max((values.size for values, _ in own.numbers(indices[:1]).values()), default=1)
        indices = _even_sample(indices, max(_MOST_NUMBERS // max(widest, 1), 1))
        for name, (values, present) in own.numbers(indices).items():
            missing = _count(~present, own.records[indices])
            yield ValueStats(prefix + name, take, _distribution(values[present].ravel()), missing)


def class_counts(scope: Scope) -> Iterator[ClassCounts]:
    for take, own in scope.by_take():
        for node in own.nodes:
            if isinstance(node, ClassNode) and (counts := node.class_counts(own.arrays, own.rows_of(node))):
                yield ClassCounts(name_of(node), take, counts)


def repeated_records(data: RecordSet) -> Iterator[Duplicates]:
    """Find records that repeat another, whole or in the first stream. A sample would miss most, so all are read."""
    compiled = data.compiled
    if not (compiled.streams or compiled.groups or compiled.custom_nodes):
        return
    whole = _count_repeats(data.content_keys(data.usable), data.usable)
    yield Duplicates("record", None, whole)
    if compiled.streams and len(compiled.streams) + len(compiled.groups) > 1:
        first = next(iter(compiled.streams.values()))
        in_first = _count_repeats(first.content_keys(data.arrays, data.locate(data.usable)), data.usable)
        if in_first.count > whole.count:
            yield Duplicates("stream", first.name, in_first)


def repeated_members(scope: Scope, records: Array) -> Iterator[Duplicates]:
    """Find records in which two Takes have the same member, such as a positive that is also a negative."""
    if scope.group is None or scope.roles is None or len(scope.group.takes) < 2:
        return
    keys = hash_with(scope.group.member_keys(scope.arrays, scope.rows), scope.records)
    order = keys.argsort()
    twice = (np.diff(keys[order]) == 0) & (np.diff(scope.roles[order]) != 0)
    yield Duplicates("member", scope.group.name, _count(np.isin(records, scope.records[order[1:][twice]]), records))


def epoch_shares(mixture: Mixture) -> Iterator[EpochShares]:
    """Yield what each dataset gives to each epoch that has weights of its own, under seed 0."""
    cycles = mixture.cycles(seed=0, shuffle=True)
    for epoch in range(len(mixture.quotas.amounts)):
        shares = []
        for number, (name, cycle) in enumerate(zip(mixture.names, cycles, strict=True)):
            rows, rounds, _ = cycle.epoch_rows(cycle.positions(mixture.quotas, number, epoch), epoch)
            tokens = int(cycle.tokens(rows, rounds).sum(dtype=np.int64))
            shares.append(DatasetShare(name, len(rows), tokens, len(rows) / cycle.size))
        yield EpochShares(epoch, shares)


def _count_repeats(keys: Array, records: Array) -> Count:
    """Count the records whose key an earlier record has. The examples are copies of one another."""
    ordered = np.sort(keys)
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    examples = records[keys == repeated[len(repeated) // 2]][:_EXAMPLES].tolist() if len(repeated) else []
    return Count(len(repeated), len(keys), examples)


def _count(happens: Array, records: Array) -> Count:
    return Count(int(happens.sum()), len(happens), np.unique(records[happens])[:_EXAMPLES].tolist())


def _distribution(numbers: Array, limit: int | None = None) -> Distribution | None:
    """Summarize the finite numbers, if there are any. The histogram's last bin also holds any far outliers."""
    is_float = numbers.dtype.kind == "f"
    numbers = numbers[np.isfinite(numbers)].astype(np.float64)
    if not len(numbers):
        return None
    least, median, p95, most = np.quantile(numbers, [0, 0.5, 0.95, 1], method="lower").tolist()
    if is_float:
        margin = 0 if least < most else max(abs(least), 1) / 2
        edges = np.linspace(least - margin, most + margin, _BINS + 1)
    else:
        least, median, p95, most = int(least), int(median), int(p95), int(most)
        outliers_from = max(3 * p95, limit or 0, _BINS) * 5 // 4
        edges = _whole_edges(min(least, 0), min(most, outliers_from), limit)
    counts, _ = np.histogram(np.minimum(numbers, edges[-1]), edges)
    return Distribution(least, median, p95, most, edges.tolist(), counts.tolist())


def _whole_edges(low: int, high: int, limit: int | None) -> Array:
    """Return the edges of equal bins of whole numbers from `low` to `high`, such that a bin ends at `limit`."""
    if limit is not None and limit <= 4 * high:  # a limit further out would squeeze the data into one bar
        high = max(high, limit)
    step = max((high - low) // _BINS + 1, 1)
    start = low if limit is None else low - (low - limit - 1) % step
    return np.arange(start, high + step + 1, step, dtype=np.int64 if high < 2**62 else np.float64)

"""Filling a dataset's report: its figures, some records, a batch, and the findings that follow from the figures."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from plait._core.arrays import IS_CUT
from plait._core.errors import show
from plait._core.ragged import Array
from plait._data.dataset import RecordSet, Summary
from plait._report import measuring
from plait._report.batching import advise_on_work, compare_ways, measure_work, typical_batches
from plait._report.contents import BatchView, Contents, Count, NoteCount, Skips, StreamStats, ValueStats
from plait._report.scopes import whole_scopes
from plait._report.views import batch_view, record_view
from plait._report.wording import Reword, counted, first_few, percent

_MESSAGES = 3  # shown for each reason to skip
_SEARCHED = 100_000  # skipped records in which those messages are sought
_HEAVY_CUT, _OFTEN_UNKNOWN = 0.1, 0.02  # shares of a stream's tokens


def gather(
    data: RecordSet,
    *,
    source: str,
    records: Sequence[int] | None,
    batch_size: int,
    full: bool,
    verify: bool,
    reword: Reword,
) -> Contents:
    """Measure a dataset. The arguments are those of `make_report`, and `source` is the report's title."""
    if verify:
        for store in data.stores:
            store.verify()
    summary = data.summary()
    measured = measuring.sample_records(data)
    shown = _typical_records(data, summary, measured) if records is None else list(map(data.require_usable, records))

    scopes = list(whole_scopes(data, measured))
    streams = [stats for scope in scopes for stats in measuring.stream_stats(scope)]
    repeated_members = [found for scope in scopes for found in measuring.repeated_members(scope, measured)]

    rows = data.rows_of(measured)
    batches = typical_batches(data, rows, batch_size)
    batch = batch_view(data, rows[batches[0]], full=full) if len(batches) else None
    compactable = _compactable(streams, batch)
    ways, advice = compare_ways(data, rows, batch_size, compactable, reword)
    work = measure_work(data, rows, batches)
    is_packed = any(node.layout.packed for node in data.compiled.all_streams.values())

    contents = Contents(
        source=source,
        verified=verify,
        kept=summary.kept,
        cut=summary.cut,
        skipped=summary.skipped,
        dropped=summary.dropped,
        measured=len(measured),
        findings=[],
        skips=_skips(summary, reword),
        notes=[
            NoteCount(note.kind, reword(note.cure), note.in_summary, total, list(examples))
            for note, total, examples in summary._all_notes
        ],
        streams=streams,
        groups=list(measuring.group_stats(data, measured)),
        values=[stats for scope in scopes for stats in measuring.value_stats(scope)],
        classes=[counts for scope in scopes for counts in measuring.class_counts(scope)],
        duplicates=[*measuring.repeated_records(data), *repeated_members],
        batching=ways,
        advice=advice,
        work=work,
        work_advice=advise_on_work(work, compactable, packed=is_packed),
        records=[record_view(data, number, full=full) for number in shown],
        batch=batch,
    )
    return replace(contents, findings=list(_findings(contents)))


def _typical_records(data: RecordSet, summary: Summary, measured: Array) -> list[int]:
    """Choose the first record, the first that was cut, and the first with each note that has a cure."""
    cut = measured[data.arrays[IS_CUT][data.locate(measured)]]
    chosen = {*data.usable[:1].tolist(), *cut[:1].tolist()}
    for note, _, examples in summary._all_notes:
        if note.cure:
            numbers = np.array(examples, np.int64)
            chosen.update(numbers[data.are_usable(numbers)][:1].tolist())
    return sorted(chosen)


def _compactable(streams: Sequence[StreamStats], batch: BatchView | None) -> set[str]:
    """Name the streams whose padding a model can skip. Of a custom field, that is `input_ids` if it has a mask."""
    entries = [entry.name for entry in batch.entries] if batch else []
    masked = {name.removesuffix("attention_mask") + "input_ids" for name in entries if name.endswith(".attention_mask")}
    return {stream.name for stream in streams if not stream.custom or stream.name in masked}


def _skips(summary: Summary, reword: Reword) -> list[Skips]:
    """Count the skipped records by reason. The skipped rows of tables have reasons of their own."""
    counts = dict(summary.reasons)
    messages: dict[str, list[str]] = defaultdict(list)
    for skipped in islice(summary.skipped_records(), _SEARCHED):
        reason = skipped.reason
        if skipped.number is None:
            reason += ", in a table"
            counts[reason] = counts.get(reason, 0) + 1
        if len(messages[reason]) < _MESSAGES:
            messages[reason].append(reword(skipped.message))
    return [Skips(reason, count, messages[reason]) for reason, count in counts.items()]


def _findings(contents: Contents) -> Iterator[str]:
    """Yield a sentence on each thing that could harm training without raising an error, or that would stop it."""
    problems = (view.problem for view in [*contents.records, contents.batch] if view and view.problem)
    yield from (f"A loader would stop at {problem}" for problem in dict.fromkeys(problems))
    for stream in contents.streams:
        yield from (f"{stream.name}: {finding}." for finding in _stream_findings(stream))
    for group in contents.groups:
        if group.takes != 0 and group.sizes and not group.sizes.most:
            yield f"{group.name}: no record has any."
    if contents.measured > 1:
        yield from _constant_values(contents.values)
    for duplicates in contents.duplicates:
        if (found := duplicates.found).count:
            what = {
                "record": "the same tokens as an earlier record",
                "stream": f"the same {duplicates.name} as an earlier record",
                "member": f"a member of {duplicates.name} in two roles",
            }[duplicates.kind]
            yield f"{_out_of(found, 'record')} {'has' if found.count == 1 else 'have'} {what}{_see(found.records)}."
    if contents.dropped:
        yield f"The source's map returned nothing for {counted(contents.dropped, 'more record')}."
    for note in contents.notes:
        if note.cure:
            kind = note.kind[0].upper() + note.kind[1:]
            yield f"{kind}, in {counted(note.count, 'record')}{_see(note.records)}. {note.cure}."


def _stream_findings(stream: StreamStats) -> Iterator[str]:
    if stream.unsupervised and stream.unsupervised.count:
        yield f"nothing is supervised in {_out_of(stream.unsupervised, 'row')}{_see(stream.unsupervised.records)}"
    if stream.blank.count:
        yield f"the text is empty in {_out_of(stream.blank, 'row')}{_see(stream.blank.records)}"
    before_cut = stream.tokens + stream.cut_tokens
    if stream.cut_tokens > _HEAVY_CUT * before_cut:
        yield (
            f"the limit of {stream.limit:,} cuts away {percent(stream.cut_tokens, before_cut)} of the tokens, "
            f"in {_out_of(stream.cut, 'row')}{_see(stream.cut.records)}"
        )
    if stream.unknown_tokens > _OFTEN_UNKNOWN * stream.tokens:
        unknown = percent(stream.unknown_tokens, stream.tokens)
        yield f"{unknown} of the tokens are the unknown token. The tokenizer may not suit the text"
    unused = [show(answer) for answer, count in stream.answers.items() if not count]
    if 0 < len(unused) < len(stream.answers):
        yield f"no row has the answer {first_few(unused, 3)}"


def _constant_values(values: Sequence[ValueStats]) -> Iterator[str]:
    """Find values that never change, over all Takes: 1 for each positive and 0 for each negative is as it should be."""
    extremes: dict[str, set[float]] = defaultdict(set)
    for value in values:
        if value.values:
            extremes[value.name] |= {value.values.least, value.values.most}
    for name, numbers in extremes.items():
        if len(numbers) == 1:
            yield f"{name}: every value is {numbers.pop():g}."


def _out_of(found: Count, noun: str) -> str:
    return f"{found.count:,} of {counted(found.of, noun)}"


def _see(records: Sequence[int]) -> str:
    """Point to some examples, as in "; see records 3, 8"."""
    if not records:
        return ""
    return f"; see {'record' if len(records) == 1 else 'records'} {', '.join(map(str, records))}"

"""From a dataset to the contents of its report."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice

import numpy as np

from plait._core.arrays import IS_CUT
from plait._core.errors import show
from plait._core.ragged import Array
from plait._data.dataset import RecordSet, Summary
from plait._loading.planner import Settings, plan_epoch
from plait._report import measuring
from plait._report.model import Contents, Count, NoteCount, Skips
from plait._report.padding import compare_ways
from plait._report.scopes import candidates
from plait._report.views import batch_view, record_view
from plait._report.wording import counted, examples, percent
from plait._report.work import advise, measure_work

_MESSAGES = 3  # for each reason to skip
_SEARCHED = 100_000  # skipped records among which they are sought
_HEAVY_CUT, _OFTEN_UNKNOWN = 0.1, 0.02


def gather(
    data: RecordSet, *, source: str, verified: bool, records: Sequence[int] | None, batch_size: int, full: bool
) -> Contents:
    summary, measured = data.summary(), measuring.sample(data)
    numbers = _typical(data, summary, measured) if records is None else list(map(data.require_usable, records))
    scopes = list(candidates(data, measured))
    rows = data.rows_of(measured)
    ways, advice = compare_ways(data, rows, batch_size)
    batches = plan_epoch(len(rows), {}, Settings(batch_size=batch_size), 0)
    work = measure_work(data, rows, batches)
    is_packed = any(node.layout.packed for scope in scopes for node in scope.streams)
    members = (found for scope in scopes for found in measuring.repeated_members(scope, measured))
    contents = Contents(
        source=source,
        verified=verified,
        kept=summary.kept,
        cut=summary.cut,
        skipped=summary.skipped,
        dropped=summary.dropped,
        measured=len(measured),
        findings=[],
        skips=_skips(summary),
        notes=[NoteCount(*note, total, list(records)) for note, total, records in summary._all_notes],
        streams=[stats for scope in scopes for stats in measuring.stream_stats(scope)],
        groups=list(measuring.group_stats(data, measured)),
        values=[stats for scope in scopes for stats in measuring.value_stats(scope)],
        classes=[counts for scope in scopes for counts in measuring.class_counts(scope)],
        duplicates=[*measuring.repeated_records(data), *members],
        batching=ways,
        advice=advice,
        work=work,
        work_advice=advise(work, packed=is_packed),
        records=[record_view(data, number, full=full) for number in numbers],
        batch=batch_view(data, rows[batches[0]], full=full) if len(batches) else None,
    )
    return replace(contents, findings=list(_findings(contents)))


def _typical(data: RecordSet, summary: Summary, measured: Array) -> list[int]:
    """The first record, the first that was cut, and the first with each note."""
    cut = measured[data.arrays[IS_CUT][data.locate(measured)]]
    examples = (np.array(records, np.int64) for note, _, records in summary._all_notes if note.cure)
    noted = (numbers[data.are_usable(numbers)][:1].tolist() for numbers in examples)
    return sorted({*data.usable[:1].tolist(), *cut[:1].tolist(), *chain.from_iterable(noted)})


def _skips(summary: Summary) -> list[Skips]:
    """By reason, with the first few messages. The rows of tables are counted under reasons of their own."""
    counts = dict(summary.reasons)
    messages: dict[str, list[str]] = {reason: [] for reason in counts}
    for skipped in islice(summary.skipped_records(), _SEARCHED):
        reason = skipped.reason
        if skipped.number is None:
            reason += ", in a table"
            counts[reason] = counts.get(reason, 0) + 1
        if len(messages.setdefault(reason, [])) < _MESSAGES:
            messages[reason].append(skipped.message)
    return [Skips(reason, count, messages[reason]) for reason, count in counts.items()]


def _findings(contents: Contents) -> Iterator[str]:
    """What would harm training without raising an error."""

    def share(found: Count, noun: str) -> str:
        return f"{found.count:,} of {counted(found.of, noun)}"

    for stream in contents.streams:
        if (found := stream.unsupervised) and found.count:
            yield f"{stream.name}: nothing is supervised in {share(found, 'row')}; {examples(found)}."
        if stream.blank.count:
            yield f"{stream.name}: the text is empty in {share(stream.blank, 'row')}; {examples(stream.blank)}."
        if stream.cut_tokens > _HEAVY_CUT * (whole := stream.tokens + stream.cut_tokens):
            yield (
                f"{stream.name}: the limit of {stream.limit:,} cuts away {percent(stream.cut_tokens, whole)} of the "
                f"tokens, in {share(stream.cut, 'row')}; {examples(stream.cut)}."
            )
        if stream.unknown_tokens > _OFTEN_UNKNOWN * stream.tokens:
            unknown = percent(stream.unknown_tokens, stream.tokens)
            yield f"{stream.name}: {unknown} of the tokens are the unknown token. The tokenizer may not suit the text."
        if any(stream.answers.values()) and (unused := [text for text, count in stream.answers.items() if not count]):
            yield f"{stream.name}: no row has the answer {', '.join(map(show, unused[:3]))}{', …' * (len(unused) > 3)}."
    for group in contents.groups:
        if group.takes != 0 and group.sizes and not group.sizes.most:
            yield f"{group.name}: no record has any."
    for value in contents.values:
        if value.values and value.values.least == value.values.most and contents.measured > 1:
            yield f"{value.name}: every value is {value.values.least:g}."
    for duplicates in contents.duplicates:
        if (found := duplicates.found).count:
            wording = {
                "record": "the same tokens as an earlier record",
                "stream": f"the same {duplicates.name} as an earlier record",
                "member": f"a member of {duplicates.name} in two roles",
            }[duplicates.kind]
            yield f"{share(found, 'record')} {'has' if found.count == 1 else 'have'} {wording}; {examples(found)}."
    if contents.dropped:
        yield f"The source's map returned nothing for {counted(contents.dropped, 'more record')}."
    for note in contents.notes:
        if note.cure:
            where = f"; {examples(Count(note.count, 0, note.records))}" if note.records else ""
            yield f"{note.kind[0].upper()}{note.kind[1:]}, in {counted(note.count, 'record')}{where}. {note.cure}."

"""Tagging tables may have one word in each row. This joins their rows into a record for each sentence."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, islice, pairwise
from typing import Any, TypeAlias

from plait._core.errors import Fault, Origin, RecordError, show
from plait._core.notes import Note
from plait._input.reading.formats.conll_columns import TAGS, WORDS
from plait._input.reading.slices import RecordOrFault
from plait._input.reading.source import Wanted, is_sentence_id
from plait._input.unread import is_filled

SAMPLE_ROWS = 1000

_Row: TypeAlias = tuple[Origin, RecordOrFault]


def has_word_rows(sample: Sequence[tuple[Origin, RecordOrFault | Note]], wanted: Wanted) -> bool:
    """Tell whether the rows hold one word and one tag each, and are not whole sentences of one word."""
    records = [record for _, record in sample if isinstance(record, dict)]
    words = [_value(record, WORDS if wanted.words == "tokens" else [wanted.words]) for record in records]
    tags = [_value(record, TAGS if wanted.tags == "tags" else [wanted.tags]) for record in records]
    if sum(map(_is_one_word, words)) * 2 <= len(words) or not all(tag is None or _is_one_word(tag) for tag in tags):
        return False
    ids = list(map(_id_of, records))
    if any(ids):
        return not all(ids) or len(set(ids)) < len(ids)
    return len(records) > 2 and (_has_blank_lines(sample) or any(tag is not None for tag in tags))


def by_sentence(
    entries: Iterable[tuple[Origin, RecordOrFault | Note]], wanted: Wanted
) -> Iterator[tuple[Origin, RecordOrFault | Note]]:
    """Join each file's rows into sentences, if they are single words. Other files' records stay as they are."""
    notes: list[tuple[Origin, Note]] = []

    def rows() -> Iterator[_Row]:
        for origin, record in entries:
            if isinstance(record, Note):
                notes.append((origin, record))
            else:
                yield origin, record

    for _, of_file in groupby(rows(), lambda row: row[0].file):
        sample = list(islice(of_file, SAMPLE_ROWS))
        whole: Iterable[_Row] = chain(sample, of_file)  # noqa: B031
        if has_word_rows(sample, wanted):
            has_ids = any(_id_of(record) for _, record in sample)
            if not has_ids and not _has_blank_lines(sample):
                raise _no_sentences(sample[0][0])
            whole = map(_joined, _by_ids(whole) if has_ids else _by_blank_lines(whole))
        for row in whole:
            yield row
            yield from notes
            notes.clear()
    yield from notes


def _value(record: dict[str, Any], names: Sequence[str]) -> Any:
    return next((record[name] for name in names if record.get(name) is not None), None)


def _is_one_word(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, str) and len(value.split()) <= 1)


def _id_of(record: RecordOrFault) -> tuple[str, ...]:
    """Return the row's sentence id, which is empty for a row that continues the sentence above it."""
    if not isinstance(record, dict):
        return ()
    ids = [value for name, value in record.items() if is_sentence_id(name)]
    return tuple(map(str, ids)) if all(map(is_filled, ids)) else ()


def _has_blank_lines(sample: Sequence[tuple[Origin, RecordOrFault | Note]]) -> bool:
    """Tell whether some rows are on consecutive lines and others are not."""
    lines = [origin.number for origin, _ in sample if origin.unit == "line"]
    steps = {below - above for above, below in pairwise(lines)}
    return 1 in steps and len(steps) > 1


def _by_blank_lines(rows: Iterable[_Row]) -> Iterator[list[_Row]]:
    """Group the rows whose line numbers are consecutive."""
    for _, run in groupby(enumerate(rows), lambda each: each[1][0].number - each[0]):
        yield [row for _, row in run]


def _by_ids(rows: Iterable[_Row]) -> Iterator[list[_Row]]:
    """Group the rows by their sentence ids. Refuse an id that comes back after another."""
    sentence: list[_Row] = []
    current: tuple[str, ...] = ()
    seen = set()
    for origin, record in rows:
        if (id := _id_of(record)) and id != current:
            if id in seen:
                problem = f"the rows of sentence {show(', '.join(id))} do not stand together"
                cure = "Sort the rows by sentence and then by word, and give each sentence an id of its own"
                raise RecordError(str(origin), None, problem, cure)
            seen.add(id)
            current = id
            if sentence:
                yield sentence
            # A row that cannot be read may have been this sentence's first word, or the previous one's last.
            sentence = [row for row in sentence[-1:] if isinstance(row[1], Fault)]
        sentence.append((origin, record))
    if sentence:
        yield sentence


def _joined(rows: list[_Row]) -> _Row:
    """Join rows into a sentence, with a list for each column but the id. A bad row makes a bad sentence."""
    records = []
    for origin, record in rows:
        if isinstance(record, Fault):
            return origin, record
        records.append(record)
    sentence = {}
    for name in dict.fromkeys(chain.from_iterable(records)):
        values = [record.get(name) for record in records]
        if is_sentence_id(name):
            sentence[name] = values[0]
        else:
            sentence[name] = values if any(map(is_filled, values)) else None
    return rows[0][0], sentence


def _no_sentences(origin: Origin) -> RecordError:
    problem = "each row has one word, but no blank line and no column tells where a sentence ends"
    cure = (
        "Name the column that does, as in rename={'sentence_id': 'id'}. "
        "If each word is a text of its own, make it a list of one with map="
    )
    return RecordError(str(origin), None, problem, cure)

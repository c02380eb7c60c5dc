"""SQuAD's files nest questions in paragraphs, and those in articles. This makes a record of each question."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from typing import Any

from plait._core.errors import Origin
from plait._input.reading.json_text import not_a_record
from plait._input.reading.slices import CHUNK_RECORDS, Chunk, Piece, RecordOrFault

LEVELS = ("data", "paragraphs", "qas")


def by_question(piece: Piece) -> Piece:
    return piece._replace(read=partial(_chunks, piece.read))


def questions(origin: Origin, record: RecordOrFault) -> Iterator[tuple[Origin, RecordOrFault]]:
    """Yield a record for each question that is nested in this record. A record that nests none stays as it is."""
    if _level_of(record) is None:
        yield origin, record
        return
    for number, question in enumerate(_questions(record), 1):
        yield Origin(origin.file, f"{origin.unit} {origin.number}, question", number), question


def _chunks(read: Callable[[], Iterable[Chunk]]) -> Iterator[Chunk]:
    for chunk in read():
        if not any(map(_level_of, chunk.records)):
            yield chunk
            continue
        entries = chain.from_iterable(map(questions, chunk.origins, chunk.records))
        notes = [(0, note) for _, note in chunk.notes]
        while block := list(islice(entries, CHUNK_RECORDS)):
            yield Chunk([record for _, record in block], [origin for origin, _ in block], notes=notes)
            notes = []


def _level_of(record: RecordOrFault) -> str | None:
    """Return the column in which a record nests its articles, paragraphs or questions, if it has one."""
    if not isinstance(record, dict) or record.get("question") is not None:
        return None
    return next((level for level in LEVELS if isinstance(record.get(level), list)), None)


def _questions(record: Any) -> Iterator[RecordOrFault]:
    """Yield each question with the columns of the levels above it, such as `context` and `title`."""
    level = _level_of(record)
    if level is None:
        yield record
        return
    shared = {name: value for name, value in record.items() if name not in (level, "version")}
    for inner in record[level]:
        if isinstance(inner, dict):
            yield from _questions(shared | inner)
        else:
            yield not_a_record(inner)

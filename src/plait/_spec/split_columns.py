"""A column that says which split each record is of, where one source holds training and held-out records."""

from __future__ import annotations

from plait._core.errors import RecordError, show
from plait._core.notes import Note, Tally
from plait._reading.splits import split_of

SPLIT_COLUMNS = ("split", "data_split", "set", "subset", "partition")
_HELD_OUT = ("validation", "test")


def split_note(column: str, value: object) -> Note | None:
    """The note for an unread column that names a split. One record cannot show that there are others."""
    split = split_of(value.strip().lower()) if column in SPLIT_COLUMNS and isinstance(value, str) else None
    return _note(column, split) if split else None


def refuse_mixed_records(source: str, tally: Tally) -> None:
    counts = {note: total for note, total, _ in tally}
    for column in SPLIT_COLUMNS:
        found = {split: counts[note] for split in ("train", *_HELD_OUT) if (note := _note(column, split)) in counts}
        if len(found) > 1:
            problem = f"the records are of different splits, {show(found)}, so held-out ones could be trained on"
            cure = (
                f"Choose one split with map=. If they are meant as one set, pass keep={[column]} "
                f"or Source(drop={[column]})"
            )
            raise RecordError(source, column, problem, cure)


def _note(column: str, split: str) -> Note:
    return Note(f"unread column {column!r}, which says {split}")

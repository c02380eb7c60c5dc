"""A column that says which split each record is of, where one source holds training and held-out records."""

from __future__ import annotations

from plait._core.errors import RecordError, show
from plait._core.notes import Note, NoteCounts
from plait._input.reading.splits import split_of, split_words

_NAMED_FOR_SPLITS = ("split", "Split", "data_split", "split_name")  # the last also holds a ClassLabel's names
SPLIT_COLUMNS = (*_NAMED_FOR_SPLITS, "set", "subset", "partition", "fold", "dataset", "data_type")
_HELD_OUT = ("validation", "test")


def split_note(column: str, value: object) -> Note | None:
    """The note for an unread column that names a split. One record cannot show that there are others."""
    if column not in SPLIT_COLUMNS:
        return None
    name = value[0] if isinstance(value, list) and value else value  # a sentence has one for each word
    if not isinstance(name, str):
        return None
    # "train_sft" is a split, but a `dataset` named "code_eval" need not be.
    words = sorted(split_words(name)) if column in _NAMED_FOR_SPLITS else [name.strip().lower()]
    split = next(filter(None, map(split_of, words)), None)
    return _note(column, split) if split else None


def refuse_mixed_records(source: str, tally: NoteCounts) -> None:
    counts = {note: total for note, total, _ in tally}
    for column in SPLIT_COLUMNS:
        found = {split: counts[note] for split in ("train", *_HELD_OUT) if (note := _note(column, split)) in counts}
        if len(found) > 1:
            problem = f"the records are of different splits, {show(found)}, so held-out ones could be trained on"
            own = column.removesuffix("_name") if Note("unread column 'split'") in counts else column
            cure = (
                f"Choose one split with map=. If they are meant as one set, pass keep={[own]} or Source(drop={[own]})"
            )
            raise RecordError(source, own, problem, cure)


def _note(column: str, split: str) -> Note:
    return Note(f"unread column {column!r}, which says {split}")

"""What becomes of a column that no field read, and of one that says that its records are held out."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

from plait._core.errors import Fault, RecordError, show
from plait._core.notes import Note, NoteCounts
from plait._encoding.fields.items import RecordItems
from plait._input.messages.image_columns import IMAGE_COLUMNS
from plait._input.reading.files.splits import split_of, split_words
from plait._input.records import Adapted
from plait._input.unread import Needed, is_filled, is_needed, is_weight, seems_to_matter, unread


@dataclass(frozen=True)
class UnreadColumnCheck:
    """Decides what becomes of a column that nothing reads: a fault, a note in the summary, or a line in `inspect`.

    Attributes:
        known: The columns that the spec reads, of which another may be a near miss.
        needed: Which columns a record would be misread without. None where the user names each column that is read.
        hints: For a column that is known and left unread, how to use it.
        learns: Whether the batch has targets, so that a record's weight or split must not be passed over.
    """

    known: frozenset[str]
    needed: Needed | None
    hints: Mapping[str, str]
    training: bool
    learns: bool

    def __call__(self, column: str) -> bool:
        """Say whether an unread column looks as if it matters."""
        return column not in self.hints and seems_to_matter(str(column), self.known, self._words, self.training)

    @cached_property
    def _words(self) -> frozenset[str]:
        return self.needed.words(training=self.training) if self.needed else frozenset()

    def _refuses(self, column: str) -> bool:
        if self.learns and is_weight(column):
            return True
        return self.needed is not None and is_needed(column, self.known, self._words)

    def check(self, items: RecordItems, also_read: Collection[str], *, can_be_kept: bool) -> None:
        """Report the columns that are left unread, once all fields have read theirs."""
        read = {top for path in (*items.asked, *also_read) for top in (path, path.partition(".")[0])}
        for item, record in enumerate(items.records):
            source, used = (record.source, record.used) if isinstance(record, Adapted) else (record, ())
            if read.issuperset(source):
                continue
            for column, value in source.items():
                if column in read or column in used:
                    continue
                if self.learns and (note := _split_note(column, value)) and column.removesuffix("_name") not in read:
                    items.note(item, note)
                    continue
                is_empty_here = column in self.known and not is_filled(value)  # other records may have it read
                if _names_a_class(column, source) or is_empty_here:
                    continue
                matters = self(column) and is_filled(value) and not _is_a_copy(column, source, {*read, *used})
                if matters and self._refuses(str(column)):
                    items.faults.setdefault(item, _passed_over(str(column), can_be_kept))
                note = unread("column", str(column), matters=matters, can_be_kept=can_be_kept)
                items.note(item, note._replace(cure=self.hints[column]) if column in self.hints else note)


def _passed_over(column: str, can_be_kept: bool) -> Fault:
    problem = "nothing reads this column, and the record may mean something else without it"
    keep = f"hand it on with keep=[{show(column)}], or " if can_be_kept else ""
    cure = (
        "Give it a name that is read with Source(rename=), or act on it with map=. "
        f"If the batch is right without it, {keep}leave it out with Source(drop=[{show(column)}])"
    )
    if column in IMAGE_COLUMNS:
        cure = f"For a chat's images, pass the model's processor in the tokenizer's place. Otherwise: {cure}"
    elif column.removeprefix("rejected_") in IMAGE_COLUMNS:
        cure = (
            "A pair's sides share their prompt and its images. With map=, make a later turn's images parts of that "
            "side's messages, and remove the column where it repeats 'images'. Skip other pairs with on_error='skip'"
        )
    return Fault("unread column", column, problem, cure)


def _is_a_copy(column: str, record: Mapping[str, object], read: Collection[str]) -> bool:
    """Say whether a column that is read has the same text, as when `map` copies a text to another name."""
    text = record[column]
    return isinstance(text, str) and any(isinstance(other := record.get(name), str) and other == text for name in read)


def _names_a_class(column: object, record: Collection[str]) -> bool:
    """A reader adds `label_name` beside a `label`, and a note on the `label` is enough."""
    return str(column).endswith("_name") and str(column).removesuffix("_name") in record


_NAMED_FOR_SPLITS = ("split", "Split", "data_split", "split_name")  # the last also holds a ClassLabel's names
SPLIT_COLUMNS = (*_NAMED_FOR_SPLITS, "set", "subset", "partition", "fold", "dataset", "data_type")
_HELD_OUT = ("validation", "test")


def _split_note(column: str, value: object) -> Note | None:
    """Return the note for an unread column that names a split. One record cannot show that there are other splits."""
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
    """Refuse a source whose notes show that it holds training records as well as held-out ones."""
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

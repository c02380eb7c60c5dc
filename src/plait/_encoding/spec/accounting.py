"""The columns of a record that nothing read."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

from plait._core.errors import Fault, show
from plait._encoding.fields.rows import RecordRows
from plait._encoding.spec.split_columns import split_note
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
        """Whether the column looks as if it matters."""
        return column not in self.hints and seems_to_matter(str(column), self.known, self._words, self.training)

    @cached_property
    def _words(self) -> frozenset[str]:
        return self.needed.words(training=self.training) if self.needed else frozenset()

    def _refuses(self, column: str) -> bool:
        if self.learns and is_weight(column):
            return True
        return self.needed is not None and is_needed(column, self.known, self._words)

    def check_unread(self, rows: RecordRows, also_read: Collection[str], *, can_be_kept: bool) -> None:
        """Once the fields have asked for their columns."""
        read = {top for path in (*rows.asked, *also_read) for top in (path, path.partition(".")[0])}
        for row, record in enumerate(rows.records):
            source, used = (record.source, record.used) if isinstance(record, Adapted) else (record, ())
            if read.issuperset(source):
                continue
            for column, value in source.items():
                if column in read or column in used:
                    continue
                if self.learns and (note := split_note(column, value)) and column.removesuffix("_name") not in read:
                    rows.note(row, note)
                    continue
                if _names_a_class(column, source):
                    continue
                if column in self.known and not is_filled(value):  # other records may have it, and have it read
                    continue
                matters = self(column) and is_filled(value) and not _is_a_copy(column, source, {*read, *used})
                if matters and self._refuses(str(column)):
                    rows.faults.setdefault(row, _passed_over(str(column), can_be_kept))
                note = unread("column", str(column), matters=matters, can_be_kept=can_be_kept)
                rows.note(row, note._replace(cure=self.hints[column]) if column in self.hints else note)


def _passed_over(column: str, can_be_kept: bool) -> Fault:
    problem = "nothing reads this column, and the record may mean something else without it"
    keep = f"hand it on with keep=[{show(column)}], or " if can_be_kept else ""
    cure = (
        "Give it a name that is read with Source(rename=), or act on it with map=. "
        f"If the batch is right without it, {keep}leave it out with Source(drop=[{show(column)}])"
    )
    return Fault("unread column", column, problem, cure)


def _is_a_copy(column: str, record: Mapping[str, object], read: Collection[str]) -> bool:
    """As `map` leaves one behind when it gives a text another name."""
    text = record[column]
    return isinstance(text, str) and any(isinstance(other := record.get(name), str) and other == text for name in read)


def _names_a_class(column: object, record: Collection[str]) -> bool:
    """A reader adds `label_name` beside a `label`, and a note on that one is enough."""
    return str(column).endswith("_name") and str(column).removesuffix("_name") in record

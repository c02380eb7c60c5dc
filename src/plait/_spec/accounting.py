"""The columns of a record that nothing read."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from plait._core.unread import is_filled, seems_to_matter, unread
from plait._fields.rows import Adapted, RecordRows


@dataclass(frozen=True)
class Watch:
    """What makes a column look as if it matters: a near miss of a `known` name, or one of the `words` in its own."""

    known: frozenset[str]
    words: frozenset[str]
    hints: Mapping[str, str]
    training: bool

    def __call__(self, column: str) -> bool:
        return column not in self.hints and seems_to_matter(str(column), self.known, self.words, self.training)

    def note_unread(self, rows: RecordRows, also_read: Collection[str], *, can_be_kept: bool) -> None:
        """Once the fields have asked for their columns."""
        read = {top for path in (*rows.asked, *also_read) for top in (path, path.partition(".")[0])}
        for row, record in enumerate(rows.records):
            source, used = (record.source, record.used) if isinstance(record, Adapted) else (record, ())
            if read.issuperset(source):
                continue
            for column, value in source.items():
                if column in read or column in used or _names_a_class(column, source):
                    continue
                if column in self.known and not is_filled(value):  # other records may have it, and have it read
                    continue
                matters = self(column) and is_filled(value) and not _is_a_copy(column, source, {*read, *used})
                note = unread("column", str(column), matters=matters, can_be_kept=can_be_kept)
                rows.note(row, note._replace(cure=self.hints[column]) if column in self.hints else note)


def _is_a_copy(column: str, record: Mapping[str, object], read: Collection[str]) -> bool:
    """As `map` leaves one behind when it gives a text another name."""
    text = record[column]
    return isinstance(text, str) and any(isinstance(other := record.get(name), str) and other == text for name in read)


def _names_a_class(column: object, record: Collection[str]) -> bool:
    """A reader adds `label_name` beside a `label`, and a note on that one is enough."""
    return str(column).endswith("_name") and str(column).removesuffix("_name") in record

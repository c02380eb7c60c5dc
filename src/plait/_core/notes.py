"""Notes: harmless things that plait found in records, and how often."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

_EXAMPLES = 3
_MOST_KINDS = 200  # kinds name columns, and some files give every record columns of its own


class Note(NamedTuple):
    """Something that changes no result, such as a column that nothing reads. `inspect` shows them all.

    Attributes:
        kind: A few fixed words, by which records are counted.
        cure: Starts with a capital, and has no full stop. An unread column or key that looks harmless has none.
        in_summary: Whether `Summary.notes` has it too. Those that are common in clean data are left out.
    """

    kind: str
    cure: str = ""
    in_summary: bool = False


class CountedNote(NamedTuple):
    """A note, the number of records that have it, and the first few of them."""

    note: Note
    total: int
    records: list[int]


_MORE = Note("more kinds of note than can be listed", "Mend those that are listed, and look again", in_summary=True)


class NoteCounts:
    """Counts notes, in the order in which they first appear."""

    def __init__(self, saved: Iterable[Sequence[object]] = ()) -> None:
        """Start from `saved`, a list of `CountedNote` as JSON gives it back."""
        self._found: dict[Note, CountedNote] = {}
        for note, total, records in saved:
            self.add(Note(*note), total, records)  # type: ignore[misc, arg-type]

    def __iter__(self) -> Iterator[CountedNote]:
        return iter(self._found.values())

    def add(self, note: Note, total: int, records: Sequence[int], first_record: int = 0) -> None:
        """Count `total` more records with this note. `records` are examples, numbered from `first_record`."""
        if note not in self._found and len(self._found) >= _MOST_KINDS and not note.cure:
            return
        if note not in self._found and len(self._found) >= 2 * _MOST_KINDS and note.in_summary:
            note = _MORE
        before = self._found.get(note) or CountedNote(note, 0, [])
        examples = [*before.records, *(first_record + record for record in records[:_EXAMPLES])]
        self._found[note] = CountedNote(note, before.total + total, examples[:_EXAMPLES])

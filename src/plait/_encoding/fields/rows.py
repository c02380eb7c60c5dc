"""Records as fields see them: a column at a time, with a place to report what is wrong."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from plait._core.errors import Fault, show
from plait._core.notes import Note
from plait._input.records import Adapted, Record, lookup, missing, paths_in


class Rows(ABC):
    """`faults` holds the first fault of each record."""

    faults: dict[int, Fault]

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def column(self, path: str, *, inherit: bool = True) -> list[Any]:
        """None where it is missing. With `inherit`, a member that lacks it sees its record's."""

    @abstractmethod
    def owner(self, row: int) -> int:
        """The row's record."""

    @abstractmethod
    def fail(self, row: int, fault: Fault) -> None: ...

    @abstractmethod
    def note(self, row: int, note: Note) -> None: ...

    @abstractmethod
    def present(self, row: int) -> list[str]:
        """The columns that the row has, to suggest one."""

    def fail_missing(self, row: int, column: str) -> None:
        if self.owner(row) not in self.faults:
            self.fail(row, missing(column, self.present(row)))


class RecordRows(Rows):
    """`asked` holds the paths that fields have read, and `notes` the rows that have each note.

    All records have the same adapter, or are faulty and empty, so the one in `adapted` speaks for all.
    """

    def __init__(self, records: Sequence[Record], faults: dict[int, Fault]) -> None:
        self.records, self.faults = records, faults
        self.adapted = next((record for record in records if isinstance(record, Adapted)), None)
        self.asked: set[str] = set()
        self.notes: dict[Note, set[int]] = defaultdict(set)

    def __len__(self) -> int:
        return len(self.records)

    def column(self, path: str, *, inherit: bool = True) -> list[Any]:
        self.asked.add(path)
        if "." in path:
            return [lookup(record, path) for record in self.records]
        return [record.get(path) for record in self.records]

    def inherited(self, path: str) -> list[Any]:
        """The column as a member sees it."""
        is_private = self.adapted is not None and path.partition(".")[0] in self.adapted.private
        return [None] * len(self) if is_private else self.column(path)

    def owner(self, row: int) -> int:
        return row

    def fail(self, row: int, fault: Fault) -> None:
        if row not in self.faults:
            self.faults[row] = fault.in_field(self.source_name(row, fault.field or "") or None)

    def note(self, row: int, note: Note) -> None:
        self.notes[note].add(row)

    def present(self, row: int) -> list[str]:
        record = self.records[row]
        return paths_in(record.source if isinstance(record, Adapted) else record)

    def fail_missing(self, row: int, column: str) -> None:
        super().fail_missing(row, self.source_name(row, column))

    def source_name(self, row: int, column: str) -> str:
        record = self.records[row]
        names = record.names if isinstance(record, Adapted) else {}
        head, bracket, rest = column.partition("[")
        return names.get(column) or names.get(head, head) + bracket + rest


class Subset(Rows):
    """Some rows of others."""

    def __init__(self, rows: Rows, chosen: list[int]) -> None:
        self._rows, self._chosen, self.faults = rows, chosen, rows.faults

    def __len__(self) -> int:
        return len(self._chosen)

    def column(self, path: str, *, inherit: bool = True) -> list[Any]:
        values = self._rows.column(path, inherit=inherit) if self._chosen else []
        return [values[row] for row in self._chosen]

    def owner(self, row: int) -> int:
        return self._rows.owner(self._chosen[row])

    def fail(self, row: int, fault: Fault) -> None:
        self._rows.fail(self._chosen[row], fault)

    def note(self, row: int, note: Note) -> None:
        self._rows.note(self._chosen[row], note)

    def present(self, row: int) -> list[str]:
        return self._rows.present(self._chosen[row])


def read_texts(rows: Rows, column: str, *, optional: bool = False, inherit: bool = True) -> list[str]:
    """A column as text. A number is written out; a faulty value is reported and reads as empty."""
    values = rows.column(column, inherit=inherit)
    for row in [row for row, value in enumerate(values) if type(value) is not str]:
        value, values[row] = values[row], ""
        if value is None or (isinstance(value, float) and value != value):  # pandas writes NaN for nothing
            if not optional:
                rows.fail_missing(row, column)
        elif isinstance(value, str | int | float) and not isinstance(value, bool):
            values[row] = str(value)
        else:
            rows.fail(row, Fault("wrong type", column, f"it must be text, not {show(value)}", "Convert it with map="))
    return values

"""Records, or a group's members, as a node reads them: a column at a time, with a way to report faults."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from plait._core.errors import Fault
from plait._core.notes import Note
from plait._input.file_access import FileAccess, access_of
from plait._input.records import Adapted, Record, lookup, missing, paths_in


class Items(ABC):
    """The records of one chunk, or the members of those records. An item is one of either, by its index.

    Attributes:
        faults: The first fault of each bad record, by the record's index.
    """

    faults: dict[int, Fault]

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def column(self, path: str, *, inherit: bool = True) -> list[Any]:
        """Return a column, with None where it is missing. With `inherit`, a member that lacks it gets its record's."""

    def media_column(self, path: str) -> list[Any]:
        """Return a column of images or arrays. Members get their record's only if none of them has it, even as null."""
        return self.column(path)

    @abstractmethod
    def access(self, item: int, column: str) -> FileAccess:
        """Return which files and URLs the item's value in this column may name."""

    @abstractmethod
    def owner(self, item: int) -> int:
        """Return the index of the item's record."""

    @abstractmethod
    def fail(self, item: int, fault: Fault) -> None: ...

    @abstractmethod
    def note(self, item: int, note: Note) -> None: ...

    @abstractmethod
    def present(self, item: int) -> list[str]:
        """List the columns that the item has, so that an error can suggest one."""

    def fail_missing(self, item: int, column: str) -> None:
        if self.owner(item) not in self.faults:
            self.fail(item, missing(column, self.present(item)))


class RecordItems(Items):
    """The records of one chunk.

    Attributes:
        given: The records as they were before any adapter.
        adapted: One of the records that an adapter made. All have the same adapter, so it stands for all.
        asked: The columns that fields have read so far.
        notes: The records that have each note.
    """

    def __init__(self, records: Sequence[Record], faults: dict[int, Fault], given: Sequence[object]) -> None:
        self.records, self.faults, self.given = records, faults, given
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
        """Return a column as the records' members inherit it."""
        is_private = self.adapted is not None and path.partition(".")[0] in self.adapted.private
        return [None] * len(self) if is_private else self.column(path)

    def access(self, item: int, column: str) -> FileAccess:
        return access_of(self.given[item])

    def owner(self, item: int) -> int:
        return item

    def fail(self, item: int, fault: Fault) -> None:
        if item not in self.faults:
            self.faults[item] = fault.in_field(self.source_name(item, fault.field or "") or None)

    def note(self, item: int, note: Note) -> None:
        self.notes[note].add(item)

    def present(self, item: int) -> list[str]:
        record = self.records[item]
        return paths_in(record.source if isinstance(record, Adapted) else record)

    def fail_missing(self, item: int, column: str) -> None:
        super().fail_missing(item, self.source_name(item, column))

    def source_name(self, item: int, column: str) -> str:
        """Return the name that the user's file has for a column, which an adapter may have renamed."""
        record = self.records[item]
        names = record.names if isinstance(record, Adapted) else {}
        head, bracket, rest = column.partition("[")
        return names.get(column) or names.get(head, head) + bracket + rest


class SomeItems(Items):
    """A selection of other items."""

    def __init__(self, items: Items, chosen: list[int]) -> None:
        self._items, self._chosen, self.faults = items, chosen, items.faults

    def __len__(self) -> int:
        return len(self._chosen)

    def column(self, path: str, *, inherit: bool = True) -> list[Any]:
        values = self._items.column(path, inherit=inherit) if self._chosen else []
        return [values[item] for item in self._chosen]

    def media_column(self, path: str) -> list[Any]:
        values = self._items.media_column(path) if self._chosen else []
        return [values[item] for item in self._chosen]

    def access(self, item: int, column: str) -> FileAccess:
        return self._items.access(self._chosen[item], column)

    def owner(self, item: int) -> int:
        return self._items.owner(self._chosen[item])

    def fail(self, item: int, fault: Fault) -> None:
        self._items.fail(self._chosen[item], fault)

    def note(self, item: int, note: Note) -> None:
        self._items.note(self._chosen[item], note)

    def present(self, item: int) -> list[str]:
        return self._items.present(self._chosen[item])

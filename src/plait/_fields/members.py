"""A group's members as rows, whatever shape their lists have in the record."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate, cycle
from typing import Any, NamedTuple

import numpy as np

from plait._core.errors import Fault, Overlong, show
from plait._core.notes import Note
from plait._core.ragged import Array
from plait._core.unread import is_filled, seems_to_matter, unread
from plait._fields.rows import Record, RecordRows, Rows, lookup, missing, paths_in, refuse_list_as_text
from plait._fields.table import ID_COLUMNS, Table, id_of, id_text
from plait._fields.take import Take

_SEQUENCES = (list, tuple, np.ndarray)
_ID_LIKE = re.compile(r"(?=.*\d)[\w#:./-]{1,64}", re.ASCII)
_ID_LISTS = (*ID_COLUMNS, "text")
_KNOWN_KEYS = frozenset({*ID_COLUMNS, "contents"})


class Block(NamedTuple):
    """The members of one Take in one record: parallel `lists`, or else `objects`."""

    size: int
    lists: dict[str, Any]
    objects: Sequence[Record] = ()

    def column(self, path: str) -> Sequence[Any] | None:
        if self.objects:
            return [lookup(member, path) for member in self.objects]
        if path in self.lists or "." not in path:
            return self.lists.get(path)
        head, _, rest = path.partition(".")
        return [lookup(value, rest) for value in self.lists[head]] if head in self.lists else None


_EMPTY = Block(0, {})


def read_block(records: RecordRows, row: int, take: Take) -> Block:
    record, name = records.records[row], take._columns[0]
    value = lookup(record, name)
    if type(value) is dict and isinstance(take.column, str) and set(map(type, value.values())) == {list}:
        return _parallel(value.copy(), name)  # as ids with scores come, by the million
    if value is None:
        if not take.optional:
            records.fail_missing(row, name)
        return _EMPTY
    refuse_list_as_text(value, name)
    if not isinstance(take.column, str):
        lists = {}
        for own, column in take.column.items():
            if (found := value if column == name else lookup(record, column)) is not None:
                lists[own] = found if isinstance(found, _SEQUENCES) else [found]
    elif isinstance(value, _SEQUENCES):
        if {*map(type, value)} <= {str, int} or not any(isinstance(member, dict) for member in value):
            return Block(len(value), {"text": value})
        return Block(len(value), {}, [member if isinstance(member, dict) else {"text": member} for member in value])
    elif isinstance(value, dict | Mapping):
        lists = {}
        for key, found in value.items():
            if isinstance(found, _SEQUENCES):
                lists[key] = found
            elif found is not None:
                return Block(1, {}, [value])
    else:
        return _EMPTY if take.optional and isinstance(value, str) and not value.strip() else Block(1, {"text": [value]})
    return _parallel(lists, name)


def _parallel(lists: dict[str, Any], name: str) -> Block:
    sizes = set(map(len, lists.values()))
    if len(sizes) > 1:
        problem = f"its parallel lists differ in length: {show({key: len(found) for key, found in lists.items()})}"
        raise Fault("unequal lists", name, problem, "Give each list one entry for each member")
    return Block(sizes.pop(), lists) if sizes else _EMPTY


class Members(Rows):
    """Record by record, Take by Take. A member sees its own columns, then its table row's, then its record's."""

    def __init__(self, records: RecordRows, takes: Sequence[Take]) -> None:
        self._records, self._takes, self.faults = records, takes, records.faults
        records.asked.update(column for take in takes for column in take._columns)
        self._blocks = [self._block(row, take) for row in range(len(records)) for take in takes]
        self._bounds = [0, *accumulate(block.size for block in self._blocks)]
        self.offsets = np.array(self._bounds, np.int64)
        self.table_rows: Array = np.full(len(self), -1)  # each member's row in the linked table
        self._linked_ids: list[str | None] | None = None
        self._linked: Sequence[Record | None] | None = None
        self._table_columns: Collection[str] = ()
        self._asked: set[str] = set()

    def __len__(self) -> int:
        return self._bounds[-1]

    def link(self, name: str, table: Table, table_columns: Collection[str]) -> None:
        """Find the members' rows in the table. A member with a row never inherits `table_columns` from its record."""
        is_named = [take.table == name for take in self._takes] * len(self._records)
        named = np.array(is_named, np.bool_).repeat(np.diff(self.offsets))
        ids: list[Any] = []
        for block, has_ids in zip(self._blocks, is_named, strict=True):
            ids.extend(_pop_ids(block) if has_ids else [None] * block.size)
        if (kinds := set(map(type, ids))) - {str}:
            ids = list(map(str if kinds <= {str, int} else id_text, ids))
        self.table_rows, self._table_columns = table.find(ids), table_columns
        self._linked, self._linked_ids = table.rows(ids, self.table_rows), ids
        for row in (named & (self.table_rows < 0)).nonzero()[0].tolist():
            problem = f"the table {name!r} has no usable row with the id {show(ids[row])}"
            self.fail(row, Fault("unknown id", None, problem, "Add that row, or correct the id"))
        for row in table.overlong(self.table_rows).tolist():
            problem = f"the row {show(ids[row])} of the table {name!r} is over its limit, and too_long='skip'"
            self.fail(row, Overlong("too long", None, problem, "Raise max_length, or pass too_long='cut'"))

    def ids(self) -> list[str | None]:
        """The id by which each member names its table's row, or else the one that it has beside its own text."""
        if self._linked_ids is not None and all(take.table for take in self._takes):
            return self._linked_ids
        own = [id for block in self._blocks for id in _own_ids(block)]
        return [linked or id for linked, id in zip(self._linked_ids, own, strict=True)] if self._linked_ids else own

    def note_bare_ids(self, table: str) -> None:
        """For a group that could take its members from a table, and was given none. One alone may be a year."""
        note = Note(
            "members that look like ids are read as texts",
            f"If they are ids, give their table with tables={{{table!r}: FILE}}, or --table {table}=FILE",
        )
        for record in range(len(self._records)):
            blocks = self._blocks[record * len(self._takes) : (record + 1) * len(self._takes)]
            texts = (text for block in blocks if block.size for text in block.lists.get("text", [""]))
            if sum(block.size for block in blocks) > 1 and all(_ID_LIKE.fullmatch(str(text)) for text in texts):
                self._records.note(record, note)

    def note_unread_keys(self, also_read: Collection[str], *, training: bool) -> None:
        """Going by the first member of each list."""
        read = _KNOWN_KEYS.union(path.partition(".")[0] for path in (*self._asked, *also_read))
        for number, block in enumerate(self._blocks):
            first = block.objects[0] if block.objects else block.lists
            for key in first.keys() - read:
                record, take = divmod(number, len(self._takes))
                name = f"{self._records.source_name(record, self._takes[take]._columns[0])}.{key}"
                is_plain = str(key).isalpha()  # DPR's `title_score` is no score of the passage
                matters = is_plain and is_filled(first[key]) and seems_to_matter(str(key), read, training=training)
                self._records.note(record, unread("column", name, matters=matters))

    def own_column(self, path: str) -> list[Any]:
        self._asked.add(path)
        values: list[Any] = []
        constants = [(take.constants or {}).get(path) for take in self._takes]
        for block, constant in zip(self._blocks, cycle(constants)):
            own = block.column(path) if constant is None else None
            values.extend([constant] * block.size if own is None else own)
        return values

    def has_own(self, paths: Collection[str]) -> Array:
        """Whether each member brings any of these columns itself."""
        found = np.zeros(len(self), np.bool_)
        heads = {*paths, *(path.partition(".")[0] for path in paths)}
        for number, block in enumerate(self._blocks):
            if not block.objects and heads.isdisjoint(block.lists):
                continue
            for own in filter(None, map(block.column, paths)):
                found[self._bounds[number] : self._bounds[number + 1]] |= [value is not None for value in own]
        return found

    def column(self, path: str, *, inherit: bool = True) -> list[Any]:
        values = self.own_column(path)
        if self._linked is not None:
            values = [lookup(row, path) if own is None else own for own, row in zip(values, self._linked, strict=True)]
        if inherit:
            shielded = self.table_rows if path in self._table_columns else None
            for record, value in enumerate(self._records.inherited(path)):
                if value is not None:
                    for row in range(*(self._bounds[n * len(self._takes)] for n in (record, record + 1))):
                        if values[row] is None and (shielded is None or shielded[row] < 0):
                            values[row] = value
        return values

    def owner(self, row: int) -> int:
        return self._place(row)[0] // len(self._takes)

    def fail(self, row: int, fault: Fault) -> None:
        (number, place), record = self._place(row), self.owner(row)
        take, own = self._takes[number % len(self._takes)], fault.field or ""
        column = take._columns[0]
        if not isinstance(take.column, str) and own in take.column:
            field = f"{take.column[own]}[{place}]"
        elif self._records.source_name(record, f"{column}.{own}") != f"{column}.{own}":
            field = f"{column}.{own}[{place}]"
        else:
            field = f"{column}[{place}]" + (f".{own}" if own else "")
        self._records.fail(record, fault.in_field(field))

    def note(self, row: int, note: Note) -> None:
        self._records.note(self.owner(row), note)

    def present(self, row: int) -> list[str]:
        number, place = self._place(row)
        block = self._blocks[number]
        own = paths_in(block.objects[place]) if block.objects else list(block.lists)
        return own + (paths_in(self._linked[row]) if self._linked else [])

    def fail_missing(self, row: int, column: str) -> None:
        if self.owner(row) in self.faults:
            return
        fault, present = missing(column, self.present(row)), self.present(row)
        table = self._takes[self._place(row)[0] % len(self._takes)].table
        if table and self._linked_ids is None and not set(present).isdisjoint(ID_COLUMNS):
            cure = f"Give the table with tables={{{table!r}: FILE}}, or --table {table}=FILE"
            fault = Fault("missing table", None, "the member has an id but no text", cure)
        self.fail(row, fault)

    def _place(self, row: int) -> tuple[int, int]:
        number = bisect_right(self._bounds, row) - 1
        return number, row - self._bounds[number]

    def _block(self, row: int, take: Take) -> Block:
        if row in self.faults:
            return _EMPTY
        try:
            block = read_block(self._records, row, take)
            if take.short == "error" and block.size < take._needed and (block.size or not take.optional):
                problem = f"it has {block.size} of the {take._needed} members needed"
                raise Fault("too few members", take._columns[0], problem, "Add more, or skip it with on_error='skip'")
        except Fault as fault:
            self._records.fail(row, fault)
            return _EMPTY
        return block


def _own_ids(block: Block) -> list[str | None]:
    if block.objects:
        return [None if member.keys().isdisjoint(ID_COLUMNS) else id_of(member) for member in block.objects]
    column = next((name for name in ID_COLUMNS if name in block.lists), None)
    return [None] * block.size if column is None else list(map(id_text, block.lists[column]))


def _pop_ids(block: Block) -> Sequence[Any]:
    """The members' ids. A list of them leaves the block, so that a bare value which served as one is no text."""
    if block.objects:
        return list(map(id_of, block.objects))
    for column in _ID_LISTS:
        if column in block.lists:
            return block.lists.pop(column)
    return [None] * block.size

"""A group's members as rows."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Collection, Sequence
from itertools import accumulate, cycle
from typing import Any

import numpy as np

from plait._core.errors import Fault, TooLong, show
from plait._core.notes import Note
from plait._core.ragged import Array
from plait._encoding.fields.rows import RecordRows, Rows
from plait._encoding.fields.table import Table
from plait._encoding.fields.take import Take
from plait._input.member_lists import (
    NO_MEMBERS,
    SEQUENCES,
    MemberList,
    own_ids,
    parallel_members,
    pop_ids,
    read_members,
)
from plait._input.records import COUNTS_AS, ID_COLUMNS, Record, id_text, lookup, missing, paths_in, refuse_list_as_text
from plait._input.unread import is_filled, is_needed, is_weight, unread

_ID_LIKE = re.compile(r"(?=.*\d)[\w#:./-]{1,64}", re.ASCII)
_LONG_ID = re.compile(r"\d{5}|[\da-f]{16}")
_KNOWN_KEYS = frozenset({*ID_COLUMNS, "contents", COUNTS_AS})
_SCORE = frozenset({"score"})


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
            ids.extend(pop_ids(block) if has_ids else [None] * block.size)
        if (kinds := set(map(type, ids))) - {str}:
            ids = list(map(str if kinds <= {str, int} else id_text, ids))
        self.table_rows, self._table_columns = table.find(ids), table_columns
        self._linked, self._linked_ids = table.rows(ids, self.table_rows), ids
        for row in (named & (self.table_rows < 0)).nonzero()[0].tolist():
            problem = f"the table {name!r} has no usable row with the id {show(ids[row])}"
            self.fail(row, Fault("unknown id", None, problem, "Add that row, or correct the id"))
        for row in table.overlong(self.table_rows).tolist():
            problem = f"the row {show(ids[row])} of the table {name!r} is over its limit, and too_long='skip'"
            self.fail(row, TooLong("too long", None, problem, "Raise max_length, or pass too_long='cut'"))

    def ids(self) -> list[str | None]:
        """The id by which each member names its table's row, or else the one that it has beside its own text."""
        if self._linked_ids is not None and all(take.table for take in self._takes):
            return self._linked_ids
        own = [id for block in self._blocks for id in own_ids(block)]
        return [linked or id for linked, id in zip(self._linked_ids, own, strict=True)] if self._linked_ids else own

    def refuse_bare_ids(self, table: str) -> None:
        """For a group that could take its members from a table, and was given none. One alone may be a year."""
        cure = f"{_give_the_table(table)}. If they are texts, write each as {{'text': ...}}"
        for record in range(len(self._records)):
            blocks = self._blocks[record * len(self._takes) : (record + 1) * len(self._takes)]
            named = [block for block, take in zip(blocks, self._takes, strict=True) if take.table and block.size]
            lists = [block.lists.get("text", [""]) for block in named]
            if not lists or not all(_ID_LIKE.fullmatch(str(text)) for texts in lists for text in texts):
                continue
            first = lists[0][0]
            if sum(map(len, lists)) > 1 or isinstance(first, int) or _LONG_ID.search(str(first)):
                problem = f"its members look like ids, such as {show(first)}, and there is no table"
                self._records.fail(record, Fault("missing table", None, problem, cure))

    def check_unread_keys(self, also_read: Collection[str], kept: Collection[str], *, training: bool) -> None:
        """Count the members' keys that nothing reads, and refuse those that they would be misread without."""
        read = frozenset(path.partition(".")[0] for path in (*self._asked, *also_read))
        kept = {path.partition(".")[0] for path in kept}
        for number, block in enumerate(self._blocks):
            for key in sorted(map(str, block.member_keys() - read - _KNOWN_KEYS)):
                record, take = divmod(number, len(self._takes))
                column = self._records.source_name(record, self._takes[take]._columns[0])
                self._records.note(record, unread("column", f"{column}.{key}", matters=False))
                if column not in kept and self._is_needed(block, key, read, training) and _has(block, key):
                    self._records.fail(record, _passed_over(column, key))

    def _is_needed(self, block: MemberList, key: str, read: frozenset[str], training: bool) -> bool:
        if training and is_weight(key):
            return True
        if (adapted := self._records.adapted) is None:  # the user has named each column that is read
            return False
        if is_needed(key, read - _SCORE, frozenset()):
            return True
        return training and adapted.has_positives and is_needed(key, _SCORE, _SCORE) and not _has(block, "score")

    def own_column(self, path: str) -> list[Any]:
        self._asked.add(path)
        values: list[Any] = []
        constants = [(take.constants or {}).get(path) for take in self._takes]
        pairs = zip(self._takes, constants, strict=True)
        by_column = {take._columns[0]: constant for take, constant in pairs if constant is not None}
        for block, constant in zip(self._blocks, cycle(constants)):
            own = block.column(path) if constant is None else None
            if by_column and any(columns := block.column(COUNTS_AS) or ()):
                own = list(map(by_column.get, columns))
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
            fault = Fault("missing table", None, "the member has an id but no text", _give_the_table(table))
        self.fail(row, fault)

    def _place(self, row: int) -> tuple[int, int]:
        number = bisect_right(self._bounds, row) - 1
        return number, row - self._bounds[number]

    def _block(self, row: int, take: Take) -> MemberList:
        if row in self.faults:
            return NO_MEMBERS
        try:
            block = read_block(self._records, row, take)
            if take.short == "error" and block.size < take._needed and (block.size or not take.optional):
                problem = f"it has {block.size} of the {take._needed} members needed"
                raise Fault("too few members", take._columns[0], problem, "Add more, or skip it with on_error='skip'")
        except Fault as fault:
            self._records.fail(row, fault)
            return NO_MEMBERS
        return block


def _has(block: MemberList, key: str) -> bool:
    values = block.column(key)
    return values is not None and any(map(is_filled, values))


def _give_the_table(table: str) -> str:
    return f"Give the table with tables={{{table!r}: FILE}}, or --table {table}=FILE"


def _passed_over(column: str, key: str) -> Fault:
    problem = "nothing reads this key, and the members may mean something else without it"
    cure = f"Rename or remove it with map=, or hand the list on with keep=[{show(column)}]"
    return Fault("unread column", f"{column}.{key}", problem, cure)


def read_block(records: RecordRows, row: int, take: Take) -> MemberList:
    record, name = records.records[row], take._columns[0]
    value = lookup(record, name)
    if value is None:
        if not take.optional:
            records.fail_missing(row, name)
        return NO_MEMBERS
    if isinstance(take.column, str):
        is_blank = take.optional and isinstance(value, str) and not value.strip()
        return NO_MEMBERS if is_blank else read_members(value, name)
    refuse_list_as_text(value, name)
    lists = {}
    for own, column in take.column.items():
        if (found := value if column == name else lookup(record, column)) is not None:
            lists[own] = found if isinstance(found, SEQUENCES) else [found]
    return parallel_members(lists, name)

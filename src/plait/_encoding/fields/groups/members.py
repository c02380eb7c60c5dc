"""The members of some records, as items that a group's fields can read."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Collection, Sequence
from itertools import accumulate, cycle
from typing import Any

import numpy as np

from plait._core.errors import Fault, SpecError, TooLong, show
from plait._core.notes import Note
from plait._core.ragged import Array
from plait._encoding.fields.groups.table import Table
from plait._encoding.fields.groups.take import Picker
from plait._encoding.fields.items import Items, RecordItems
from plait._input.file_access import FileAccess, access_of
from plait._input.member_lists import (
    NO_MEMBERS,
    SEQUENCES,
    MemberList,
    own_ids,
    parallel_members,
    pop_ids,
    read_members,
)
from plait._input.records import (
    COUNTS_AS,
    ID_COLUMNS,
    Record,
    has_column,
    id_text,
    lookup,
    missing,
    paths_in,
    refuse_list_as_text,
)
from plait._input.unread import is_filled, is_needed, is_weight, unread

_ID_LIKE = re.compile(r"(?=.*\d)[\w#:./-]{1,64}", re.ASCII)
_LONG_ID = re.compile(r"\d{5}|[\da-f]{16}")
_KNOWN_KEYS = frozenset({*ID_COLUMNS, "contents", COUNTS_AS})
_SCORE = frozenset({"score"})


class MemberItems(Items):
    """The members, record by record and Take by Take.

    A member's column is its own if it has one, or else its table row's, or else its record's.
    """

    def __init__(self, records: RecordItems, pickers: Sequence[Picker]) -> None:
        self._records, self.faults = records, records.faults
        self._takes = [picker.take for picker in pickers]
        self._list_names = [picker.columns[0] for picker in pickers]
        records.asked.update(column for picker in pickers for column in picker.columns)
        self._lists = [self._read_list(record, picker) for record in range(len(records)) for picker in pickers]
        self._bounds = [0, *accumulate(members.size for members in self._lists)]
        self.offsets = np.array(self._bounds, np.int64)
        self.table_rows: Array = np.full(len(self), -1)  # each member's row in the linked table
        self._linked_ids: list[str | None] | None = None
        self._linked: Sequence[Record | None] | None = None
        self._table_columns: Collection[str] = ()
        self._asked: set[str] = set()
        self._gave_own = np.zeros(len(self), np.bool_)  # whether a field has read anything of the member or its row
        self._inherited: dict[int, str] = {}  # by record, the first column that its members took from it

    def __len__(self) -> int:
        return self._bounds[-1]

    def link(self, name: str, table: Table, table_columns: Collection[str]) -> None:
        """Find the members' rows in the table. A member with a row never inherits `table_columns` from its record."""
        is_named = [take.table == name for take in self._takes] * len(self._records)
        named = np.array(is_named, np.bool_).repeat(np.diff(self.offsets))
        ids: list[Any] = []
        for members, has_ids in zip(self._lists, is_named, strict=True):
            ids.extend(pop_ids(members) if has_ids else [None] * members.size)
        if (kinds := set(map(type, ids))) - {str}:
            ids = list(map(str if kinds <= {str, int} else id_text, ids))
        self.table_rows, self._table_columns = table.find(ids), table_columns
        self._linked, self._linked_ids = table.rows(ids, self.table_rows), ids
        for item in (named & (self.table_rows < 0)).nonzero()[0].tolist():
            problem = f"the table {name!r} has no usable row with the id {show(ids[item])}"
            self.fail(item, Fault("unknown id", None, problem, "Add that row, or correct the id"))
        for item in table.too_long(self.table_rows).tolist():
            problem = f"the row {show(ids[item])} of the table {name!r} is over its limit, and too_long='skip'"
            self.fail(item, TooLong("too long", None, problem, "Raise max_length, or pass too_long='cut'"))

    def ids(self) -> list[str | None]:
        """Return the id by which each member names its table's row, or else the id that it has beside its text."""
        if self._linked_ids is not None and all(take.table for take in self._takes):
            return self._linked_ids
        own = [id for members in self._lists for id in own_ids(members)]
        return [linked or id for linked, id in zip(self._linked_ids, own, strict=True)] if self._linked_ids else own

    def refuse_bare_ids(self, table: str) -> None:
        """Fail records whose members look like ids, when the table was not given. One short number may be a year."""
        cure = f"{_give_the_table(table)}. If they are texts, write each as {{'text': ...}}"
        for record in range(len(self._records)):
            lists = self._lists[record * len(self._takes) : (record + 1) * len(self._takes)]
            named = [members for members, take in zip(lists, self._takes, strict=True) if take.table and members.size]
            text_lists = [members.lists.get("text", [""]) for members in named]
            if not text_lists or not all(_ID_LIKE.fullmatch(str(text)) for texts in text_lists for text in texts):
                continue
            first = text_lists[0][0]
            if sum(map(len, text_lists)) > 1 or isinstance(first, int) or _LONG_ID.search(str(first)):
                problem = f"its members look like ids, such as {show(first)}, and there is no table"
                self._records.fail(record, Fault("missing table", None, problem, cure))

    def check_unread_keys(self, also_read: Collection[str], kept: Collection[str], *, training: bool) -> None:
        """Count the members' keys that nothing reads, and refuse those that they would be misread without."""
        read = frozenset(path.partition(".")[0] for path in (*self._asked, *also_read))
        kept = {path.partition(".")[0] for path in kept}
        for number, members in enumerate(self._lists):
            for key in sorted(map(str, members.member_keys() - read - _KNOWN_KEYS)):
                record, role = divmod(number, len(self._takes))
                column = self._records.source_name(record, self._list_names[role])
                self._records.note(record, unread("column", f"{column}.{key}", matters=False))
                if column not in kept and self._is_needed(members, key, read, training) and _has(members, key):
                    self._records.fail(record, _passed_over(column, key))

    def _is_needed(self, members: MemberList, key: str, read: frozenset[str], training: bool) -> bool:
        if training and is_weight(key):
            return True
        if (adapted := self._records.adapted) is None:  # the user has named each column that is read
            return False
        if is_needed(key, read - _SCORE, frozenset()):
            return True
        return training and adapted.has_positives and is_needed(key, _SCORE, _SCORE) and not _has(members, "score")

    def own_column(self, path: str) -> list[Any]:
        """Return a column as the members themselves have it, or as their Take's constants give it."""
        self._asked.add(path)
        values: list[Any] = []
        constants = [(take.constants or {}).get(path) for take in self._takes]
        pairs = zip(self._list_names, constants, strict=True)
        by_column = {name: constant for name, constant in pairs if constant is not None}
        for members, constant in zip(self._lists, cycle(constants)):
            own = members.column(path) if constant is None else None
            if by_column and any(columns := members.column(COUNTS_AS) or ()):
                own = list(map(by_column.get, columns))
            values.extend([constant] * members.size if own is None else own)
        return values

    def has_own(self, paths: Collection[str]) -> Array:
        """Say for each member whether it brings any of these columns itself."""
        found = np.zeros(len(self), np.bool_)
        heads = {*paths, *(path.partition(".")[0] for path in paths)}
        for number, members in enumerate(self._lists):
            if not members.objects and heads.isdisjoint(members.lists):
                continue
            for own in filter(None, map(members.column, paths)):
                found[self._bounds[number] : self._bounds[number + 1]] |= [value is not None for value in own]
        return found

    def column(self, path: str, *, inherit: bool = True) -> list[Any]:
        values = self.own_column(path)
        if self._linked is not None:
            values = [lookup(row, path) if own is None else own for own, row in zip(values, self._linked, strict=True)]
        if not self._gave_own.all():
            self._gave_own |= np.array([value is not None for value in values], np.bool_)
        if inherit:
            self._inherit(path, values, self._records.inherited(path))
        return values

    def media_column(self, path: str) -> list[Any]:
        values, of_records = self.column(path, inherit=False), self._records.inherited(path)
        for record, value in enumerate(of_records):
            if value is not None and self._any_member_has(record, path):
                of_records[record] = None
        self._inherit(path, values, of_records)
        return values

    def _any_member_has(self, record: int, path: str) -> bool:
        first, stop = record * len(self._takes), (record + 1) * len(self._takes)
        own = [member for members in self._lists[first:stop] for member in members.objects or [members.lists]]
        rows = self._linked[self._bounds[first] : self._bounds[stop]] if self._linked else ()
        return any(has_column(each, path) for each in (*own, *rows))

    def refuse_unread_members(self) -> None:
        """Fail the members that are only a copy of their record, since the fields have read nothing of their own."""
        if not self._inherited:
            return
        is_read = self._gave_own | ((self.table_rows >= 0) & bool(self._table_columns))
        for item in (~is_read).nonzero()[0].tolist():
            number, _ = self._locate(item)
            record, role = divmod(number, len(self._takes))
            if record in self.faults or (path := self._inherited.get(record)) is None:
                continue
            members, column = self._lists[number], self._list_names[role]
            if members.size == 1 and column in (path, path.partition(".")[0]):  # the record's column is this member
                continue
            rename = f"as in Take({{{path!r}: {column!r}}})"
            if list(members.lists) == ["text"] and "text" not in self._asked:  # no record with such a list can be right
                raise SpecError(
                    f"Fields see the members of {show(column)} as 'text', which none of them reads, so each member "
                    f"would only repeat its record's {show(path)}. Read 'text', or name the members, {rename}."
                )
            problem = f"no field reads anything of this member, so it would only repeat its record's {show(path)}"
            cure = f"Give it its own {show(path)}, or if the whole member is meant, name it, {rename}"
            self.fail(item, Fault("unread member", None, problem, cure))

    def access(self, item: int, column: str) -> FileAccess:
        """A value from a table's row counts from the table's file, and any other from the record's."""
        row = self._linked[item] if self._linked is not None else None
        if row is not None and lookup(row, column) is not None:
            number = bisect_right(self._bounds, item) - 1
            own = self._lists[number].column(column)
            if own is None or own[item - self._bounds[number]] is None:
                return access_of(row)
        return self._records.access(self.owner(item), column)

    def _inherit(self, path: str, values: list[Any], of_records: list[Any]) -> None:
        """Fill in missing values from the members' records."""
        is_in_table = path in self._table_columns
        bounds = self._bounds[:: len(self._takes)]
        for record, value in enumerate(of_records):
            if value is None:
                continue
            for item in range(bounds[record], bounds[record + 1]):
                if values[item] is None and not (is_in_table and self.table_rows[item] >= 0):
                    values[item] = value
                    self._inherited.setdefault(record, path)

    def owner(self, item: int) -> int:
        return self._locate(item)[0] // len(self._takes)

    def fail(self, item: int, fault: Fault) -> None:
        (number, index), record = self._locate(item), self.owner(item)
        role, own = number % len(self._takes), fault.field or ""
        take, column = self._takes[role], self._list_names[role]
        if not isinstance(take.column, str) and own in take.column:
            field = f"{take.column[own]}[{index}]"
        elif self._records.source_name(record, f"{column}.{own}") != f"{column}.{own}":
            field = f"{column}.{own}[{index}]"
        else:
            field = f"{column}[{index}]" + (f".{own}" if own else "")
        self._records.fail(record, fault.in_field(field))

    def note(self, item: int, note: Note) -> None:
        self._records.note(self.owner(item), note)

    def present(self, item: int) -> list[str]:
        number, index = self._locate(item)
        members = self._lists[number]
        own = paths_in(members.objects[index]) if members.objects else list(members.lists)
        return own + (paths_in(self._linked[item]) if self._linked else [])

    def fail_missing(self, item: int, column: str) -> None:
        if self.owner(item) in self.faults:
            return
        fault, present = missing(column, self.present(item)), self.present(item)
        table = self._takes[self._locate(item)[0] % len(self._takes)].table
        if table and self._linked_ids is None and not set(present).isdisjoint(ID_COLUMNS):
            fault = Fault("missing table", None, "the member has an id but no text", _give_the_table(table))
        self.fail(item, fault)

    def _locate(self, item: int) -> tuple[int, int]:
        """Return the number of a member's list, and its index in that list."""
        number = bisect_right(self._bounds, item) - 1
        return number, item - self._bounds[number]

    def _read_list(self, record: int, picker: Picker) -> MemberList:
        if record in self.faults:
            return NO_MEMBERS
        take = picker.take
        try:
            members = _list_in(self._records, record, picker)
            if take.short == "error" and members.size < picker.needed and (members.size or not take.optional):
                problem = f"it has {members.size} of the {picker.needed} members needed"
                raise Fault("too few members", picker.columns[0], problem, "Add more, or skip it with on_error='skip'")
        except Fault as fault:
            self._records.fail(record, fault)
            return NO_MEMBERS
        return members


def _has(members: MemberList, key: str) -> bool:
    values = members.column(key)
    return values is not None and any(map(is_filled, values))


def _give_the_table(table: str) -> str:
    return f"Give the table with tables={{{table!r}: 'FILE'}}"


def _passed_over(column: str, key: str) -> Fault:
    problem = "nothing reads this key, and the members may mean something else without it"
    cure = f"Rename or remove it with map=, or hand the list on with keep=[{show(column)}]"
    return Fault("unread column", f"{column}.{key}", problem, cure)


def _list_in(records: RecordItems, index: int, picker: Picker) -> MemberList:
    """Read the members that one Take finds in one record."""
    record, take, name = records.records[index], picker.take, picker.columns[0]
    value = lookup(record, name)
    if value is None:
        if not take.optional:
            records.fail_missing(index, name)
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

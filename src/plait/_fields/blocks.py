"""The members of one Take in one record, whatever shape their list has."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from plait._core.dotted import lookup
from plait._core.errors import Fault, show
from plait._fields.rows import Record, RecordRows, refuse_list_as_text
from plait._fields.table import ID_COLUMNS, id_of, id_text
from plait._fields.take import Take

_SEQUENCES = (list, tuple, np.ndarray)
_ID_LISTS = (*ID_COLUMNS, "text")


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

    def as_objects(self) -> Sequence[Record]:
        rows = zip(*self.lists.values(), strict=True)
        return self.objects or [dict(zip(self.lists, values, strict=True)) for values in rows]

    def member_keys(self) -> set[str]:
        return set(self.lists).union(*self.objects)


NO_MEMBERS = Block(0, {})


def read_block(records: RecordRows, row: int, take: Take) -> Block:
    record, name = records.records[row], take._columns[0]
    value = lookup(record, name)
    if value is None:
        if not take.optional:
            records.fail_missing(row, name)
        return NO_MEMBERS
    if isinstance(take.column, str):
        is_blank = take.optional and isinstance(value, str) and not value.strip()
        return NO_MEMBERS if is_blank else block_of(value, name)
    refuse_list_as_text(value, name)
    lists = {}
    for own, column in take.column.items():
        if (found := value if column == name else lookup(record, column)) is not None:
            lists[own] = found if isinstance(found, _SEQUENCES) else [found]
    return _parallel(lists, name)


def block_of(value: Any, column: str) -> Block:
    """One member, a list of them, or an object of parallel lists."""
    if type(value) is dict and set(map(type, value.values())) == {list}:
        return _parallel(value.copy(), column)  # as ids with scores come, by the million
    if isinstance(value, _SEQUENCES):
        if {*map(type, value)} <= {str, int} or not any(isinstance(member, dict) for member in value):
            return Block(len(value), {"text": value})
        return Block(len(value), {}, [member if isinstance(member, dict) else {"text": member} for member in value])
    if not isinstance(value, dict | Mapping):
        refuse_list_as_text(value, column)
        return Block(1, {"text": [value]})
    lists = {key: found for key, found in value.items() if found is not None}
    if all(isinstance(found, _SEQUENCES) for found in lists.values()):
        return _parallel(lists, column)
    return Block(1, {}, [value])


def _parallel(lists: dict[str, Any], name: str) -> Block:
    sizes = set(map(len, lists.values()))
    if len(sizes) > 1:
        problem = f"its parallel lists differ in length: {show({key: len(found) for key, found in lists.items()})}"
        raise Fault("unequal lists", name, problem, "Give each list one entry for each member")
    return Block(sizes.pop(), lists) if sizes else NO_MEMBERS


def own_ids(block: Block) -> list[str | None]:
    if block.objects:
        return [None if member.keys().isdisjoint(ID_COLUMNS) else id_of(member) for member in block.objects]
    column = next((name for name in ID_COLUMNS if name in block.lists), None)
    return [None] * block.size if column is None else list(map(id_text, block.lists[column]))


def pop_ids(block: Block) -> Sequence[Any]:
    """The members' ids. A list of them leaves the block, so that a bare value which served as one is no text."""
    if block.objects:
        return list(map(id_of, block.objects))
    for column in _ID_LISTS:
        if column in block.lists:
            return block.lists.pop(column)
    return [None] * block.size

"""A record's list of members, such as its passages, whatever shape the list has in the file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from plait._core.errors import Fault, show
from plait._input.records import ID_COLUMNS, Record, id_of, id_text, lookup, refuse_list_as_text

SEQUENCES = (list, tuple, np.ndarray)


_ID_LISTS = (*ID_COLUMNS, "text")


class MemberList(NamedTuple):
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


NO_MEMBERS = MemberList(0, {})


def read_members(value: Any, column: str) -> MemberList:
    """One member, a list of them, or an object of parallel lists."""
    if type(value) is dict and set(map(type, value.values())) == {list}:
        return parallel_members(value.copy(), column)  # as ids with scores come, by the million
    if isinstance(value, SEQUENCES):
        if {*map(type, value)} <= {str, int} or not any(isinstance(member, dict) for member in value):
            return MemberList(len(value), {"text": value})
        return MemberList(
            len(value), {}, [member if isinstance(member, dict) else {"text": member} for member in value]
        )
    if not isinstance(value, dict | Mapping):
        refuse_list_as_text(value, column)
        return MemberList(1, {"text": [value]})
    lists = {key: found for key, found in value.items() if found is not None}
    if all(isinstance(found, SEQUENCES) for found in lists.values()):
        return parallel_members(lists, column)
    return MemberList(1, {}, [value])


def parallel_members(lists: dict[str, Any], name: str) -> MemberList:
    sizes = set(map(len, lists.values()))
    if len(sizes) > 1:
        problem = f"its parallel lists differ in length: {show({key: len(found) for key, found in lists.items()})}"
        raise Fault("unequal lists", name, problem, "Give each list one entry for each member")
    return MemberList(sizes.pop(), lists) if sizes else NO_MEMBERS


def own_ids(block: MemberList) -> list[str | None]:
    if block.objects:
        return [None if member.keys().isdisjoint(ID_COLUMNS) else id_of(member) for member in block.objects]
    column = next((name for name in ID_COLUMNS if name in block.lists), None)
    return [None] * block.size if column is None else list(map(id_text, block.lists[column]))


def pop_ids(block: MemberList) -> Sequence[Any]:
    """The members' ids. A list of them leaves the block, so that a bare value which served as one is no text."""
    if block.objects:
        return list(map(id_of, block.objects))
    for column in _ID_LISTS:
        if column in block.lists:
            return block.lists.pop(column)
    return [None] * block.size

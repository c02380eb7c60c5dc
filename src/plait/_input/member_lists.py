"""A record's list of members, such as its passages, whatever shape the list has in the file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from plait._core.errors import Fault, show
from plait._input.records import ID_COLUMNS, Record, id_of, id_text, lookup, refuse_list_as_text

SEQUENCES = (list, tuple, np.ndarray)
_ID_OR_TEXT = (*ID_COLUMNS, "text")


class MemberList(NamedTuple):
    """The members that one Take reads from one record, in either of two forms.

    Attributes:
        lists: A list for each column, as in {"id": [1, 2], "score": [0.5, 0.1]}. Bare values are the list "text".
        objects: Or else a dict for each member.
    """

    size: int
    lists: dict[str, Any]
    objects: Sequence[Record] = ()

    def column(self, path: str) -> Sequence[Any] | None:
        """Return each member's value at a dotted path, or None if the parallel lists have no such column."""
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
    """Read a column that holds one member, a list of members, or an object of parallel lists."""
    if type(value) is dict and set(map(type, value.values())) == {list}:
        return parallel_members(value.copy(), column)  # a fast path for ids with scores, which come by the million
    if isinstance(value, SEQUENCES):
        if {*map(type, value)} <= {str, int} or not any(isinstance(member, dict) for member in value):
            return MemberList(len(value), {"text": value})
        objects = [member if isinstance(member, dict) else {"text": member} for member in value]
        return MemberList(len(value), {}, objects)
    if not isinstance(value, dict | Mapping):
        refuse_list_as_text(value, column)
        return MemberList(1, {"text": [value]})
    lists = {key: found for key, found in value.items() if found is not None}
    if all(isinstance(found, SEQUENCES) for found in lists.values()):
        return parallel_members(lists, column)
    return MemberList(1, {}, [value])


def parallel_members(lists: dict[str, Any], name: str) -> MemberList:
    """Return the members of parallel lists. Refuse lists that differ in length."""
    sizes = set(map(len, lists.values()))
    if len(sizes) > 1:
        problem = f"its parallel lists differ in length: {show({key: len(found) for key, found in lists.items()})}"
        raise Fault("unequal lists", name, problem, "Give each list one entry for each member")
    return MemberList(sizes.pop(), lists) if sizes else NO_MEMBERS


def own_ids(members: MemberList) -> list[str | None]:
    """Return the id that each member has in a column such as `id`, or None for a member without one."""
    if members.objects:
        return [None if member.keys().isdisjoint(ID_COLUMNS) else id_of(member) for member in members.objects]
    column = next((name for name in ID_COLUMNS if name in members.lists), None)
    return [None] * members.size if column is None else list(map(id_text, members.lists[column]))


def pop_ids(members: MemberList) -> Sequence[Any]:
    """Return the ids by which to look the members up in a table. A bare value serves as an id.

    A parallel list of ids is removed from `members`, so that a bare id is not also read as a text.
    """
    if members.objects:
        return list(map(id_of, members.objects))
    for column in _ID_OR_TEXT:
        if column in members.lists:
            return members.lists.pop(column)
    return [None] * members.size

"""A spec's fields beside the stored rows that some records give them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from plait._core.arrays import Arrays
from plait._core.ragged import Array, ranges
from plait._data.dataset import RecordSet
from plait._encoding.fields.groups.group import GroupNode
from plait._encoding.fields.labels.value import Numbers, ValueNode
from plait._encoding.fields.node import Node
from plait._encoding.fields.streams.stream import StreamNode
from plait._encoding.spec.rows import PlanRows


class Scope(NamedTuple):
    """The top-level fields, with a plan's rows, or those of a `group`, with a row a member.

    Each of the stored `rows` has its record's number in `records`, and in a group its Take's in `roles`. If a record
    has several rows, `windows` numbers them.
    """

    data: RecordSet
    nodes: list[Node]
    rows: Array
    records: Array
    group: GroupNode | None = None
    roles: Array | None = None
    windows: Array | None = None

    def rows_of(self, node: Node) -> Array:
        """As that field numbers them."""
        return PlanRows(self.records, self.rows, self.windows).of(node, self.arrays)

    def stored_rows(self, node: StreamNode) -> Array:
        return node.stored_rows(self.arrays, self.rows_of(node))

    @property
    def arrays(self) -> Arrays:
        return self.data.arrays

    @property
    def streams(self) -> list[StreamNode]:
        return [node for node in self.nodes if isinstance(node, StreamNode)]

    def numbers(self, chosen: Array) -> dict[str, Numbers]:
        """What the fields and the added values hold for some of the rows, by name."""
        rows, records = self.rows[chosen], self.records[chosen]
        found = {node.name: node.numbers(self.arrays, rows) for node in self.nodes if isinstance(node, ValueNode)}
        firsts = self.group.candidates.of_records(self.arrays, self.data.locate(records))[0] if self.group else rows
        for (group, name), added in self.data.added.items():
            if group == (self.group.name if self.group else None):
                own_rows = added.rows_of(records, rows - firsts)
                found[name] = Numbers(added.values[own_rows], added.present[own_rows])
        return found


def _top_level(data: RecordSet, rows: PlanRows) -> Scope:
    return Scope(data, data.compiled.nodes, rows.stored, rows.records, windows=rows.windows)


def drawn(data: RecordSet, rows: Array, epoch: int = 0, seed: int = 0) -> Iterator[Scope]:
    """With the members that a loader would give these rows of a plan."""
    scope = _top_level(data, data.find(rows))
    stored, records = scope.rows, scope.records
    yield scope
    for group in data.compiled.groups:
        members, roles = group.candidates.draw(data.arrays, stored, epoch, seed)
        yield Scope(data, group.nodes, members.values, records.repeat(members.lengths), group, roles)


def candidates(data: RecordSet, records: Array) -> Iterator[Scope]:
    """With every member that these records have."""
    stored = data.locate(records)
    yield _top_level(data, data.find(data.rows_of(records)))
    for group in data.compiled.groups:
        roles = range(len(group.takes))
        counts = np.stack([group.candidates.of_role(data.arrays, stored, role)[1] for role in roles], axis=1)
        starts, sizes = group.candidates.of_records(data.arrays, stored)
        member_roles = np.tile(roles, len(records)).repeat(counts.ravel())
        yield Scope(data, group.nodes, ranges(starts, sizes), records.repeat(sizes), group, member_roles)


def name_of(node: Node) -> str:
    return node.path.replace("/", ".")


def beside(node: Node, key: str) -> str:
    """The name of what a stream puts next to itself in the batch."""
    return name_of(node).removesuffix(node.name) + key

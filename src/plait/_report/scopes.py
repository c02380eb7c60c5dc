"""Finding the stored rows that some records have in each field, at the top level of a spec and in its groups."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from plait._core.arrays import Arrays
from plait._core.ragged import Array, ranges
from plait._data.dataset import RecordSet
from plait._encoding.fields.custom import CustomNode
from plait._encoding.fields.groups.group import GroupNode
from plait._encoding.fields.labels.value import Numbers, ValueNode
from plait._encoding.fields.node import Node
from plait._encoding.fields.streams.stream import StreamNode
from plait._encoding.spec.rows import PlanRows


class Scope(NamedTuple):
    """Fields that have the same rows: a spec's top-level fields, or a `group`'s, which have a row for each member.

    Attributes:
        rows: The stored rows.
        records: The number of each row's record.
        roles: In a group, the number of each row's Take.
        windows: If a record has several rows, each row's index within its record.
        epoch, seed: What its crops are drawn by.
    """

    data: RecordSet
    nodes: list[Node]
    rows: Array
    records: Array
    group: GroupNode | None = None
    roles: Array | None = None
    windows: Array | None = None
    epoch: int = 0
    seed: int = 0

    @property
    def arrays(self) -> Arrays:
        return self.data.arrays

    @property
    def streams(self) -> list[StreamNode]:
        return [node for node in self.nodes if isinstance(node, StreamNode)]

    @property
    def custom_nodes(self) -> list[CustomNode]:
        return [node for node in self.nodes if isinstance(node, CustomNode)]

    def rows_of(self, node: Node) -> Array:
        """Return the rows as this field numbers them: by window if it has windows, and otherwise by record."""
        return PlanRows(self.records, self.rows, self.windows).of(node, self.arrays)

    def as_drawn(self, node: StreamNode) -> tuple[Arrays, Array]:
        """Return arrays with the stream's tokens, and each row's stored row there. Equal texts may share one."""
        return node.as_drawn(self.arrays, self.rows_of(node), self.epoch, self.seed)

    def custom_lengths(self) -> dict[str, Array]:
        """Return what the user's own fields say each row takes of a budget, by names such as "text.input_ids"."""
        return {
            f"{name_of(node)}.{entry}": lengths
            for node in self.custom_nodes
            for entry, lengths in node.lengths(self.arrays, self.rows_of(node)).items()
        }

    def numbers(self, indices: Array) -> dict[str, Numbers]:
        """Return, by name, what the `Value` fields and `with_values` hold for the rows at these indices."""
        rows, records = self.rows[indices], self.records[indices]
        found = {node.name: node.numbers(self.arrays, rows) for node in self.nodes if isinstance(node, ValueNode)}
        own_group, first_rows = None, rows
        if self.group:
            own_group = self.group.name
            first_rows, _ = self.group.candidates.of_records(self.arrays, self.data.locate(records))
        for (group, name), added in self.data.added.items():
            if group == own_group:
                own_rows = added.rows_of(records, rows - first_rows)
                found[name] = Numbers(added.values[own_rows], added.present[own_rows])
        return found

    def by_take(self) -> Iterator[tuple[str | None, Scope]]:
        """Yield the name and the members of each Take that has any. Without several Takes, yield None and all rows."""
        if self.group is None or self.roles is None or len(self.group.takes) == 1 or not len(self.rows):
            yield None, self
            return
        for role in np.unique(self.roles).tolist():
            own = self.roles == role
            members = self._replace(rows=self.rows[own], records=self.records[own], roles=self.roles[own])
            yield self.group.list_names[role], members

    def row_label(self, index: int) -> str | None:
        """Name a row within its record, as in "negatives[3]" or "row 1". A record's only row has no name."""
        if self.group is None or self.roles is None:
            return None if self.windows is None else f"row {self.windows[index]}"
        role = int(self.roles[index])
        record = self.data.locate(self.records[index : index + 1])
        starts, _ = self.group.candidates.of_role(self.arrays, record, role)
        return f"{self.group.list_names[role]}[{self.rows[index] - starts[0]}]"

    def row_values(self, index: int) -> dict[str, object]:
        """Return one row's values by name, without the optional values that it lacks."""
        numbers = self.numbers(np.array([index]))
        return {name: values[0].tolist() for name, (values, present) in numbers.items() if present[0]}


def batch_scopes(data: RecordSet, rows: Array, epoch: int = 0, seed: int = 0) -> Iterator[Scope]:
    """Yield the scopes of a batch of these rows of a plan, with the members that a loader would draw."""
    top = _top_level(data, rows)._replace(epoch=epoch, seed=seed)
    yield top
    for group in data.compiled.groups:
        members, roles = group.candidates.draw(data.arrays, top.rows, epoch, seed)
        records = top.records.repeat(members.lengths)
        yield Scope(data, group.nodes, members.values, records, group, roles, epoch=epoch, seed=seed)


def whole_scopes(data: RecordSet, records: Array) -> Iterator[Scope]:
    """Yield the scopes of these records with all their members, drawn or not."""
    yield _top_level(data, data.rows_of(records))
    stored = data.locate(records)
    for group in data.compiled.groups:
        roles = range(len(group.takes))
        counts = np.stack([group.candidates.of_role(data.arrays, stored, role)[1] for role in roles], axis=1)
        starts, sizes = group.candidates.of_records(data.arrays, stored)
        member_roles = np.tile(roles, len(records)).repeat(counts.ravel())
        yield Scope(data, group.nodes, ranges(starts, sizes), records.repeat(sizes), group, member_roles)


def _top_level(data: RecordSet, rows: Array) -> Scope:
    found = data.find(rows)
    return Scope(data, data.compiled.nodes, found.stored, found.records, windows=found.windows)


def name_of(node: Node) -> str:
    """Return the field's name as users write it, such as "passages.text"."""
    return node.path.replace("/", ".")


def name_of_chunks(node: StreamNode) -> str:
    """Return the name of a stream's chunks, which stand beside that stream in the batch."""
    return name_of(node).removesuffix(node.name) + "chunks.text"

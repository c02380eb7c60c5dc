"""A spec's fields beside the stored rows that some records give them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import numpy as np

from plait._core.ragged import Array, ranges
from plait._dataset import Dataset
from plait._fields.group import GroupNode
from plait._fields.node import Node
from plait._fields.stream import StreamNode

SomeNode = TypeVar("SomeNode", bound=Node)


class Scope(NamedTuple):
    """The top-level fields, with a row a record, or those of a `group`, with a row a member."""

    nodes: list[Node]
    rows: Array
    records: Array
    group: GroupNode | None = None
    roles: Array | None = None

    @property
    def streams(self) -> list[StreamNode]:
        return [node for node in self.nodes if isinstance(node, StreamNode)]

    def having(self, kind: type[SomeNode]) -> list[SomeNode]:
        return [node for node in self.nodes if isinstance(node, kind)]


def drawn(data: Dataset, records: Array, epoch: int = 0, seed: int = 0) -> Iterator[Scope]:
    """With the members that a loader would give these records."""
    compiled = data._spec_as_stored._compiled
    yield Scope(compiled.nodes, records, records)
    for group in compiled.groups:
        members, roles = group.pick(data._columns, records, epoch, seed)
        yield Scope(group.nodes, members.values, records.repeat(members.lengths), group, roles)


def candidates(data: Dataset, records: Array) -> Iterator[Scope]:
    """With every member that some epoch could give these records."""
    compiled = data._spec_as_stored._compiled
    yield Scope(compiled.nodes, records, records)
    for group in compiled.groups:
        starts, counts = zip(
            *(group.candidates(data._columns, records, role) for role in range(len(group.takes))), strict=True
        )
        sizes = np.sum(counts, axis=0)
        roles = np.tile(np.arange(len(counts)), len(records)).repeat(np.transpose(counts).ravel())
        yield Scope(group.nodes, ranges(starts[0], sizes), records.repeat(sizes), group, roles)


def name_of(node: Node) -> str:
    return node.path.replace("/", ".")


def beside(node: Node, key: str) -> str:
    """The name of what a stream puts next to itself in the batch."""
    return name_of(node).removesuffix(node.name) + key

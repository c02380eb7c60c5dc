"""A ragged list of members for each record."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from plait._core.arguments import suggests_options
from plait._core.arrays import Arrays
from plait._core.errors import SpecError, show, suggest
from plait._core.footprint import Footprint
from plait._core.padding import IGNORED
from plait._core.ragged import Array, Ragged, owners, ranges, starts_and_lengths
from plait._core.randomness import Epoch, epochs_of_members, hash_with
from plait._encoding.fields.distinct_rows import identities_of
from plait._encoding.fields.drawing import Candidates, Drawn
from plait._encoding.fields.ids import IdColumns
from plait._encoding.fields.known_positives import KnownPositives
from plait._encoding.fields.members import Members
from plait._encoding.fields.node import BatchContext, EncodeState, Field, FieldColumns, FieldPath, Node, RowKeys
from plait._encoding.fields.numbers import read_numbers
from plait._encoding.fields.repeats import leave_out_repeats, refuse_equal_after_cut
from plait._encoding.fields.rows import RecordRows, Rows, Subset
from plait._encoding.fields.scope import combine, compile_fields, lay_out_all, require_distinct
from plait._encoding.fields.stream import StreamNode
from plait._encoding.fields.table import StoredTable, id_keys
from plait._encoding.fields.take import Take
from plait._encoding.fields.text import TextNode
from plait._encoding.fields.value import ValueNode
from plait._encoding.fields.worst_case import worst_footprints


@suggests_options
@dataclass(frozen=True)
class Group(Field):
    """Members from each of `takes` in turn, each with its own `fields`.

    The batch is flat over the members. Records with 3 and 1 of them give `sizes` [3, 1] and `owner` [0, 0, 0, 1];
    `role` numbers each member's Take, and `key` is equal for members with equal tokens, or -100 in a filler.

    Args:
        positives_of: The stream or value that holds a record's query. The group then has `positives`: the keys of
            all members of the first Take, drawn or not, in all the dataset's records with that query.
        spread: In inference, a record that alone is over a loader's `max_tokens` becomes a row for each member. It
            suits members that are scored one by one. `collect(..., group=)` puts them together again.
    """

    takes: Take | Sequence[Take]
    fields: Mapping[str, Field]
    _: KW_ONLY
    positives_of: str | None = None
    spread: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.takes, list):
            object.__setattr__(self, "takes", list(self.takes))
        if isinstance(self.fields, Mapping):
            object.__setattr__(self, "fields", dict(self.fields))

    def _compile(self, where: FieldPath) -> GroupNode:
        return GroupNode(self, where)

    def _as_stored(self) -> Group:
        takes = [self.takes] if isinstance(self.takes, Take) else self.takes
        fields = {name: field._as_stored() for name, field in self.fields.items()}
        return Group([take._as_stored() for take in takes], fields)


class GroupNode(Node):
    """Stores every candidate member. Its own `nodes` have a row for each of those."""

    def __init__(self, field: Group, where: FieldPath) -> None:
        super().__init__(where)
        takes = [field.takes] if isinstance(field.takes, Take) else list(field.takes)
        if not takes or not all(isinstance(take, Take) for take in takes):
            raise SpecError(f"The group {self.name!r} needs a list of Takes, not {show(field.takes)}.")
        if where.in_group:
            raise SpecError(f"The group {self.name!r} is inside another. Flatten the members with map=.")
        self._declared_takes = takes
        # Of several lists the first holds the right answers, which inference may lack if it has other members.
        self._needs_any = where.inference and len(takes) > 1 and not takes[0].optional
        if where.inference:
            takes = [replace(take, count=None, pick="first", sort=None, short="keep", ranks=None) for take in takes]
            takes[0] = replace(takes[0], optional=takes[0].optional or self._needs_any)
        tables = {take.table for take in takes if take.table}
        if len(tables) > 1:
            raise SpecError(f"The group {self.name!r} names the tables {sorted(tables)}, but a group takes one.")
        self.takes, self.table = takes, next(iter(tables), None)
        self.spreads = field.spread and where.inference
        self.list_names = [take._columns[0] for take in takes]
        self.candidates, self.ids = Candidates(self.path, takes), IdColumns(self.path)
        self._positives_of, self._known = field.positives_of, KnownPositives(self.path)
        self._query: StreamNode | ValueNode | None = None
        self.nodes = compile_fields(field.fields, replace(where, path=f"{self.path}/"))
        own_keys = ["sizes", "owner", "role", "key", *["positives"] * bool(field.positives_of)]
        self.member_entries = [*own_keys, *(key for node in self.nodes for key in node.keys)]
        require_distinct(self.member_entries, f"The group {self.name!r}")
        self.reads = {column: True for node in self.nodes for column in node.reads}
        self.reads |= {column: take.optional for take in takes for column in take._columns}
        self.also_reads = tuple(column for node in self.nodes for column in node.also_reads)
        self._fields_vary = any(node.varies for node in self.nodes)
        self.varies = self._fields_vary or any(take._varies for take in takes)
        self.token_columns = (self.ids.text, *(name for node in self.nodes for name in node.token_columns))

    def meet(self, siblings: Sequence[Node]) -> None:
        others = {node.name: node for node in siblings if isinstance(node, StreamNode | ValueNode)}
        if self._positives_of is not None and self._positives_of not in others:
            raise SpecError(
                f"positives_of must name a stream or a value beside {self.name!r}, not {show(self._positives_of)}. "
                f"{suggest(self._positives_of, others)}."
            )
        self._query = others.get(self._positives_of or "")

    @property
    def reads_today(self) -> bool:
        return any(node.reads_today for node in self.nodes)

    def encode(self, rows: Rows, state: EncodeState) -> FieldColumns:
        assert isinstance(rows, RecordRows)
        members, table = Members(rows, self.takes), state.tables.get(self.table or "")
        from_table = [node for node in self.nodes if table and node.path in table.streams]
        table_columns = {column for node in from_table for column in node.reads}
        if self.table and table:
            members.link(self.table, table, table_columns)
        elif self.table:
            members.refuse_bare_ids(self.table)
        encoded = [
            _encode_with_table(node, members, table, state)
            if isinstance(table, StoredTable) and isinstance(node, StreamNode) and node in from_table
            else node.encode(members, state)
            for node in self.nodes
        ]
        columns = {name: values for each in encoded for name, values in each.columns.items()}
        columns[self.candidates.offsets] = members.offsets
        if self.candidates.is_sorted:
            columns[self.candidates.order] = self._order(members)
        table_rows = members.table_rows if isinstance(table, StoredTable) else np.full(len(members), -1)
        columns |= self.ids.encode_members(members.ids(), table_rows, state.deduplicator(self.path))

        sort_columns = [take._sort_column for take in self._declared_takes]
        members.check_unread_keys([*sort_columns, *table_columns], state.kept, training=not self.where.inference)
        by_record = members.offsets[:: len(self.takes)]
        if len(self.takes) > 1:
            columns |= leave_out_repeats(rows, self._judged_keys(rows, members, encoded), self.candidates, columns)
        if rows.adapted is not None and rows.adapted.members_differ:
            for node, own in zip(self.nodes, encoded, strict=True):
                if isinstance(node, TextNode) and own.row_keys:
                    refuse_equal_after_cut(rows, by_record, own.row_keys, columns[node.names.ref])
        if self._needs_any:
            for row in (np.diff(by_record) == 0).nonzero()[0].tolist():
                rows.fail_missing(row, self.list_names[0])
        return FieldColumns(columns, self._record_keys(encoded, columns, by_record) if state.needs_keys else None)

    def _judged_keys(self, rows: RecordRows, members: Members, encoded: list[FieldColumns]) -> Array | None:
        """Equal for members that a model sees alike. None unless a positive is to be told from negatives."""
        if self.where.inference or rows.adapted is None or not rows.adapted.has_positives:
            return None
        constants = {column for take in self.takes for column in take.constants or ()}
        if not constants:
            return combine(encoded, len(members)).keys
        texts = (column for node in self.nodes if isinstance(node, TextNode) for column in node.slots)
        values = [[str(value or "") for value in members.column(name)] for name in texts if name not in constants]
        return id_keys(identities_of(values, len(members)))  # the rows differ in their answers

    def _record_keys(self, encoded: list[FieldColumns], columns: Arrays, by_record: Array) -> RowKeys:
        keys, cut = combine(encoded, by_record[-1])
        if not any(each.row_keys for each in encoded):  # a group without streams goes by its values
            keys = self.member_keys(columns, np.arange(by_record[-1]))
        return RowKeys(keys, cut).folded(by_record)

    def _order(self, members: Members) -> Array:
        sizes = np.diff(members.offsets)
        block, places, values = owners(sizes), ranges(0, sizes), np.zeros(len(members))
        for role, take in enumerate(self.takes):
            if take.sort:
                chosen = (block % len(self.takes) == role).nonzero()[0]
                numbers, _ = read_numbers(Subset(members, chosen.tolist()), take._sort_column, "float64")
                values[chosen] = -numbers if take.sort.startswith("-") else numbers
                if take._picks_before_sorting:
                    values[chosen[places[chosen] >= (take.count or 0)]] = np.inf
        return places[np.lexsort((values, block))].astype(np.int32)

    def draw(self, columns: Arrays, records: Array, epoch: Epoch, seed: int, only: Array | None = None) -> Drawn:
        """`only` has, for each of the records, the place of the one member that it gets, or -1 for all."""
        if only is None:
            rows, roles = self.candidates.draw(columns, records, epoch, seed)
        else:
            rows, roles = self.candidates.one_or_all(columns, records, only)
        keys = self.member_keys(columns, rows.values).view(np.int64)
        return Drawn(rows.offsets, rows.lengths, rows.values, roles, keys)

    def member_keys(self, columns: Arrays, rows: Array) -> Array:
        """By their streams; in a group with none, by their values."""
        streams = [node for node in self.nodes if isinstance(node, StreamNode)]
        found = [keys for node in streams or self.nodes if (keys := node.content_keys(columns, rows)) is not None]
        keys = found[0] if found else np.zeros(len(rows), np.uint64)
        for other in found[1:]:
            keys = hash_with(keys, other)
        return keys

    def distinct_keys(self, columns: Arrays, rows: Array) -> Ragged:
        """Those of all members of the first Take."""
        starts, counts = self.candidates.of_role(columns, rows, 0)
        return Ragged.from_lengths(self.member_keys(columns, ranges(starts, counts)), counts)

    def dataset_columns(self, columns: Arrays, rows: Array) -> dict[str, Array]:
        if self._query is None:
            return {}
        queries = self._query.content_keys(columns, rows)
        return self._known.index(queries, lambda places: self.distinct_keys(columns, rows[places]))

    def lay_out(self, rows: Array, batch: BatchContext, out: dict[str, Any]) -> None:
        drawn: Drawn = batch.members[self.name]
        # Copies, so that a batch does not keep its neighbours' members alive or share memory with them.
        group: dict[str, Any] = {
            "sizes": drawn.sizes.copy(),
            "owner": owners(drawn.sizes),
            "role": drawn.roles.copy(),
            "key": np.full_like(drawn.keys, IGNORED) if batch.filler else drawn.keys.copy(),
        }
        if self._query:
            queries, own = self._query.content_keys(batch.columns, rows), self.distinct_keys(batch.columns, rows)
            group["positives"] = self._known.lay_out(batch.columns, queries, own)
        members = replace(batch, epoch=epochs_of_members(batch.epoch, drawn.sizes)) if self._fields_vary else batch
        out[self.name] = lay_out_all(self.nodes, drawn.rows, members, group)

    def footprints(self, columns: Arrays, rows: Array, epoch: Epoch | None, seed: int) -> dict[str, Footprint]:
        if epoch is None and self.varies:
            return worst_footprints(self.nodes, self.candidates, columns, rows)
        members, _ = self.candidates.draw(columns, rows, 0 if epoch is None else epoch, seed)
        return self.footprints_of(columns, members, epoch, seed)

    def footprints_of(self, columns: Arrays, members: Ragged, epoch: Epoch | None, seed: int) -> dict[str, Footprint]:
        epoch = None if epoch is None else epochs_of_members(epoch, members.lengths)
        return {
            path: replace(
                stream,
                rows=Ragged(stream.rows, members.offsets).reduce(np.add),
                longest=Ragged(stream.longest, members.offsets).reduce(np.maximum),
                tokens=Ragged(stream.tokens, members.offsets).reduce(np.add),
            )
            for node in self.nodes
            for path, stream in node.footprints(columns, members.values, epoch, seed).items()
        }


def _encode_with_table(node: StreamNode, members: Members, table: StoredTable, state: EncodeState) -> FieldColumns:
    """Point at the table's encoded rows, and encode only the members that bring their own text."""
    names, count = node.names, len(members)
    inline = ((members.table_rows < 0) | members.has_own(node.reads)).nonzero()[0]
    columns, own = node.encode(Subset(members, inline.tolist()), state)
    assert own is not None
    refs, keys, cut = np.zeros(count, np.int32), np.zeros(count, np.uint64), np.zeros(count, np.bool_)
    if len(inline) < count:
        stored = table.stored_rows(np.maximum(members.table_rows, 0))
        refs, keys = ~stored.astype(np.int32), table.columns[names.key][stored]
        cut = starts_and_lengths(table.columns[f"{names.cuts}.offsets"], stored)[1] > 0
    refs[inline], keys[inline], cut[inline] = columns[names.ref], own.keys, own.cut
    return FieldColumns(columns | {names.ref: refs}, RowKeys(keys, cut))

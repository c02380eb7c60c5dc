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
from plait._encoding.fields.compiling import combine_keys, compile_fields, require_unique
from plait._encoding.fields.custom import CustomNode
from plait._encoding.fields.field import BuiltInField, Field
from plait._encoding.fields.groups.candidates import Candidates, DrawnMembers, worst_footprints
from plait._encoding.fields.groups.ids import IdArrays, id_keys
from plait._encoding.fields.groups.members import MemberItems
from plait._encoding.fields.groups.positives import KnownPositives, leave_out_repeats, refuse_equal_after_cut
from plait._encoding.fields.groups.table import StoredTable
from plait._encoding.fields.groups.take import Picker, Take, checked_takes, takes_for_inference
from plait._encoding.fields.items import Items, RecordItems, SomeItems
from plait._encoding.fields.labels.value import ValueNode
from plait._encoding.fields.node import (
    BatchContext,
    ContentKeys,
    EncodeState,
    FieldArrays,
    Node,
    Placement,
    as_stored,
    compile_field,
)
from plait._encoding.fields.reading import read_numbers
from plait._encoding.fields.streams.crops import CroppedNode
from plait._encoding.fields.streams.stream import StreamNode
from plait._encoding.fields.streams.text import is_text
from plait._encoding.fields.streams.unique_rows import identities_of
from plait._encoding.fields.subjects import common_subjects


@suggests_options
@dataclass(frozen=True)
class Group(BuiltInField):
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


@as_stored.register
def _as_stored(field: Group) -> Group:
    takes = [field.takes] if isinstance(field.takes, Take) else field.takes
    fields = {name: as_stored(inner) for name, inner in field.fields.items()}
    return Group([Picker(take).stored_take() for take in takes], fields)


@compile_field.register(Group)
class GroupNode(Node):
    """Stores every member of every record as a candidate. Its own `nodes` have a row for each candidate.

    Attributes:
        takes: The field's or, in inference, ones that take all members.
        member_entries: The keys of its dict in the batch.
        query: The node that `positives_of` names.
    """

    def __init__(self, field: Group, where: Placement) -> None:
        super().__init__(where)
        if where.in_group:
            raise SpecError(f"The group {self.name!r} is inside another. Flatten the members with map=.")
        self.field, declared = field, checked_takes(field.takes, self.name)
        # Of several lists the first holds the right answers, which inference may lack if it has other members.
        self._needs_any = where.inference and len(declared) > 1 and not declared[0].optional
        self.takes = takes_for_inference(declared, self._needs_any) if where.inference else declared
        self.pickers = list(map(Picker, self.takes))
        self._declared_sort_columns = [Picker(take).sort_column for take in declared]
        tables = {take.table for take in declared if take.table}
        if len(tables) > 1:
            raise SpecError(f"The group {self.name!r} names the tables {sorted(tables)}, but a group takes one.")
        self.table = next(iter(tables), None)
        self.spreads = field.spread and where.inference
        self.list_names = [picker.columns[0] for picker in self.pickers]
        self.candidates, self.ids = Candidates(self.path, self.pickers), IdArrays(self.path)

        self.nodes = compile_fields(field.fields, replace(where, path=f"{self.path}/"))
        takes_one_twice = any(take.pick == "first" and declared.count(take) > 1 for take in declared)
        if takes_one_twice and any(isinstance(node, CroppedNode) for node in self.nodes):
            raise SpecError(f"The equal Takes of {self.name!r} would get equal crops. Use a stream for each crop.")
        self.member_entries = ["sizes", "owner", "role", "key"]
        self.query, self._known = _find_query(field, where), KnownPositives(self.path)
        if self.query:
            self.member_entries.append("positives")
        self.member_entries += [key for node in self.nodes for key in node.keys]
        require_unique(self.member_entries, f"The group {self.name!r}")

        reads = {column: True for node in self.nodes for column in node.reads}
        self.reads = reads | {column: picker.take.optional for picker in self.pickers for column in picker.columns}
        self.also_reads = tuple(column for node in self.nodes for column in node.also_reads)
        self.reads_images = any(node.reads_images for node in self.nodes)
        self.subject_names = tuple(name for node in self.nodes for name in node.subject_names)
        self._fields_vary = any(node.varies for node in self.nodes)
        self.varies = self._fields_vary or any(picker.varies for picker in self.pickers)
        self.token_arrays = (self.ids.text, *(name for node in self.nodes for name in node.token_arrays))

    def encode(self, items: Items, state: EncodeState) -> FieldArrays:
        assert isinstance(items, RecordItems)
        members, table = MemberItems(items, self.pickers), state.tables.get(self.table or "")
        from_table = [node for node in self.nodes if table and node.path in table.streams]
        table_columns = {column for node in from_table for column in node.reads}
        if self.table and table:
            members.link(self.table, table, table_columns)
        elif self.table:
            members.refuse_bare_ids(self.table)

        encoded = []
        for node in self.nodes:
            if isinstance(table, StoredTable) and isinstance(node, StreamNode) and node in from_table:
                encoded.append(_encode_with_table(node, members, table, state))
            else:
                encoded.append(node.encode(members, state))
        if not (self.where.inference and any(map(_reads_less_in_inference, self.nodes))):
            members.refuse_unread_members()
        arrays = {name: values for each in encoded for name, values in each.arrays.items()}
        arrays[self.candidates.offsets] = members.offsets
        if self.candidates.is_sorted:
            arrays[self.candidates.order] = self._order(members)
        table_rows = members.table_rows if isinstance(table, StoredTable) else np.full(len(members), -1)
        arrays |= self.ids.encode_members(members.ids(), table_rows, state.deduplicator(self.path))

        also_read = [*self._declared_sort_columns, *table_columns]
        members.check_unread_keys(also_read, state.kept, training=not self.where.inference)
        if len(self.takes) > 1:
            arrays |= leave_out_repeats(items, self._judged_keys(items, members, encoded), self.candidates, arrays)
        by_record = members.offsets[:: len(self.takes)]
        if items.adapted is not None and items.adapted.members_differ:
            for node, own in zip(self.nodes, encoded, strict=True):
                if is_text(node) and own.keys:
                    refuse_equal_after_cut(items, by_record, own.keys, arrays[node.names.ref])
        if self._needs_any:
            for record in (np.diff(by_record) == 0).nonzero()[0].tolist():
                items.fail_missing(record, self.list_names[0])
        return FieldArrays(arrays, self._record_keys(encoded, arrays, by_record, state) if state.needs_keys else None)

    def _judged_keys(self, items: RecordItems, members: MemberItems, encoded: list[FieldArrays]) -> Array | None:
        """Return a hash that is equal for members that a model sees alike. None unless the first Take has positives."""
        if self.where.inference or items.adapted is None or not items.adapted.has_positives:
            return None
        keyed = [node for node, own in zip(self.nodes, encoded, strict=True) if own.keys]
        if not keyed:
            return None
        constants = {column for take in self.takes for column in take.constants or ()}
        if not constants or any(isinstance(node, CustomNode) for node in keyed):
            return combine_keys(encoded, len(members)).keys
        texts = (column for node in self.nodes if is_text(node) for column in node.renderer.slots)
        values = [[str(value or "") for value in members.column(name)] for name in texts if name not in constants]
        return id_keys(identities_of(values, len(members)))  # the rows differ in their answers

    def _record_keys(
        self, encoded: list[FieldArrays], arrays: Arrays, by_record: Array, state: EncodeState
    ) -> ContentKeys:
        keys, cut = combine_keys(encoded, by_record[-1])
        if not any(each.keys for each in encoded):  # a group without streams goes by its values
            # Refs count earlier chunks too, and a bad member's is 0 even if no row is stored.
            own = [node for node in self.nodes if isinstance(node, CustomNode)]
            all_keys = {node.key_array: np.append(state.deduplicator(node.path).keys, np.uint64(0)) for node in own}
            keys = self.member_keys({**arrays, **all_keys}, np.arange(by_record[-1]))
        return ContentKeys(keys, cut).folded(by_record)

    def _order(self, members: MemberItems) -> Array:
        """Sort each list by its Take's column. Return, for each rank, the index of the member that has it."""
        sizes = np.diff(members.offsets)
        lists, indices, values = owners(sizes), ranges(0, sizes), np.zeros(len(members))
        for role, picker in enumerate(self.pickers):
            if sort := picker.take.sort:
                chosen = (lists % len(self.takes) == role).nonzero()[0]
                numbers, _ = read_numbers(SomeItems(members, chosen.tolist()), picker.sort_column, "float64")
                values[chosen] = -numbers if sort.startswith("-") else numbers
                if picker.picks_before_sorting:
                    values[chosen[indices[chosen] >= (picker.take.count or 0)]] = np.inf
        return indices[np.lexsort((values, lists))].astype(np.int32)

    def draw(self, arrays: Arrays, records: Array, epoch: Epoch, seed: int, only: Array | None = None) -> DrawnMembers:
        """Draw the records' members. `only` has the index of the one member that each record gets, or -1 for all."""
        if only is None:
            rows, roles = self.candidates.draw(arrays, records, epoch, seed)
        else:
            rows, roles = self.candidates.one_or_all(arrays, records, only)
        keys = self.member_keys(arrays, rows.values).view(np.int64)
        return DrawnMembers(rows.offsets, rows.lengths, rows.values, roles, keys)

    def has_tokens(self, arrays: Arrays) -> bool:
        return any(node.has_tokens(arrays) for node in self.nodes)

    def member_keys(self, arrays: Arrays, rows: Array) -> Array:
        """Hash each member by its tokens or, in a group with none, by its values."""
        with_tokens = [node for node in self.nodes if node.has_tokens(arrays)]
        found = [keys for node in with_tokens or self.nodes if (keys := node.content_keys(arrays, rows)) is not None]
        keys = found[0] if found else np.zeros(len(rows), np.uint64)
        for other in found[1:]:
            keys = hash_with(keys, other)
        return keys

    def subjects(self, arrays: Arrays, rows: Array) -> dict[str, Array]:
        """Return those that all of a record's members share, as the two sides of a pair do their prompt's image."""
        if not self.subject_names:
            return {}
        starts, counts = self.candidates.of_records(arrays, rows)
        found = (each for node in self.nodes for each in node.subjects(arrays, ranges(starts, counts)).items())
        return {name: common_subjects(Ragged.from_lengths(keys, counts)) for name, keys in found}

    def positive_keys(self, arrays: Arrays, rows: Array) -> Ragged:
        """Return the keys of all of each record's members of the first Take."""
        starts, counts = self.candidates.of_role(arrays, rows, 0)
        return Ragged.from_lengths(self.member_keys(arrays, ranges(starts, counts)), counts)

    def dataset_arrays(self, arrays: Arrays, rows: Array) -> dict[str, Array]:
        """Return the arrays for `lay_out` that follow from all of a dataset's records, and so are not stored."""
        if self.query is None:
            return {}
        queries = self.query.content_keys(arrays, rows)
        return self._known.index(queries, lambda chosen: self.positive_keys(arrays, rows[chosen]))

    def lay_out(self, rows: Array, batch: BatchContext, out: dict[str, Any]) -> None:
        drawn: DrawnMembers = batch.members[self.name]
        # These are copied, so that a batch does not keep its neighbours' members alive or share memory with them.
        group: dict[str, Any] = {
            "sizes": drawn.sizes.copy(),
            "owner": owners(drawn.sizes),
            "role": drawn.roles.copy(),
            "key": np.full_like(drawn.keys, IGNORED) if batch.filler else drawn.keys.copy(),
        }
        if self.query:
            queries, own = self.query.content_keys(batch.arrays, rows), self.positive_keys(batch.arrays, rows)
            group["positives"] = self._known.lay_out(batch.arrays, queries, own)
        context = self._members_context(rows, drawn, batch) if self._fields_vary else batch
        for node in self.nodes:
            node.lay_out(drawn.rows, context, group)
        out[self.name] = group

    def _members_context(self, rows: Array, drawn: DrawnMembers, batch: BatchContext) -> BatchContext:
        """Give each member its record's epoch, and a key of its own."""
        context = replace(batch, epoch=epochs_of_members(batch.epoch, drawn.sizes))
        if batch.row_keys is not None:
            firsts, _ = self.candidates.of_records(batch.arrays, rows)
            context.row_keys = hash_with(batch.row_keys.repeat(drawn.sizes), drawn.rows - firsts.repeat(drawn.sizes))
        return context

    def footprints(self, arrays: Arrays, rows: Array, epoch: Epoch | None, seed: int) -> dict[str, Footprint]:
        if epoch is None and self.varies:
            return worst_footprints(self.nodes, self.candidates, arrays, rows)
        members, _ = self.candidates.draw(arrays, rows, 0 if epoch is None else epoch, seed)
        return self.footprints_of(arrays, members, epoch, seed)

    def footprints_of(self, arrays: Arrays, members: Ragged, epoch: Epoch | None, seed: int) -> dict[str, Footprint]:
        """Return the room that each record takes with these members."""
        epoch = None if epoch is None else epochs_of_members(epoch, members.lengths)
        return {
            path: replace(
                stream,
                rows=Ragged(stream.rows, members.offsets).reduce(np.add),
                longest=Ragged(stream.longest, members.offsets).reduce(np.maximum),
                tokens=Ragged(stream.tokens, members.offsets).reduce(np.add),
            )
            for node in self.nodes
            for path, stream in node.footprints(arrays, members.values, epoch, seed).items()
        }


def _reads_less_in_inference(node: Node) -> bool:
    """Say whether it may do without an answer or a label, which can be all that a member has of its own."""
    return node.is_prompt if isinstance(node, StreamNode) else not isinstance(node, CustomNode)


def _find_query(field: Group, where: Placement) -> StreamNode | ValueNode | CustomNode | None:
    if field.positives_of is None:
        return None
    others = {
        name: node for name, node in where.beside.items() if isinstance(node, StreamNode | ValueNode | CustomNode)
    }
    if field.positives_of not in others:
        raise SpecError(
            f"positives_of must name a stream or a value beside {where.name!r}, not {show(field.positives_of)}. "
            f"{suggest(field.positives_of, others)}."
        )
    return others[field.positives_of]


def _encode_with_table(node: StreamNode, members: MemberItems, table: StoredTable, state: EncodeState) -> FieldArrays:
    """Point at the table's encoded rows, and encode only the members that bring their own text."""
    names, count = node.names, len(members)
    inline = ((members.table_rows < 0) | members.has_own(node.reads)).nonzero()[0]
    arrays, own = node.encode(SomeItems(members, inline.tolist()), state)
    assert own is not None
    refs, keys, cut = np.zeros(count, np.int32), np.zeros(count, np.uint64), np.zeros(count, np.bool_)
    if len(inline) < count:
        stored = table.stored_rows(np.maximum(members.table_rows, 0))
        refs, keys = ~stored.astype(np.int32), table.arrays[names.key][stored]
        cut = starts_and_lengths(table.arrays[f"{names.cuts}.offsets"], stored)[1] > 0
    refs[inline], keys[inline], cut[inline] = arrays[names.ref], own.keys, own.cut
    return FieldArrays(arrays | {names.ref: refs}, ContentKeys(keys, cut))

"""A ragged list of members for each record."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from plait._core.columns import Columns
from plait._core.errors import SpecError, show
from plait._core.hashing import mix, salt
from plait._core.ragged import Array, Ragged, extents, offsets_of, owners, ranges, side_by_side
from plait._fields.members import Members
from plait._fields.node import Digest, Extent, Field, Node, Part, Scene, Site
from plait._fields.rows import Records, Rows, Subset
from plait._fields.scope import combine, compile_fields, lay_out_all, require_distinct
from plait._fields.stream import StreamNode
from plait._fields.table import StoredTable
from plait._fields.take import Take
from plait._fields.value import read_numbers


@dataclass(frozen=True)
class Group(Field):
    """Members from each of `takes` in turn, each with its own `fields`.

    The batch is flat over the members. Records with 3 and 1 of them give `sizes` [3, 1] and `owner` [0, 0, 0, 1];
    `role` numbers each member's Take, and `key` is equal for members with equal tokens.
    """

    takes: Take | Sequence[Take]
    fields: Mapping[str, Field]

    def __post_init__(self) -> None:
        if isinstance(self.takes, list):
            object.__setattr__(self, "takes", list(self.takes))
        if isinstance(self.fields, Mapping):
            object.__setattr__(self, "fields", dict(self.fields))

    def _compile(self, site: Site) -> GroupNode:
        return GroupNode(self, site)


class Drawn(NamedTuple):
    """The members of some records: each record's bounds and count, and each member's stored row, Take and key."""

    offsets: Array
    sizes: Array
    rows: Array
    roles: Array
    keys: Array

    def between(self, start: int, stop: int) -> Drawn:
        offsets = self.offsets[start : stop + 1]
        members = slice(offsets[0], offsets[-1])
        return Drawn(offsets, self.sizes[start:stop], self.rows[members], self.roles[members], self.keys[members])


class GroupNode(Node):
    """Stores every candidate member in file order, and for a sorted Take their `order`."""

    def __init__(self, field: Group, site: Site) -> None:
        super().__init__(site)
        takes = [field.takes] if isinstance(field.takes, Take) else list(field.takes)
        if not takes or not all(isinstance(take, Take) for take in takes):
            raise SpecError(f"The group {self.name!r} needs a list of Takes, not {show(field.takes)}.")
        if site.in_group:
            raise SpecError(f"The group {self.name!r} is inside another. Flatten the members with map=.")
        self._declared_takes = takes
        # Of several lists the first holds the right answers, which inference may lack if it has other members.
        self._needs_any = site.inference and len(takes) > 1 and not takes[0].optional
        if site.inference:
            takes = [replace(take, count=None, pick="first", sort=None, short="keep") for take in takes]
            takes[0] = replace(takes[0], optional=takes[0].optional or self._needs_any)
        tables = {take.table for take in takes if take.table}
        if len(tables) > 1:
            raise SpecError(f"The group {self.name!r} names the tables {sorted(tables)}, but a group takes one.")
        self.takes, self.table = takes, next(iter(tables), None)
        self.nodes = compile_fields(field.fields, replace(site, path=f"{self.path}/"))
        keys = [key for node in self.nodes for key in node.keys]
        require_distinct(["sizes", "owner", "role", "key", *keys], f"The group {self.name!r}")
        self.reads = {column: True for node in self.nodes for column in node.reads}
        self.reads |= {column: take.optional for take in takes for column in take._columns}
        self.also_reads = tuple(column for node in self.nodes for column in node.also_reads)
        self.varies = any(take._varies for take in takes)
        self._sorted = any(take.sort for take in takes)

    @property
    def reads_today(self) -> bool:
        return any(node.reads_today for node in self.nodes)

    def encode(self, rows: Rows, part: Part) -> Digest | None:
        assert isinstance(rows, Records)
        members, table = Members(rows, self.takes), part.tables.get(self.table or "")
        pooled = [node for node in self.nodes if table and node.path in table.pooled]
        if self.table and table:
            members.link(self.table, table, {column for node in pooled for column in node.reads})
        elif self.table:
            members.note_bare_ids(self.table)
        digests = [
            self._encode_pooled(node, members, table, part)
            if isinstance(table, StoredTable) and node in pooled
            else node.encode(members, part)
            for node in self.nodes
        ]
        part.columns[f"{self.path}.offsets"] = members.offsets
        if self._sorted:
            part.columns[f"{self.path}.order"] = self._order(members)
        sort_columns = [take._sort_column for take in self._declared_takes]
        pooled_columns = [column for node in pooled for column in node.reads]
        members.note_unread_keys([*sort_columns, *pooled_columns], training=not self.site.inference)
        by_record = members.offsets[:: len(self.takes)]
        if self._needs_any:
            for row in (np.diff(by_record) == 0).nonzero()[0].tolist():
                rows.fail_missing(row, self.takes[0]._columns[0])
        if not part.digests:
            return None
        keys, cut = combine(digests, len(members))
        if not any(digests):  # a group without streams goes by its values
            keys = self.member_keys(part.columns, np.arange(len(members)))
        keys = mix(keys, ranges(0, np.diff(by_record)))
        return Digest(Ragged(keys, by_record).reduce(np.add), Ragged(cut, by_record).reduce(np.logical_or))

    def _encode_pooled(self, node: Node, members: Members, table: StoredTable, part: Part) -> Digest:
        """Point at the table's encoded rows, and encode only the members that bring their own text."""
        found = members.table_rows
        assert found is not None
        inline = ((found < 0) | members.has_own(node.reads)).nonzero()[0]
        own = node.encode(Subset(members, inline.tolist()), part)
        assert own is not None
        refs, keys, cut = ~found.astype(np.int32), np.zeros(len(found), np.uint64), np.zeros(len(found), np.bool_)
        if len(inline) < len(found):
            keys = table.columns[f"{node.path}.key"][found]
            cut = extents(table.columns[f"{node.path}.cuts.offsets"], np.maximum(found, 0))[1] > 0
        refs[inline], keys[inline], cut[inline] = part.columns[f"{node.path}.ref"], own.keys, own.cut
        part.columns[f"{node.path}.ref"] = refs
        return Digest(keys, cut)

    def _order(self, members: Members) -> Array:
        """For each stored row, the place in its list of the member that ranks there."""
        sizes = np.diff(members.offsets)
        block, places, values = owners(sizes), ranges(0, sizes), np.zeros(len(members))
        for role, take in enumerate(self.takes):
            if take.sort:
                chosen = (block % len(self.takes) == role).nonzero()[0]
                numbers, _ = read_numbers(Subset(members, chosen.tolist()), take._sort_column, "float64")
                values[chosen] = -numbers if take.sort.startswith("-") else numbers
                if not take.sort_first and take.pick == "first" and take.count is not None:
                    values[chosen[places[chosen] >= take.count]] = np.inf
        return places[np.lexsort((values, block))].astype(np.int32)

    def candidates(self, columns: Columns, records: Array, role: int) -> tuple[Array, Array]:
        """Where each record's members of one Take start, and how many there are."""
        return extents(columns[f"{self.path}.offsets"], records * len(self.takes) + role)

    def pick(self, columns: Columns, records: Array, epoch: int, seed: int) -> tuple[Ragged, Array]:
        """The stored rows of each record's members in this epoch, and their roles."""
        picks = []
        for role, take in enumerate(self.takes):
            starts, available = self.candidates(columns, records, role)
            places = take._first(available, epoch + seed)
            if take.pick == "random":
                keys = mix(columns["/record.key"][records], salt(seed, epoch, self.path, role))
                places = take._at_random(places, available, keys)
            places = take._in_order(places)
            starts = starts.repeat(places.lengths)
            in_file = columns[f"{self.path}.order"][starts + places.values] if self._sorted else places.values
            picks.append(Ragged(starts + in_file, places.offsets))
        return side_by_side(picks, len(records), np.int64)

    def draw(self, columns: Columns, records: Array, epoch: int, seed: int) -> Drawn:
        rows, roles = self.pick(columns, records, epoch, seed)
        return Drawn(
            rows.offsets, rows.lengths, rows.values, roles, self.member_keys(columns, rows.values).view(np.int64)
        )

    def member_keys(self, columns: Columns, rows: Array) -> Array:
        """By their streams; in a group with none, by their values."""
        streams = [node for node in self.nodes if isinstance(node, StreamNode)]
        found = [keys for node in streams or self.nodes if (keys := node.content_keys(columns, rows)) is not None]
        keys = found[0] if found else np.zeros(len(rows), np.uint64)
        for other in found[1:]:
            keys = mix(keys, other)
        return keys

    def places(self, columns: Columns, records: Array, drawn: Drawn) -> Array:
        """Each member's place in its Take's list."""
        return drawn.rows - columns[f"{self.path}.offsets"][records.repeat(drawn.sizes) * len(self.takes) + drawn.roles]

    def lay_out(self, rows: Array, scene: Scene, out: dict[str, Any]) -> None:
        drawn: Drawn = scene.members[self.name]
        # Copies, so that a batch does not keep its neighbours' members alive or share memory with them.
        group = {
            "sizes": drawn.sizes.copy(),
            "owner": owners(drawn.sizes),
            "role": drawn.roles.copy(),
            "key": drawn.keys.copy(),
        }
        out[self.name] = lay_out_all(self.nodes, drawn.rows, scene, group)

    def drawn_extents(
        self, columns: Columns, records: Array, epoch: int | None, seed: int
    ) -> Iterator[tuple[str, Extent]]:
        """With no `epoch`, the most that any epoch's members can take."""
        if epoch is None and self.varies:
            yield from self._worst_extents(columns, records)
            return
        members, _ = self.pick(columns, records, epoch or 0, seed)
        for node in self.nodes:
            for path, (layout, *sizes) in node.extents(columns, members.values):
                rows, longest, tokens = (Ragged(size, members.offsets) for size in sizes)
                yield path, Extent(layout, rows.reduce(np.add), longest.reduce(np.maximum), tokens.reduce(np.add))

    def _worst_extents(self, columns: Columns, records: Array) -> Iterator[tuple[str, Extent]]:
        worst: dict[str, Extent] = {}
        fixed, roles = self.pick(columns, records, 0, 0)
        for role, take in enumerate(self.takes):
            starts, available = self.candidates(columns, records, role)
            sizes = take._sizes(available)
            members = ranges(starts, available) if take._varies else fixed.values[roles == role]
            counts = available if take._varies else sizes
            for path, (layout, rows, longest, tokens) in (
                e for node in self.nodes for e in node.extents(columns, members)
            ):
                most = Ragged.from_lengths(longest, counts).reduce(np.maximum)
                rows, tokens = _largest_sum(rows, counts, sizes), _largest_sum(tokens, counts, sizes)
                if before := worst.get(path):
                    rows, most, tokens = rows + before.rows, np.maximum(most, before.longest), tokens + before.tokens
                worst[path] = Extent(layout, rows, most, tokens)
        return iter(worst.items())


def _largest_sum(values: Array, counts: Array, sizes: Array) -> Array:
    """For each record, the sum of `sizes` of its `counts` values, taken from the largest down and round again."""
    descending = ~np.sort(owners(counts) << 32 | ~values.astype(np.uint32)).astype(np.uint32)
    picks = offsets_of(counts)[:-1].repeat(sizes) + ranges(0, sizes) % counts.repeat(sizes)
    return Ragged.from_lengths(descending[picks].astype(np.int64), sizes).reduce(np.add)

"""Records in, arrays out. One encoder takes the chunks of one part of the input, in order."""

from __future__ import annotations

import datetime
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, cast

import numpy as np

from plait._core.arrays import IS_CUT, IS_USABLE, KEPT_COLUMNS, QUERY_KEYS, RECORD_KEYS, Arrays, ragged_arrays
from plait._core.errors import Fault, show
from plait._core.notes import Note
from plait._core.ragged import Array, Ragged
from plait._encoding.fields.compiling import combine_keys
from plait._encoding.fields.custom import CustomNode
from plait._encoding.fields.groups.ids import RECORD_IDS, id_keys
from plait._encoding.fields.groups.table import ACCESS, Table
from plait._encoding.fields.items import RecordItems
from plait._encoding.fields.labels.annotation import Annotation
from plait._encoding.fields.node import EncodeState, Node
from plait._encoding.fields.streams.text import is_text
from plait._encoding.spec.compiled import CompiledSpec
from plait._input.images import as_json
from plait._input.records import ID_COLUMNS, Record, has_column, id_of, lookup, paths_in

SAMPLE = 1000  # the rows of a table that show which streams can be tokenized ahead, without a record


class Encoded(NamedTuple):
    """The arrays of a chunk, in which a faulty record keeps its row.

    Attributes:
        faults: By the record's index, in order.
        notes: The indices of the records with each note, in order.
    """

    arrays: dict[str, Array]
    faults: dict[int, Fault]
    notes: dict[Note, list[int]]


class Encoder:
    """Runs a chunk of records through the spec's adapter, and then through each of its fields."""

    def __init__(
        self,
        compiled: CompiledSpec,
        tables: Mapping[str, Table],
        today: datetime.date,
        *,
        fast: bool,
        needs_keys: bool = True,
    ) -> None:
        self._compiled = compiled
        self._state = EncodeState(tables, fast, needs_keys, today=today, kept=compiled.keep)

    def encode(self, records: Sequence[Record | Fault]) -> Encoded:
        compiled, state = self._compiled, self._state
        state.streams = {}
        items = adapted_items(compiled, records)
        if compiled.adapter and not compiled.inference and (faults_among := compiled.adapter.built_in.faults_among):
            sound = [{} if item in items.faults else record for item, record in enumerate(records)]
            for item, fault in faults_among(cast("list[Record]", sound)).items():
                items.fail(item, fault)
        fields = [node.encode(items, state) for node in compiled.nodes]
        arrays = {name: values for field in fields for name, values in field.arrays.items()}
        _require_equal_rows(compiled, arrays, items)
        compiled.unread_check.check(items, compiled.keep, can_be_kept=True)
        if compiled.keep:
            arrays |= ragged_arrays(KEPT_COLUMNS, self._kept(records, items))
        if compiled.is_table:
            arrays |= RECORD_IDS.encode(list(map(id_of, items.records)))
        if state.needs_keys:
            keys, cut = combine_keys(fields, len(items))
            arrays |= {RECORD_KEYS: keys, IS_CUT: cut, IS_USABLE: _usable(items)}
            if isinstance(compiled.query, str):
                queries = items.column(compiled.query)
                arrays[QUERY_KEYS] = id_keys([" ".join(str(query).casefold().split()) for query in queries])
        return _encoded(arrays, items)

    def _kept(self, records: Sequence[Record | Fault], items: RecordItems) -> Ragged:
        """Return the columns that the spec keeps, as the source has them before any adapter."""
        keep, raw = self._compiled.keep, items_of(records, None)
        required = () if self._compiled.inference else keep  # a label may be among them
        for column in required:
            for item, record in enumerate(raw.records):
                if lookup(record, column) is None and column not in paths_in(record):
                    items.fail_missing(item, column)
        return _as_json_rows(list(zip(*map(raw.column, keep), strict=True)), _plain)


class TableEncoder:
    """Encodes the `streams` with these paths once for each row, and keeps what other fields read as JSON."""

    def __init__(self, compiled: CompiledSpec, table: str, streams: Collection[str], *, fast: bool) -> None:
        self._streams = [node for node in compiled.all_streams.values() if node.path in streams]
        self._groups = [group for group in compiled.groups if group.table == table]
        self._others = raw_columns(compiled, table, streams)
        custom = [node for node in _member_nodes(compiled, table) if isinstance(node, CustomNode)]
        self._media = sorted({column for node in custom for column in node.media_columns})
        self._reads_images = any(group.reads_images for group in self._groups)
        self._adapt = compiled.adapter.table_row if compiled.adapter else None
        self._state, self._unread_check = EncodeState(fast=fast, is_table=True), compiled.unread_check

    def encode(self, records: Sequence[Record | Fault]) -> Encoded:
        items = items_of(records, self._adapt)
        ids = [id_of(record) for record in items.records]
        for row in [row for row, id in enumerate(ids) if id is None]:
            items.fail(row, no_id(items.records[row]))
        arrays: dict[str, Array] = {}
        for group in self._groups:
            arrays |= group.ids.encode(ids)
        for node in self._streams:
            arrays |= node.encode(items, self._state).arrays
            del arrays[node.names.ref]  # members point at the rows by their number
        raw = list(map(self._raw, items.records))
        if self._reads_images:
            raw = [row | {ACCESS: items.access(number, "")} for number, row in enumerate(raw)]
        arrays |= ragged_arrays("/table.raw", _as_json_rows(raw, _with_images if self._reads_images else _plain))
        too_long = np.zeros(len(items), np.bool_)
        too_long[[row for row, fault in items.faults.items() if fault.expected]] = True
        id_keys = arrays[self._groups[0].ids.key]
        arrays |= {"/table.id": id_keys, "/table.usable": _usable(items), "/table.overlong": too_long}
        self._unread_check.check(items, [*self._others, *ID_COLUMNS, "contents"], can_be_kept=False)
        return _encoded(arrays, items)

    def _raw(self, row: Record) -> dict[str, Any]:
        """Return what other fields read. A null image or array stays, so that the record's does not take its place."""
        nulls = {name: None for name in self._media if has_column(row, name)}
        return nulls | {name: value for name in self._others if (value := lookup(row, name)) is not None}


def _require_equal_rows(compiled: CompiledSpec, arrays: Arrays, items: RecordItems) -> None:
    """Fail a record whose streams differ in their windows, since window `n` of one goes with window `n` of another."""
    nodes = [node for node in compiled.nodes if not isinstance(node, Annotation)]
    sizes = {node.name: np.diff(arrays[node.row_bounds]) for node in nodes if node.row_bounds}
    for one, other in pairwise(sizes):
        for item in np.flatnonzero(sizes[one] != sizes[other]).tolist():
            problem = f"it gives {sizes[one][item]} rows in {one!r} and {sizes[other][item]} in {other!r}"
            items.fail(item, Fault("unequal rows", None, problem, "Give both the same windows, or one of them none"))


def raw_columns(compiled: CompiledSpec, table: str, streams: Collection[str]) -> list[str]:
    """List the table's columns that are read by fields other than these streams."""
    reads = (column for node in _member_nodes(compiled, table) if node.path not in streams for column in node.reads)
    return sorted({*reads, *compiled.sort_columns})


def _encoded(arrays: dict[str, Array], items: RecordItems) -> Encoded:
    """Sort the faults and notes. A faulty record is reported for its fault, so it gets no notes."""
    counted = {note: own - items.faults.keys() for note, own in items.notes.items()}
    notes = sorted((sorted(own), note) for note, own in counted.items() if own)
    return Encoded(arrays, dict(sorted(items.faults.items())), {note: own for own, note in notes})


def no_id(row: Record) -> Fault:
    cure = f"Name its id column one of {show(ID_COLUMNS)}; it has {show(list(row))}"
    return Fault("missing column", "id", "the table's row has no id", cure)


def _member_nodes(compiled: CompiledSpec, table: str) -> list[Node]:
    return [node for group in compiled.groups if group.table == table for node in group.nodes]


def table_streams(compiled: CompiledSpec, table: str, sample: Sequence[Record | Fault]) -> tuple[str, ...]:
    """List the streams that read nothing but the table, going by a `sample` of its rows."""
    items = items_of(sample, compiled.adapter.table_row if compiled.adapter else None)

    def is_in_table(column: str) -> bool:
        return any(value is not None for value in items.column(column))

    return tuple(
        node.path
        for node in _member_nodes(compiled, table)
        if is_text(node)
        and node.stands_alone
        and any(map(is_in_table, node.renderer.slots))
        and all(slot.optional or is_in_table(column) for column, slot in node.renderer.slots.items())
    )


def adapted_items(compiled: CompiledSpec, records: Sequence[Any]) -> RecordItems:
    return items_of(records, compiled.adapter.function(inference=compiled.inference) if compiled.adapter else None)


def items_of(records: Sequence[Any], adapt: Any) -> RecordItems:
    """Adapt each record. One that is faulty stays as an empty record."""
    ready: list[Record] = []
    faults = {}
    for item, record in enumerate(records):
        try:
            if isinstance(record, Fault):
                raise record
            if not isinstance(record, dict | Mapping):
                problem = f"a record is an object with named columns, not {show(record)}"
                raise Fault("wrong type", None, problem, "Pass a dict for each")
            ready.append(adapt(record) if adapt else record)
        except Fault as fault:
            faults[item] = fault
            ready.append({})
    return RecordItems(ready, faults, records)


def _usable(items: RecordItems) -> Array:
    usable = np.ones(len(items), np.bool_)
    usable[list(items.faults)] = False
    return usable


def _as_json_rows(values: Sequence[Any], convert: Callable[[Any], Any]) -> Ragged:
    texts = [json.dumps(value, default=convert).encode() if value else b"" for value in values]
    return Ragged.from_lengths(np.frombuffer(b"".join(texts), np.uint8), [len(text) for text in texts])


def _with_images(value: Any) -> Any:
    return as_json(value) or _plain(value)


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)

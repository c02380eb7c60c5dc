"""Records in, columns out. One encoder takes the chunks of one part, in order."""

from __future__ import annotations

import datetime
import json
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from plait._core.arrays import IS_CUT, IS_USABLE, KEPT_COLUMNS, QUERY_KEYS, RECORD_KEYS, Arrays, ragged_arrays
from plait._core.errors import Fault, show
from plait._core.notes import Note
from plait._core.ragged import Array, Ragged
from plait._encoding.fields.ids import RECORD_IDS
from plait._encoding.fields.node import EncodeState, Node
from plait._encoding.fields.rows import RecordRows
from plait._encoding.fields.scope import combine
from plait._encoding.fields.table import Table, id_keys
from plait._encoding.fields.text import TextNode
from plait._encoding.spec.compiled import CompiledSpec
from plait._input.records import ID_COLUMNS, Record, id_of, lookup, paths_in

SAMPLE = 1000  # the rows of a table that show which streams can be tokenized ahead, without a record


class Encoded(NamedTuple):
    """A faulty record keeps its row, with placeholders. `faults` goes by the record's index, in order.

    `notes` has the indices of the records with each note, in order.
    """

    columns: dict[str, Array]
    faults: dict[int, Fault]
    notes: dict[Note, list[int]]


class Encoder:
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
        state.siblings = {}
        rows = rows_of(records, compiled.adapter and compiled.adapter.function(inference=compiled.inference))
        fields = [node.encode(rows, state) for node in compiled.nodes]
        columns = {name: values for field in fields for name, values in field.columns.items()}
        _require_equal_rows(compiled, columns, rows)
        compiled.watch.check_unread(rows, compiled.keep, can_be_kept=True)
        if compiled.keep:
            columns |= ragged_arrays(KEPT_COLUMNS, self._kept(records, rows))
        if compiled.is_table:
            columns |= RECORD_IDS.encode(list(map(id_of, rows.records)))
        if state.needs_keys:
            keys, cut = combine(fields, len(rows))
            columns |= {RECORD_KEYS: keys, IS_CUT: cut, IS_USABLE: _usable(rows)}
            if isinstance(compiled.query, str):
                queries = rows.column(compiled.query)
                columns[QUERY_KEYS] = id_keys([" ".join(str(query).casefold().split()) for query in queries])
        return _encoded(columns, rows)

    def _kept(self, records: Sequence[Record | Fault], rows: RecordRows) -> Ragged:
        """As the source has them, before any adapter."""
        keep, raw = self._compiled.keep, rows_of(records, None)
        for column in () if self._compiled.inference else keep:  # a label may be among them
            for row, record in enumerate(raw.records):
                if lookup(record, column) is None and column not in paths_in(record):
                    rows.fail_missing(row, column)
        return _as_json_rows(list(zip(*map(raw.column, keep), strict=True)))


class TableEncoder:
    """Encodes the `streams` with these paths once for each row, and keeps what other fields read as JSON."""

    def __init__(self, compiled: CompiledSpec, table: str, streams: Collection[str], *, fast: bool) -> None:
        self._streams = [node for node in compiled.all_streams.values() if node.path in streams]
        self._groups = [group for group in compiled.groups if group.table == table]
        self._others = raw_columns(compiled, table, streams)
        self._adapt = compiled.adapter.table_row if compiled.adapter else None
        self._state, self._watch = EncodeState(fast=fast, is_table=True), compiled.watch

    def encode(self, records: Sequence[Record | Fault]) -> Encoded:
        rows = rows_of(records, self._adapt)
        ids = [id_of(record) for record in rows.records]
        for row in [row for row, id in enumerate(ids) if id is None]:
            rows.fail(row, no_id(rows.records[row]))
        columns: dict[str, Array] = {}
        for group in self._groups:
            columns |= group.ids.encode(ids)
        for node in self._streams:
            columns |= node.encode(rows, self._state).columns
            del columns[node.names.ref]  # members point at the rows by their number
        raw = [{name: v for name in self._others if (v := lookup(row, name)) is not None} for row in rows.records]
        columns |= ragged_arrays("/table.raw", _as_json_rows(raw))
        overlong = np.zeros(len(rows), np.bool_)
        overlong[[row for row, fault in rows.faults.items() if fault.expected]] = True
        id_keys = columns[self._groups[0].ids.key]
        columns |= {"/table.id": id_keys, "/table.usable": _usable(rows), "/table.overlong": overlong}
        self._watch.check_unread(rows, [*self._others, *ID_COLUMNS, "contents"], can_be_kept=False)
        return _encoded(columns, rows)


def _require_equal_rows(compiled: CompiledSpec, columns: Arrays, rows: RecordRows) -> None:
    """Window `n` of one stream goes with window `n` of another."""
    sizes = {node.name: np.diff(columns[node.row_bounds]) for node in compiled.streams.values() if node.row_bounds}
    for one, other in pairwise(sizes):
        for row in np.flatnonzero(sizes[one] != sizes[other]).tolist():
            problem = f"it gives {sizes[one][row]} rows in {one!r} and {sizes[other][row]} in {other!r}"
            rows.fail(row, Fault("unequal rows", None, problem, "Give both the same windows, or one of them none"))


def raw_columns(compiled: CompiledSpec, table: str, streams: Collection[str]) -> list[str]:
    """The table's columns that fields other than these streams read."""
    reads = (column for node in _member_nodes(compiled, table) if node.path not in streams for column in node.reads)
    return sorted({*reads, *compiled.sort_columns})


def _encoded(columns: dict[str, Array], rows: RecordRows) -> Encoded:
    """A faulty record is reported as that, so it has no notes."""
    counted = {note: own - rows.faults.keys() for note, own in rows.notes.items()}
    notes = sorted((sorted(own), note) for note, own in counted.items() if own)
    return Encoded(columns, dict(sorted(rows.faults.items())), {note: own for own, note in notes})


def no_id(row: Record) -> Fault:
    cure = f"Name its id column one of {show(ID_COLUMNS)}; it has {show(list(row))}"
    return Fault("missing column", "id", "the table's row has no id", cure)


def _member_nodes(compiled: CompiledSpec, table: str) -> list[Node]:
    return [node for group in compiled.groups if group.table == table for node in group.nodes]


def table_streams(compiled: CompiledSpec, table: str, sample: Sequence[Record | Fault]) -> tuple[str, ...]:
    """The streams that read nothing but the table, going by its first rows."""
    rows = rows_of(sample, compiled.adapter.table_row if compiled.adapter else None)

    def is_in_table(column: str) -> bool:
        return any(value is not None for value in rows.column(column))

    return tuple(
        node.path
        for node in _member_nodes(compiled, table)
        if isinstance(node, TextNode)
        and node.stands_alone
        and any(map(is_in_table, node.slots))
        and all(slot.optional or is_in_table(column) for column, slot in node.slots.items())
    )


def rows_of(records: Sequence[Any], adapt: Any) -> RecordRows:
    ready: list[Record] = []
    faults = {}
    for row, record in enumerate(records):
        try:
            if isinstance(record, Fault):
                raise record
            if not isinstance(record, dict | Mapping):
                problem = f"a record is an object with named columns, not {show(record)}"
                raise Fault("wrong type", None, problem, "Pass a dict for each")
            ready.append(adapt(record) if adapt else record)
        except Fault as fault:
            faults[row] = fault
            ready.append({})
    return RecordRows(ready, faults)


def _usable(rows: RecordRows) -> Array:
    usable = np.ones(len(rows), np.bool_)
    usable[list(rows.faults)] = False
    return usable


def _as_json_rows(values: Sequence[Any]) -> Ragged:
    texts = [json.dumps(value, default=_plain).encode() if value else b"" for value in values]
    return Ragged.from_lengths(np.frombuffer(b"".join(texts), np.uint8), [len(text) for text in texts])


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)

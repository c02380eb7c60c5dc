"""Records in, columns out. One encoder takes the chunks of one part, in order."""

from __future__ import annotations

import datetime
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from plait._core.errors import Fault, show
from plait._core.notes import Note
from plait._core.ragged import Array, Ragged
from plait._core.revision import DEPARTURES
from plait._fields.node import Node, Part, put_ragged
from plait._fields.rows import Adapted, Record, Records, lookup, paths_in
from plait._fields.scope import combine
from plait._fields.table import ID_COLUMNS, Table, id_keys, id_of
from plait._fields.text import TextNode
from plait._spec.compiled import Compiled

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
        self, compiled: Compiled, tables: Mapping[str, Table], today: datetime.date, *, fast: bool, digests: bool = True
    ) -> None:
        self._compiled, self._part = compiled, Part(tables, fast, digests, today=today)

    def encode(self, records: Sequence[Record | Fault]) -> Encoded:
        compiled, part = self._compiled, self._part
        part.columns, part.siblings = {}, {}
        rows = _rows_of(records, compiled.adapter and compiled.adapter.function(inference=compiled.inference))
        digests = [node.encode(rows, part) for node in compiled.nodes]
        compiled.watch.note_unread(rows, compiled.keep, can_be_kept=True)
        if compiled.keep:
            raw = _rows_of(records, None)
            kept = list(zip(*map(raw.column, compiled.keep), strict=True))
            for column in () if compiled.inference else compiled.keep:  # a label may be among them
                for row, record in enumerate(raw.records):
                    if lookup(record, column) is None and column not in paths_in(record):
                        rows.fail_missing(row, column)
            put_ragged(part.columns, "/record.raw", _as_json_rows(kept))
        if part.digests:
            keys, cut = combine(digests, len(rows))
            part.columns |= {"/record.key": keys, "/record.cut": cut, "/record.usable": _usable(rows)}
        return _encoded(part, rows)


class TableEncoder:
    """Encodes the `pooled` streams once for each row, and keeps the columns that other fields read as JSON."""

    def __init__(self, compiled: Compiled, table: str, pooled: Collection[str], *, fast: bool) -> None:
        nodes = _member_nodes(compiled, table)
        self._pooled = [node for node in nodes if node.path in pooled]
        reads = [column for node in nodes if node.path not in pooled for column in node.reads]
        self._others = sorted({*reads, *compiled.sort_columns})
        self._adapt = compiled.adapter.table_row if compiled.adapter else None
        self._part, self._watch = Part(fast=fast, is_table=True), compiled.watch

    def encode(self, records: Sequence[Record | Fault]) -> Encoded:
        part, rows = self._part, _rows_of(records, self._adapt)
        part.columns = {}
        ids = [id_of(record) for record in rows.records]
        for row in [row for row, id in enumerate(ids) if id is None]:
            rows.fail(row, no_id(rows.records[row]))
        for node in self._pooled:
            node.encode(rows, part)
            del part.columns[f"{node.path}.ref"]  # members point at the rows by their number
        raw = [{name: v for name in self._others if (v := lookup(row, name)) is not None} for row in rows.records]
        put_ragged(part.columns, "/table.raw", _as_json_rows(raw))
        overlong = np.zeros(len(rows), np.bool_)
        overlong[[row for row, fault in rows.faults.items() if fault.expected]] = True
        part.columns |= {"/table.id": id_keys(ids), "/table.usable": _usable(rows), "/table.overlong": overlong}
        self._watch.note_unread(rows, [*self._others, *ID_COLUMNS, "contents"], can_be_kept=False)
        return _encoded(part, rows)


def _encoded(part: Part, rows: Records) -> Encoded:
    """A faulty record is reported as that, so it keeps only its departures from revision 1."""
    for row, fault in rows.faults.items():
        for note in DEPARTURES.intersection(fault.notes):
            rows.note(row, note)
    counted = {note: own if note in DEPARTURES else own - rows.faults.keys() for note, own in rows.notes.items()}
    notes = sorted((sorted(own), note) for note, own in counted.items() if own)
    return Encoded(part.columns, dict(sorted(rows.faults.items())), {note: own for own, note in notes})


def no_id(row: Record) -> Fault:
    cure = f"Name its id column one of {show(ID_COLUMNS)}; it has {show(list(row))}"
    return Fault("missing column", "id", "the table's row has no id", cure)


def _member_nodes(compiled: Compiled, table: str) -> list[Node]:
    return [node for group in compiled.groups if group.table == table for node in group.nodes]


def poolable(compiled: Compiled, table: str, sample: Sequence[Record | Fault]) -> tuple[str, ...]:
    """The streams that read nothing but the table, going by its first rows."""
    rows = _rows_of(sample, compiled.adapter.table_row if compiled.adapter else None)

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


def _rows_of(records: Sequence[Any], adapt: Any) -> Records:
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
    rows = Records(ready, faults)
    for row, record in enumerate(ready if adapt else ()):
        for note in record.notes if isinstance(record, Adapted) else ():
            rows.note(row, note)
    return rows


def _usable(rows: Records) -> Array:
    usable = np.ones(len(rows), np.bool_)
    usable[list(rows.faults)] = False
    return usable


def _as_json_rows(values: Sequence[Any]) -> Ragged:
    texts = [json.dumps(value, default=_plain).encode() if value else b"" for value in values]
    return Ragged.from_lengths(np.frombuffer(b"".join(texts), np.uint8), [len(text) for text in texts])


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)

"""A table's encoded rows: kept in a store for the next one to take, or taken from a prepared dataset."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from plait._core.errors import RecordError, SpecError, show
from plait._core.ragged import Array
from plait._data.dataset.encoding import SKIPPED
from plait._data.dataset.record_set import RecordSet
from plait._data.dataset.summary import listing_of
from plait._data.store.joining import Streamed
from plait._data.store.manifest import REVISION
from plait._data.store.parts import PartFile
from plait._data.store.store import Store
from plait._encoding.fields.ids import RECORD_IDS
from plait._encoding.fields.text import TextNode
from plait._encoding.spec import Spec, keys
from plait._encoding.spec.one_stream import field_at
from plait._encoding.spec.spec import compiled_of, declaration_of


class TableRows(NamedTuple):
    """Columns with the names that the spec's groups give them, and their count of skipped rows and their notes."""

    columns: dict[str, Streamed]
    notes: dict[str, Any]


def is_of_the_table_alone(column: str) -> bool:
    """Such columns serve to find a row. The others open a store's columns of the same names."""
    return column == SKIPPED or column.startswith("/table.")


def columns_to_keep(key: str, rows: PartFile) -> dict[str, Streamed]:
    return {f"/tables/{key}{name}": Streamed.of(rows[name]) for name in rows if is_of_the_table_alone(name)}


def entry_to_keep(rows: PartFile) -> dict[str, Any]:
    return {"notes": rows.notes, "lengths": {name: len(rows[name]) for name in rows}}


def kept_rows(store: Store, key: str) -> TableRows:
    entry = store.manifest.about["tables"][key]
    columns = {
        name: Streamed.of(store.columns[f"/tables/{key}{name}" if is_of_the_table_alone(name) else name][:length])
        for name, length in entry["lengths"].items()
    }
    return TableRows(columns, entry["notes"])


def streams_held(spec: Spec, name: str, table: RecordSet) -> tuple[str, ...]:
    """The paths of the members' streams whose tokens a prepared dataset holds."""
    groups = [group for group in compiled_of(spec).groups if group.table == name]
    nodes = [node for group in groups for node in group.nodes if isinstance(node, TextNode)]
    streams = {node.path: node.path.replace("/", ".") for node in nodes if node.stands_alone and not node.is_prompt}
    if not streams:
        raise SpecError(f"No stream of the spec has tokens from the table {name!r} alone. Give the table's own file.")
    cure = f"Prepare the table with spec.only({next(iter(streams.values()))!r})"
    if any(store.manifest.revision != REVISION for store in table.stores):
        raise SpecError(f"The table {name!r} was prepared by a release with other rules. {cure} again.")
    if not table.compiled.is_table:
        raise SpecError(f"The dataset given as the table {name!r} does not hold its rows' ids. {cure}.")
    held = keys.field_as_stored(table.spec.fields[table.compiled.main or ""])
    differences = {
        path: keys.difference(keys.field_as_stored(field_at(declaration_of(spec), stream)), held, (stream,))
        for path, stream in streams.items()
    }
    if all(differences.values()):
        raise SpecError(
            f"The spec and the table {name!r} need other tokens: {next(iter(differences.values()))}. {cure}."
        )
    return tuple(path for path, difference in differences.items() if not difference)


def prepared_rows(spec: Spec, name: str, table: RecordSet, streams: tuple[str, ...]) -> TableRows:
    """A row for each of the dataset's records, which leads to the stream's stored row."""
    numbers = np.arange(table.count)
    stored, node = table.locate(numbers), table.compiled.streams[table.compiled.main or ""]
    ids, id_keys = RECORD_IDS.texts(table.columns, stored), table.columns[RECORD_IDS.key].take(stored)
    usable = table.are_usable(numbers)
    if len(unnamed := numbers[usable & (ids.lengths == 0)]):
        where = f"the table {show(name)}, record {unnamed[0]}"
        raise RecordError(where, "id", "it has no id", "Give each row an id, _id, docid or doc_id")
    overlong = np.zeros(table.count, np.bool_)
    if table.spec.fields[node.name].too_long == "skip":  # type: ignore[attr-defined]
        overlong[[each.number or 0 for each in table.summary().skipped_records() if each.reason == "too long"]] = True
    columns: dict[str, Array] = {
        "/table.id": id_keys,
        "/table.usable": usable,
        "/table.overlong": overlong,
        "/table.stored": node.stored_rows(table.columns, stored),
        "/table.raw": np.zeros(0, np.uint8),
        "/table.raw.offsets": np.zeros(1, np.int64),
        SKIPPED: listing_of([]),  # the table's own summary lists them
    }
    for group in compiled_of(spec).groups:
        columns |= group.ids.of(ids, id_keys) if group.table == name else {}
    for path in streams:
        columns |= _renamed(table.columns, node.path, path, without=node.names.ref)
    return TableRows({name: Streamed.of(values) for name, values in columns.items()}, {"skipped": 0, "noted": []})


def _renamed(columns: Mapping[str, Array], old: str, new: str, *, without: str) -> Iterator[tuple[str, Array]]:
    for name, values in columns.items():
        if name != without and name.startswith((f"{old}.", f"{old}/")):
            yield new + name.removeprefix(old), values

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
from plait._data.store.joining import StreamedArray
from plait._data.store.manifest import REVISION
from plait._data.store.parts import PartFile
from plait._data.store.store import Store
from plait._encoding.fields.groups.ids import RECORD_IDS
from plait._encoding.fields.streams.text import is_text
from plait._encoding.spec.compiled import CompiledSpec
from plait._encoding.spec.declaration import difference, stored_options_of


class TableRows(NamedTuple):
    """A table's arrays, under the names that the spec's groups give them. `about` counts its skips and notes."""

    arrays: dict[str, StreamedArray]
    about: dict[str, Any]


def is_of_the_table_alone(array: str) -> bool:
    """Say whether an array only serves to find rows. The others go at the start of the store's own of that name."""
    return array == SKIPPED or array.startswith("/table.")


def kept_prefix(key: str) -> str:
    return f"/tables/{key}"


def arrays_to_keep(key: str, rows: PartFile) -> dict[str, StreamedArray]:
    return {kept_prefix(key) + name: StreamedArray.of(rows[name]) for name in rows if is_of_the_table_alone(name)}


def entry_to_keep(rows: PartFile) -> dict[str, Any]:
    return {"notes": rows.about, "lengths": {name: len(rows[name]) for name in rows}}


def kept_rows(store: Store, key: str) -> TableRows:
    """Take a table's rows back out of a store that kept them."""
    entry = store.manifest.about["tables"][key]
    arrays = {
        name: StreamedArray.of(store.arrays[kept_prefix(key) + name if is_of_the_table_alone(name) else name][:length])
        for name, length in entry["lengths"].items()
    }
    return TableRows(arrays, entry["notes"])


def streams_held(compiled: CompiledSpec, name: str, table: RecordSet) -> tuple[str, ...]:
    """Return the paths of the members' streams whose tokens a prepared dataset holds."""
    groups = [group for group in compiled.groups if group.table == name]
    nodes = [node for group in groups for node in group.nodes if is_text(node)]
    streams = {node.path: node.path.replace("/", ".") for node in nodes if node.stands_alone and not node.is_prompt}
    if not streams:
        raise SpecError(f"No stream of the spec has tokens from the table {name!r} alone. Give the table's own file.")
    cure = f"Prepare the table with spec.only({next(iter(streams.values()))!r})"
    if any(store.manifest.revision != REVISION for store in table.stores):
        raise SpecError(f"The table {name!r} was prepared by a release with other rules. {cure} again.")
    if not table.compiled.is_table:
        raise SpecError(f"The dataset given as the table {name!r} does not hold its rows' ids. {cure}.")
    held = stored_options_of(table.spec.fields[table.compiled.main or ""])
    differences = {
        path: difference(stored_options_of(compiled.all_streams[stream].field), held, (stream,))
        for path, stream in streams.items()
    }
    if all(differences.values()):
        raise SpecError(
            f"The spec and the table {name!r} need other tokens: {next(iter(differences.values()))}. {cure}."
        )
    return tuple(path for path, found in differences.items() if not found)


def prepared_rows(compiled: CompiledSpec, name: str, table: RecordSet, streams: tuple[str, ...]) -> TableRows:
    """Make a table of a prepared dataset: a row for each record, which leads to its stream's stored row."""
    numbers = np.arange(table.count)
    stored, node = table.locate(numbers), table.compiled.streams[table.compiled.main or ""]
    ids, id_keys = RECORD_IDS.texts(table.arrays, stored), table.arrays[RECORD_IDS.key].take(stored)
    usable = table.are_usable(numbers)
    if len(unnamed := numbers[usable & (ids.lengths == 0)]):
        where = f"the table {show(name)}, record {unnamed[0]}"
        raise RecordError(where, "id", "it has no id", "Give each row an id, _id, docid or doc_id")
    too_long = np.zeros(table.count, np.bool_)
    if node.field.too_long == "skip":
        too_long[[each.number or 0 for each in table.summary().skipped_records() if each.reason == "too long"]] = True
    arrays: dict[str, Array] = {
        "/table.id": id_keys,
        "/table.usable": usable,
        "/table.overlong": too_long,
        "/table.stored": node.stored_rows(table.arrays, stored),
        "/table.raw": np.zeros(0, np.uint8),
        "/table.raw.offsets": np.zeros(1, np.int64),
        SKIPPED: listing_of([]),  # the table's own summary lists them
    }
    for group in compiled.groups:
        if group.table == name:
            arrays |= group.ids.of(ids, id_keys)
    for path in streams:
        arrays |= _renamed(table.arrays, node.path, path, without=node.names.ref)
    return TableRows({name: StreamedArray.of(values) for name, values in arrays.items()}, {"skipped": 0, "noted": []})


def _renamed(arrays: Mapping[str, Array], old: str, new: str, *, without: str) -> Iterator[tuple[str, Array]]:
    for name, values in arrays.items():
        if name != without and name.startswith((f"{old}.", f"{old}/")):
            yield new + name.removeprefix(old), values

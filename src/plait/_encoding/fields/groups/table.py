"""A table that members name by id: in memory for `collate`, or stored and mapped for `prepare`."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from plait._core.arrays import Arrays
from plait._core.ragged import Array, Ragged
from plait._encoding.fields.groups.ids import id_keys
from plait._input.file_access import FileAccess, RecordWithAccess
from plait._input.records import Record

ACCESS = "/access"  # in a raw row of a spec with images, which files the row may name


@dataclass(frozen=True)
class StoredTable:
    """A table whose `streams` are encoded in `arrays`, once for each row. Other fields read its raw rows."""

    arrays: Arrays
    streams: Sequence[str]

    def stored_rows(self, rows: Array) -> Array:
        """Return where the streams hold these rows. A table that was a dataset holds equal rows once."""
        return self.arrays["/table.stored"][rows] if "/table.stored" in self.arrays else rows

    def find(self, ids: Sequence[str | None]) -> Array:
        """Return each id's row, or -1."""
        known, wanted = self.arrays["/table.sorted_ids"], id_keys(ids)
        rows = np.full(len(wanted), -1)
        if len(known):
            order = wanted.argsort()  # a search in order stays in the cache
            indices = np.minimum(known.searchsorted(wanted[order]), len(known) - 1)
            rows[order] = np.where(known[indices] == wanted[order], self.arrays["/table.order"][indices], -1)
        return rows

    def too_long(self, found: Array) -> Array:
        """Return the indices of the `found` rows that were skipped for their length, as the spec asks."""
        return ((found >= 0) & self.arrays["/table.overlong"][found]).nonzero()[0]

    def rows(self, ids: Sequence[str | None], found: Array) -> list[Record | None] | None:
        raw = Ragged(self.arrays["/table.raw"], self.arrays["/table.raw.offsets"])
        if not len(raw.values):
            return None
        parsed = {row: _raw_row(raw[row].tobytes()) for row in set(found.tolist()) if row >= 0}
        return [parsed.get(row) for row in found.tolist()]


def _raw_row(text: bytes) -> Record:
    row = json.loads(text or b"{}")
    return RecordWithAccess(row, FileAccess(*access)) if (access := row.pop(ACCESS, None)) else row


@dataclass(frozen=True)
class MemoryTable:
    """A table as a mapping. `streams` has the paths of those that `prepare` would encode from the table alone."""

    by_id: Mapping[Any, Record]
    streams: Sequence[str]
    adapt: Callable[[Record], Record]

    def find(self, ids: Sequence[str | None]) -> Array:
        return np.array([-1 if self._get(id) is None else 0 for id in ids], np.int64)

    def too_long(self, found: Array) -> Array:
        return found[:0]  # each row is encoded with its record

    def rows(self, ids: Sequence[str | None], found: Array) -> list[Record | None]:
        return [None if row is None else self._adapted(row) for row in map(self._get, ids)]

    def _adapted(self, row: Record) -> Record:
        adapted = self.adapt(row)
        return RecordWithAccess(adapted, row.access) if isinstance(row, RecordWithAccess) else adapted

    def _get(self, id: str | None) -> Record | None:
        row = self.by_id.get(id)
        return self.by_id.get(int(id)) if row is None and id and id.isdecimal() and id == str(int(id)) else row


Table = StoredTable | MemoryTable


def index_table(arrays: Arrays) -> tuple[dict[str, Array], tuple[int, int] | None]:
    """Return the arrays by which `StoredTable` finds rows, and two rows that share an id, if any do."""
    usable = (arrays["/table.usable"] | arrays["/table.overlong"]).nonzero()[0]
    order = usable[arrays["/table.id"][usable].argsort(kind="stable")]
    ids = arrays["/table.id"][order]
    twice = (ids[1:] == ids[:-1]).nonzero()[0]
    first = twice[order[twice + 1].argmin()] if len(twice) else None
    duplicate = None if first is None else (int(order[first]), int(order[first + 1]))
    return {"/table.sorted_ids": ids, "/table.order": order.astype(np.int32)}, duplicate

"""A table that members name by id: in memory for `collate`, or stored and mapped for `prepare`."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from plait._core.arrays import Arrays
from plait._core.ragged import Array, Ragged
from plait._input.records import Record


def id_keys(ids: Sequence[str | None]) -> Array:
    """0 for a missing id."""
    if all(ids):
        with suppress(UnicodeEncodeError):
            return np.fromiter(map(xxhash.xxh3_64_intdigest, map(str.encode, ids)), np.uint64, len(ids))  # type: ignore[arg-type]
    digest, nothing = xxhash.xxh3_64_digest, bytes(8)
    digests = b"".join([digest(id.encode("utf-8", "surrogatepass")) if id else nothing for id in ids])
    return np.frombuffer(digests, ">u8").astype(np.uint64)


@dataclass(frozen=True)
class StoredTable:
    """The `streams` with these paths are in `columns`, encoded once for each row. Other fields read the raw rows."""

    columns: Arrays
    streams: Sequence[str]

    def stored_rows(self, rows: Array) -> Array:
        """Where the streams hold these rows. A table that was a dataset holds equal rows once."""
        return self.columns["/table.stored"][rows] if "/table.stored" in self.columns else rows

    def find(self, ids: Sequence[str | None]) -> Array:
        """Each id's row, or -1."""
        known, wanted = self.columns["/table.sorted_ids"], id_keys(ids)
        rows = np.full(len(wanted), -1)
        if len(known):
            order = wanted.argsort()  # a search in order stays in the cache
            places = np.minimum(known.searchsorted(wanted[order]), len(known) - 1)
            rows[order] = np.where(known[places] == wanted[order], self.columns["/table.order"][places], -1)
        return rows

    def overlong(self, found: Array) -> Array:
        """Which of the rows `found` were skipped for their length, as the spec asks."""
        return ((found >= 0) & self.columns["/table.overlong"][found]).nonzero()[0]

    def rows(self, ids: Sequence[str | None], found: Array) -> list[Record | None] | None:
        raw = Ragged(self.columns["/table.raw"], self.columns["/table.raw.offsets"])
        if not len(raw.values):
            return None
        parsed = {row: json.loads(raw[row].tobytes() or b"{}") for row in set(found.tolist()) if row >= 0}
        return [parsed.get(row) for row in found.tolist()]


@dataclass(frozen=True)
class MemoryTable:
    """`streams` has the paths of those that `prepare` would encode from the table alone."""

    by_id: Mapping[Any, Record]
    streams: Sequence[str]
    adapt: Callable[[Record], Record]

    def find(self, ids: Sequence[str | None]) -> Array:
        return np.array([-1 if self._get(id) is None else 0 for id in ids], np.int64)

    def overlong(self, found: Array) -> Array:
        return found[:0]  # each row is encoded with its record

    def rows(self, ids: Sequence[str | None], found: Array) -> list[Record | None]:
        return [None if row is None else self.adapt(row) for row in map(self._get, ids)]

    def _get(self, id: str | None) -> Record | None:
        row = self.by_id.get(id)
        return self.by_id.get(int(id)) if row is None and id and id.isdecimal() and id == str(int(id)) else row


Table = StoredTable | MemoryTable


def index_table(columns: Arrays) -> tuple[dict[str, Array], tuple[int, int] | None]:
    """The columns by which `StoredTable` finds usable rows, and two rows that share an id, if any do."""
    usable = (columns["/table.usable"] | columns["/table.overlong"]).nonzero()[0]
    order = usable[columns["/table.id"][usable].argsort(kind="stable")]
    ids = columns["/table.id"][order]
    twice = (ids[1:] == ids[:-1]).nonzero()[0]
    first = twice[order[twice + 1].argmin()] if len(twice) else None
    duplicate = None if first is None else (int(order[first]), int(order[first + 1]))
    return {"/table.sorted_ids": ids, "/table.order": order.astype(np.int32)}, duplicate

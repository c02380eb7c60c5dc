"""A store of one table alone, in which the records of a streaming dataset look up their members."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np

from plait._core.hashing import fingerprint
from plait._data.dataset import tables, totals
from plait._data.dataset.building import Build
from plait._data.dataset.stored import LISTING, SPEC
from plait._data.store.cache import offer
from plait._data.store.folder import StagedSnapshot
from plait._data.store.joining import StreamedArray
from plait._data.store.manifest import REVISION, VERSION
from plait._data.store.store import Store
from plait._encoding.fields.groups.table import StoredTable
from plait._encoding.spec import saving


class TableStore(NamedTuple):
    """It pickles by path."""

    store: Store

    @property
    def digest(self) -> str:
        return str(self.store.manifest.about["fingerprints"]["data"])

    def table(self) -> StoredTable:
        about = self.store.manifest.about
        arrays = {name.removeprefix(about["prefix"]): values for name, values in self.store.arrays.items()}
        return StoredTable(arrays, about["streams"])


class TableBuild(Build):
    """A build with one table and no records. It shares the tokens with other builds, in both directions."""

    @cached_property
    def key(self) -> str:
        stored = self.compiled.declaration.stored_options()
        return fingerprint(VERSION, REVISION, "table alone", self._table_digests, stored, self.skip, self.part_records)

    def write(self, staged: StagedSnapshot) -> None:
        [(name, digest)] = self._table_digests.items()
        saving.save(self.compiled.declaration._asdict(), staged.staging / SPEC)
        table = self._table(self._job(staged, self.compiled, self.key), name, staged)
        arrays = {
            array: StreamedArray.of(part[array])
            for part in (table.rows, table.lookup)
            for array in part
            if part is table.lookup or not tables.is_of_the_table_alone(array)
        }
        about = {
            "revision": REVISION,
            "fingerprints": {"data": digest},
            "summary": {"kept": int(np.count_nonzero(table.rows["/table.usable"])), "cut": 0},
            "skipped_in_tables": table.rows.about["skipped"],
            "streams": list(table.streams),
            "prefix": tables.kept_prefix(table.key),
            "holds": [table.key] if table.key else [],
            "tables": {table.key: tables.entry_to_keep(table.rows)},
        }
        arrays |= tables.arrays_to_keep(table.key, table.rows)
        staged.publish(self.key, about, arrays, {LISTING: totals.joined_listing([table.rows], [])})
        offer(staged.folder, about["holds"])

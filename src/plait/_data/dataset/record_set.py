"""The one interface under `Dataset`. The loader, the report and the integrations use nothing else."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from plait._core.arrays import IS_USABLE, RECORD_KEYS, Arrays
from plait._core.errors import Error, show
from plait._core.footprint import Footprint
from plait._core.ragged import Array, Ragged, ranges
from plait._core.randomness import Epoch
from plait._data.dataset.migrations import compiled_for
from plait._data.dataset.summary import Summary
from plait._data.store.manifest import Manifest
from plait._data.store.store import Store
from plait._encoding.spec import Batch, Spec, batching
from plait._encoding.spec.added import Added
from plait._encoding.spec.assembling import Assembler
from plait._encoding.spec.compiled import CompiledSpec
from plait._encoding.spec.plan_rows import PlanRows, count_rows


class NoSuchRecord(Error, IndexError):
    pass


class RecordSet(ABC):
    """Numbered records, and where each is stored. A view changes the numbering, and leaves the columns alone.

    Three things count from 0. Take a file of four records, of which the second was skipped:

    - A record's *number*, which users see: 0 to 3. `count` is 4, and `usable` is [0, 2, 3].
    - A *row* of a plan, which is what goes into a batch whole: 0 to 2. `row_records` is [0, 2, 3]. If the third
      record has two windows, it is [0, 2, 2, 3].
    - A record's *stored row* in the `columns`. After `select([3, 0])`, `locate([0, 1])` is [3, 0].

    Attributes:
        stores: Those that the columns come from, in the order of their stored rows.
        source_count: The records of the files that `origins` counts through.
        added: Values that are in no column, by the records' numbers.
        folder: Where `load` finds just these records, which it cannot for a view.
        date: The day that a chat template printed, unless that was pinned.
    """

    spec: Spec
    stores: Sequence[Store]
    columns: Arrays
    count: int
    source_count: int
    usable: Array
    added: Added
    folder: Path | None = None
    date: str | None = None

    @abstractmethod
    def locate(self, numbers: Array) -> Array:
        """The records' stored rows."""

    @abstractmethod
    def origins(self) -> Array:
        """Each record's number in its file."""

    @abstractmethod
    def summary(self) -> Summary: ...

    @abstractmethod
    def fingerprints_on(self, manifest_of: Callable[[Store], Manifest]) -> dict[str, str]:
        """The `fingerprints` that this view would have if each of its stores had that manifest."""

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        """Of the "data" and of the "spec", for a loader's state."""
        return self.fingerprints_on(lambda store: store.manifest)

    @cached_property
    def row_counts(self) -> Array | None:
        """The rows of each usable record, or None if each has one."""
        bounds = self.compiled.row_bounds
        return None if bounds is None else count_rows(bounds, self.columns, self.locate(self.usable))

    @cached_property
    def row_records(self) -> Array:
        """The record of each row."""
        return self.usable if self.row_counts is None else self.usable.repeat(self.row_counts)

    @cached_property
    def _row_windows(self) -> Array | None:
        return None if self.row_counts is None else ranges(0, self.row_counts)

    def find(self, rows: Array | slice) -> PlanRows:
        records, windows = self.row_records[rows].astype(np.int64, copy=False), self._row_windows
        return PlanRows(records, self.locate(records), None if windows is None else windows[rows])

    def rows_of(self, numbers: Array) -> Array:
        """All rows of some usable records."""
        firsts = self.row_records.searchsorted(numbers)
        return ranges(firsts, self.row_records.searchsorted(numbers, "right") - firsts)

    @cached_property
    def compiled(self) -> CompiledSpec:
        return compiled_for(self.stores[0].manifest, self.spec)

    @cached_property
    def batch_columns(self) -> Arrays:
        """The stored columns, and those that follow from all of these records."""
        stored, columns = self.locate(self.usable), dict(self.columns)
        for node in self.compiled.nodes:
            columns |= node.dataset_columns(self.columns, stored)
        return columns

    def assembler(self) -> Assembler:
        return Assembler(self.compiled, self.batch_columns, self.find, self.added)

    def batches(self, rows: Ragged, **options: Any) -> Iterator[Batch]:
        return self.assembler().batches(rows, **options)

    def footprints(self, rows: Array | slice, *, epoch: Epoch | None, seed: int) -> dict[str, Footprint]:
        return batching.footprints(self.compiled, self.columns, self.find(rows), epoch=epoch, seed=seed)

    def distinct_keys(self, names: Sequence[str] | None) -> Ragged:
        """Of every row."""
        return batching.distinct_keys(self.compiled, self.columns, self.locate(self.row_records), names)

    def content_keys(self, numbers: Array) -> Array:
        """Equal for records with equal tokens."""
        return self.columns[RECORD_KEYS].take(self.locate(numbers))

    def are_usable(self, numbers: Array) -> Array:
        return self.columns[IS_USABLE].take(self.locate(numbers))

    def require_usable(self, number: object) -> int:
        if isinstance(number, bool) or not hasattr(number, "__index__") or not 0 <= number.__index__() < self.count:
            raise NoSuchRecord(
                f"There is no record {show(number)}. Records count from 0, and there are {self.count:,}."
            )
        number = int(number.__index__())
        if self.usable[min(int(self.usable.searchsorted(number)), len(self.usable) - 1)] != number:
            skipped = next(each for each in self.summary().skipped_records() if each.number == number)
            raise Error(f"Record {number} was skipped, so it has no tokens. {skipped.message}")
        return number

"""The engine's side of a `Dataset`. The loader, the report and the integrations use nothing else."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from plait._core.arrays import IS_USABLE, RECORD_KEYS, Arrays
from plait._core.errors import Error, show
from plait._core.footprint import DistinctFootprint, Footprint
from plait._core.ragged import Array, Ragged, ranges
from plait._core.randomness import Epoch
from plait._data.dataset.migrations import compiled_for
from plait._data.dataset.summary import Summary
from plait._data.store.manifest import Manifest
from plait._data.store.store import Store
from plait._encoding.spec import Batch, Spec
from plait._encoding.spec.added import Added
from plait._encoding.spec.assembling import Assembler
from plait._encoding.spec.compiled import CompiledSpec
from plait._encoding.spec.label_values import PerLabel
from plait._encoding.spec.rows import PlanRows, count_rows, distinct_keys, footprints
from plait._encoding.spec.sharing import distinct_footprint


class NoSuchRecord(Error, IndexError):
    pass


class NamedDatasets(ABC):
    """The engine's side of all that a loader takes: a dataset or a mix, whole or streaming.

    Attributes:
        names: Those of a mix's datasets. A single dataset has the name "".
        separate: Whether each batch must come from one of its datasets.
    """

    names: Sequence[str] = ("",)
    separate = False

    @property
    @abstractmethod
    def named_datasets(self) -> dict[str, RecordSet]:
        """The records of each dataset or, if it streams, the first few."""


class RowSource(NamedDatasets):
    """Numbered rows of which batches can be made: those of one dataset, or of a mix."""

    @abstractmethod
    def batches(
        self, plan: Ragged, *, epoch: Any, seed: int, return_tensors: str, filler: bool = False
    ) -> Iterator[Batch]:
        """Yield a batch for each list of rows in `plan`."""

    @abstractmethod
    def warm_up(self, *, for_workers: bool) -> None:
        """Compute now what batches need, or each forked worker would do it again."""

    @abstractmethod
    def origins_of(self, rows: Array, epoch: int) -> tuple[Array, Array, Array]:
        """Return each row's dataset by its number, its row within that dataset, and the epoch that it draws in."""


class RecordSet(RowSource):
    """Numbered records, and where each is stored. A view changes the numbering, and leaves the arrays alone.

    Three things count from 0. Take a file of four records, of which the second was skipped:

    - A record's *number*, which users see: 0 to 3. `count` is 4, and `usable` is [0, 2, 3].
    - A *row* of a plan, which is what goes into a batch whole: 0 to 2. `row_records` is [0, 2, 3]. If the third
      record has two windows, it is [0, 2, 2, 3].
    - A record's *stored row* in the `arrays`. After `select([3, 0])`, `locate([0, 1])` is [3, 0].

    Attributes:
        stores: Those that the arrays come from, in the order of their stored rows.
        source_count: The records of the files that `origins` counts through.
        added: Values that are in no stored array, by the records' numbers.
        per_label: Such values with an entry for each label.
        input_fingerprint: A hash of the records as their files have them, whatever spec or prepared table read them.
        folder: Where `load` finds just these records, which it cannot for a view.
        date: The day that a chat template printed, unless that was pinned.
    """

    spec: Spec
    stores: Sequence[Store]
    arrays: Arrays
    count: int
    source_count: int
    usable: Array
    added: Added
    per_label: PerLabel
    input_fingerprint: str
    folder: Path | None = None
    date: str | None = None

    @abstractmethod
    def locate(self, numbers: Array) -> Array:
        """Return the records' stored rows."""

    def split_keys(self, numbers: Array) -> Array:
        """Return the numbers from which `split` draws: the stored rows or, once saved, those of the view."""
        return self.locate(numbers)

    @abstractmethod
    def origins(self) -> Array:
        """Return each record's number in its file."""

    @abstractmethod
    def summary(self) -> Summary: ...

    @abstractmethod
    def fingerprints_on(self, manifest_of: Callable[[Store], Manifest]) -> dict[str, str]:
        """Return the `fingerprints` that this view would have if each of its stores had that manifest."""

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        """A hash of the "data" and one of the "spec", for a loader's state."""
        return self.fingerprints_on(lambda store: store.manifest)

    @cached_property
    def row_counts(self) -> Array | None:
        """How many rows each usable record has, or None if each has one."""
        bounds = self.compiled.row_bounds
        return None if bounds is None else count_rows(bounds, self.arrays, self.locate(self.usable))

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
        """Return all rows of some usable records."""
        firsts = self.row_records.searchsorted(numbers)
        return ranges(firsts, self.row_records.searchsorted(numbers, "right") - firsts)

    @cached_property
    def compiled(self) -> CompiledSpec:
        return compiled_for(self.stores[0].manifest, self.spec._compiled)

    @cached_property
    def batch_arrays(self) -> Arrays:
        """The stored arrays, and those that follow from all of these records."""
        return self.compiled.dataset_arrays(self.arrays, self.locate(self.usable))

    def assembler(self) -> Assembler:
        return Assembler(self.compiled, self.batch_arrays, self.find, self.added, self.per_label)

    @property
    def named_datasets(self) -> dict[str, RecordSet]:
        return {"": self}

    def batches(self, plan: Ragged, **options: Any) -> Iterator[Batch]:
        return self.assembler().batches(plan, **options)

    def warm_up(self, *, for_workers: bool) -> None:
        self.assembler()
        if for_workers:  # they pickle each batch's details, for which the tokenizers are loaded
            _ = self.compiled.prompts

    def origins_of(self, rows: Array, epoch: int) -> tuple[Array, Array, Array]:
        return np.zeros_like(rows), rows, np.full_like(rows, epoch)

    def footprints(self, rows: Array | slice, *, epoch: Epoch | None, seed: int) -> dict[str, Footprint]:
        return footprints(self.compiled, self.arrays, self.find(rows), epoch=epoch, seed=seed)

    def distinct_footprint(self, rows: Array | slice, *, epoch: Epoch | None, seed: int) -> DistinctFootprint:
        return distinct_footprint(self.compiled, self.arrays, self.find(rows), epoch=epoch, seed=seed)

    def distinct_keys(self, names: Sequence[str] | None) -> Ragged:
        """Return, for every row, the keys that no other row of its batch may have."""
        return distinct_keys(self.compiled, self.arrays, self.locate(self.row_records), names)

    def content_keys(self, numbers: Array) -> Array:
        """Return a hash that is equal for records with equal tokens."""
        return self.arrays[RECORD_KEYS].take(self.locate(numbers))

    def are_usable(self, numbers: Array) -> Array:
        return self.arrays[IS_USABLE].take(self.locate(numbers))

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

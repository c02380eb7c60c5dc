"""The engine's side of a `Mix`: which datasets share batches, and the way from a plan's numbers to a batch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from plait._core.ragged import Array, Ragged, offsets_of
from plait._data.dataset import RecordSet
from plait._data.dataset.concatenation import Concatenation
from plait._data.dataset.record_set import RowSource
from plait._data.mix.cycle import Cycle
from plait._data.mix.quotas import Quotas
from plait._encoding.spec.assembling import with_record_names
from plait._encoding.spec.batch import Batch

_BATCHES_AT_ONCE = 1024


class SharedBatches(NamedTuple):
    """Some datasets whose rows go into the same batches, by their numbers in the mix, and all their records."""

    datasets: range
    records: RecordSet


class Mixture(RowSource):
    """The rows of all its datasets, end to end.

    A dataset may come several times in a run, and each time through is a *round*. A plan lists *visits*: one number
    for a row and its round, which is `round * row_count + row`.

    Attributes:
        sharing: The datasets of each plan: all of them together or, if `separate`, each by itself.
    """

    def __init__(self, datasets: Mapping[str, RecordSet], by: str, quotas: Quotas, separate: bool) -> None:
        self.names, self.datasets = list(datasets), list(datasets.values())
        self.by, self.quotas, self.separate = by, quotas, separate
        self.first_rows = offsets_of([len(records.row_records) for records in self.datasets])
        self.row_count = int(self.first_rows[-1])
        if separate or len(datasets) == 1:
            self.sharing = [SharedBatches(range(number, number + 1), each) for number, each in enumerate(self.datasets)]
        else:
            self.sharing = [SharedBatches(range(len(datasets)), Concatenation(self.datasets))]

    @property
    def named_datasets(self) -> dict[str, RecordSet]:
        return dict(zip(self.names, self.datasets, strict=True))

    def warm_up(self, *, for_workers: bool) -> None:
        for shared in self.sharing:
            shared.records.warm_up(for_workers=for_workers)

    def origins_of(self, rows: Array, epoch: int) -> tuple[Array, Array, Array]:
        rounds, within_round = np.divmod(rows, self.row_count)
        numbers = self.datasets_of(rows)
        return numbers, within_round - self.first_rows[numbers], rounds

    def batches(self, plan: Ragged, *, epoch: Any, **options: Any) -> Iterator[Batch]:
        """Yield a batch for each list of visits. Each row draws as in the epoch that has its round's number."""
        for start in range(0, len(plan), _BATCHES_AT_ONCE):
            block = plan.between(start, start + _BATCHES_AT_ONCE)
            numbers = self.datasets_of(block.values[block.starts]) if self.separate else np.zeros(len(block), np.int64)
            sources = {
                number: self._batches_of(self.sharing[number], block.take((numbers == number).nonzero()[0]), options)
                for number in np.unique(numbers).tolist()
            }
            for number in numbers.tolist():
                batch = next(sources[number])
                batch.info.epoch = epoch
                yield batch

    def cycles(self, *, seed: int, shuffle: bool, datasets: range | None = None) -> list[Cycle]:
        numbers = datasets or range(len(self.names))
        return [Cycle(self.names[number], self.datasets[number], seed, shuffle) for number in numbers]

    def datasets_of(self, visits: Array) -> Array:
        """Return the number of each visit's dataset."""
        return self.first_rows.searchsorted(visits % self.row_count, "right") - 1

    def _batches_of(self, shared: SharedBatches, visits: Ragged, options: Mapping[str, Any]) -> Iterator[Batch]:
        rounds, rows = np.divmod(visits.values, self.row_count)
        datasets, first = self.datasets_of(rows), shared.datasets.start
        names = np.array(self.names, object)[datasets]
        first_records = offsets_of([self.datasets[number].count for number in shared.datasets])[datasets - first]
        batches = shared.records.batches(Ragged(rows - self.first_rows[first], visits.offsets), epoch=rounds, **options)

        def record_at(row: int) -> str:
            [record] = self.datasets[datasets[row]].find(rows[[row]] - self.first_rows[datasets[row]]).records
            return f"the dataset {names[row]!r}, record {record}"

        batches = with_record_names(batches, record_at)
        for batch, (start, stop) in zip(batches, pairwise(visits.offsets.tolist()), strict=True):
            batch.info.datasets = names[start:stop].tolist()
            if not batch.info.filler:
                batch.info.records -= first_records[start:stop]
            yield batch

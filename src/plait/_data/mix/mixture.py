"""What a loader needs of a mix: which datasets share batches, and the way from a plan's numbers to a batch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from plait._core.ragged import Array, Ragged, offsets_of
from plait._data.dataset import RecordSet
from plait._data.dataset.concatenation import Concatenation
from plait._data.mix.cycle import Cycle
from plait._data.mix.quotas import Quotas
from plait._encoding.spec.batch import Batch

_BATCHES_AT_ONCE = 1024


class Blend(NamedTuple):
    """The datasets of one plan, by their numbers in the mix, and all their records."""

    datasets: range
    records: RecordSet


class Mixture:
    """Its rows are those of all its datasets, end to end. It has one blend, or one for each dataset if `separate`.

    A plan lists *visits*, each of which is one number for a row and its round: `round * row_count + row`.
    """

    def __init__(self, datasets: Mapping[str, RecordSet], by: str, quotas: Quotas, separate: bool) -> None:
        self.names, self.datasets = list(datasets), list(datasets.values())
        self.by, self.quotas, self.separate = by, quotas, separate
        self.first_rows = offsets_of([len(records.row_records) for records in self.datasets])
        self.row_count = int(self.first_rows[-1])
        if separate or len(datasets) == 1:
            self.blends = [Blend(range(number, number + 1), each) for number, each in enumerate(self.datasets)]
        else:
            self.blends = [Blend(range(len(datasets)), Concatenation(self.datasets))]

    def batches(self, visits: Ragged, *, epoch: int, **options: Any) -> Iterator[Batch]:
        """As `RecordSet.batches`, but each row's round takes the place of the epoch."""
        for start in range(0, len(visits), _BATCHES_AT_ONCE):
            block = visits.between(start, start + _BATCHES_AT_ONCE)
            numbers = self.datasets_of(block.values[block.starts]) if self.separate else np.zeros(len(block), np.int64)
            sources = {
                number: self._of_blend(self.blends[number], block.take((numbers == number).nonzero()[0]), options)
                for number in np.unique(numbers).tolist()
            }
            yield from (next(sources[number]) for number in numbers.tolist())

    def cycles(self, *, seed: int, shuffle: bool, datasets: range | None = None) -> list[Cycle]:
        numbers = datasets or range(len(self.names))
        return [Cycle(self.names[number], self.datasets[number], seed, shuffle) for number in numbers]

    def datasets_of(self, visits: Array) -> Array:
        return self.first_rows.searchsorted(visits % self.row_count, "right") - 1

    def _of_blend(self, blend: Blend, visits: Ragged, options: Mapping[str, Any]) -> Iterator[Batch]:
        rounds, rows = np.divmod(visits.values, self.row_count)
        datasets, first = self.datasets_of(rows), blend.datasets.start
        names = np.array(self.names, object)[datasets]
        first_records = offsets_of([self.datasets[number].count for number in blend.datasets])[datasets - first]
        batches = blend.records.batches(Ragged(rows - self.first_rows[first], visits.offsets), epoch=rounds, **options)
        for batch, (start, stop) in zip(batches, pairwise(visits.offsets.tolist()), strict=True):
            batch.info.datasets = names[start:stop].tolist()
            if not batch.info.filler:
                batch.info.records -= first_records[start:stop]
            yield batch

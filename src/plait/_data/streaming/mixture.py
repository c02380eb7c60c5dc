"""The engine's side of a streaming dataset, or of a mix of them."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from plait._data.dataset.record_set import NamedDatasets, RecordSet
from plait._data.streaming.joined import JoinedSlices, first_usable
from plait._data.streaming.shards import Shards


@dataclass(frozen=True)
class Weights:
    """Each dataset's weight over a run. `values[i]` holds from the epoch or the step `starts[i]` on."""

    unit: Literal["epoch", "step"]
    starts: Sequence[int]
    values: Sequence[Sequence[float]]

    def shares(self, epoch: int, step: int) -> tuple[float, ...]:
        weights = self.values[bisect_right(self.starts, step if self.unit == "step" else epoch) - 1]
        return tuple(weight / sum(weights) for weight in weights)

    def steps_until_change(self, step: int) -> int | None:
        return next((start - step for start in self.starts if start > step and self.unit == "step"), None)


class StreamingMixture(NamedDatasets):
    """Without `weights`, an epoch goes through each dataset once. With them, the datasets go round without end.

    Attributes:
        sharing: The numbers of the datasets in each plan: all of them together or, if `separate`, each by itself.
    """

    def __init__(
        self,
        datasets: Mapping[str, Shards],
        *,
        weights: Weights | None = None,
        by: str = "records",
        size: int | None = None,
        separate: bool = False,
        is_mix: bool = True,
    ) -> None:
        self.names, self.datasets = list(datasets), list(datasets.values())
        self.weights, self.by, self.size, self.separate, self.is_mix = weights, by, size, separate, is_mix
        numbers = list(range(len(datasets)))
        self.sharing = [[number] for number in numbers] if separate else [numbers]
        self._first_records: dict[int, JoinedSlices] = {}

    @property
    def named_datasets(self) -> dict[str, RecordSet]:
        return {name: self.first_records(number) for number, name in enumerate(self.names)}

    def first_records(self, dataset: int) -> JoinedSlices:
        if dataset not in self._first_records:
            self._first_records[dataset] = first_usable(self.datasets[dataset])
        return self._first_records[dataset]

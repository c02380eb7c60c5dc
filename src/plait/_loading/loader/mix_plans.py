"""The planner, bound to the datasets of a mix that share batches."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from plait._core.errors import SpecError, show
from plait._core.orders import interleaved
from plait._core.ragged import Array, Ragged, offsets_of
from plait._data.mix import Mixture
from plait._data.mix.cycle import Cycle, EpochRows
from plait._data.mix.mixture import SharedBatches
from plait._loading.loader.plans import Plans
from plait._loading.planner import Footprints, Settings, check_limits, shared_keys
from plait._loading.planner.bundles import bundle
from plait._loading.planner.planner import plan_mixed


class MixPlans(Plans):
    """Its batches list visits: rows of the mixture, each with its round."""

    def __init__(self, mixture: Mixture, shared: SharedBatches, settings: Settings, distinct: bool | list[str]) -> None:
        self._mixture, self._datasets = mixture, shared.datasets
        self._cycles = mixture.cycles(seed=settings.seed, shuffle=settings.shuffle, datasets=shared.datasets)
        if settings.count == "distinct":
            for cycle in self._cycles:
                cycle.keep_together(settings.together)
        self._batch_tokens: dict[int, Array] = {}
        with _naming(mixture.names[shared.datasets.start] if mixture.separate else None):
            super().__init__(shared.records, settings, distinct)
        self.first_row = int(mixture.first_rows[shared.datasets.start])

    @property
    def has_even_epochs(self) -> bool:
        quotas = self._mixture.quotas
        return super().has_even_epochs and quotas.unit == "records" and len(quotas.amounts) == 1

    def rows_in(self, epoch: int) -> int:
        return sum(map(len, self._positions(epoch)))

    def progress(self, epoch: int, delivered: Array) -> tuple[Array, int]:
        if self._mixture.by == "records":
            return super().progress(epoch, delivered)
        plan = self.of(epoch)
        if epoch not in self._batch_tokens:
            [cycle], (rounds, rows) = self._cycles, np.divmod(plan.values, self._mixture.row_count)
            self._batch_tokens = {epoch: offsets_of(cycle.tokens(rows - self.first_row, rounds))[plan.offsets]}
        sums = self._batch_tokens[epoch]
        return sums[plan.offsets.searchsorted(delivered)], int(sums[-1])

    def _positions(self, epoch: int) -> list[range]:
        quotas = self._mixture.quotas
        return [
            cycle.positions(quotas, number, epoch) for cycle, number in zip(self._cycles, self._datasets, strict=True)
        ]

    def _plan(self, settings: Settings, epoch: int) -> Ragged:
        visits, copies = self._visits(epoch)
        if settings.count == "distinct":
            return self._plan_bundles(visits, settings, epoch)
        footprints: Footprints = {}
        shared = None
        if settings.needs_lengths or self.distinct:
            rounds, rows = np.divmod(visits, self._mixture.row_count)
            rows -= self.first_row
            footprints = self._footprints_of(rows, rounds) if settings.needs_lengths else {}
            shared = shared_keys(self._keys.take(rows)) if self._keys else None
        batches = plan_mixed(
            len(visits), footprints, settings, epoch, shared=shared, copies=copies, is_one_dataset=len(self._cycles) < 2
        )
        return Ragged(visits.take(batches.values), batches.offsets)

    def _plan_bundles(self, visits: Array, settings: Settings, epoch: int) -> Ragged:
        """Bundle the visits of one round to a record, or to a family. A bundle comes when its first row would have."""
        moments = visits.argsort()
        visits = visits[moments]
        rounds, rows = np.divmod(visits, self._mixture.row_count)
        rows -= self.first_row
        footprint = self._distinct_footprint(rows, rounds)
        records = rounds * self.records.count + self.records.row_records[rows]
        families = None if self._families is None else rounds * self._mixture.row_count + self._families[rows]
        bundles = bundle(footprint, records, families, settings.max_tokens or 0)
        bundles = bundles.take(moments[bundles.first_rows].argsort())
        shared = shared_keys(self._keys.take(rows[bundles.first_rows])) if self._keys else None
        batches = plan_mixed(
            len(bundles), bundles.footprints, settings, epoch, shared=shared, copies=None, is_one_dataset=False
        )
        batches = bundles.rows_of(batches)
        return Ragged(visits.take(batches.values), batches.offsets)

    @cached_property
    def _families(self) -> Array | None:
        """No family spans two datasets, since each may number its tasks from 0."""
        if not self.settings.together:
            return None
        first_rows = self._mixture.first_rows[self._datasets]
        return np.concatenate([first + cycle.families for first, cycle in zip(first_rows, self._cycles, strict=True)])

    def _visits(self, epoch: int) -> tuple[Array, Array | None]:
        """Return the epoch's visits with their datasets interleaved, and the `copies` that grouping by length needs."""
        visits, copies, bounds = [], [], []
        for cycle, number, positions in zip(self._cycles, self._datasets, self._positions(epoch), strict=True):
            epoch_rows = cycle.epoch_rows(positions, epoch)
            visits.append(
                epoch_rows.rounds * self._mixture.row_count + (epoch_rows.rows + self._mixture.first_rows[number])
            )
            copies.append(epoch_rows.copies if self.settings.group_by_length else None)
            bounds.append(self._bounds(cycle, epoch_rows))
        if len(visits) == 1:
            return visits[0], copies[0]
        order = interleaved(bounds, [int(each[-1]) for each in bounds])
        if all(each is None for each in copies):
            return np.concatenate(visits).take(order), None
        filled = [np.zeros_like(own) if each is None else each for own, each in zip(visits, copies, strict=True)]
        return np.concatenate(visits).take(order), np.concatenate(filled).take(order)

    def _bounds(self, cycle: Cycle, epoch_rows: EpochRows) -> Array:
        if self._mixture.by == "tokens" and len(self._cycles) > 1:
            return offsets_of(cycle.tokens(epoch_rows.rows, epoch_rows.rounds))
        return np.arange(len(epoch_rows.rows) + 1)

    def _footprints_of(self, rows: Array, rounds: Array) -> Footprints:
        if self.records.compiled.varies:
            return self.records.footprints(rows, epoch=rounds, seed=self.settings.seed)
        self._fixed = self._fixed or self._footprints(0)
        return {name: stream.take(rows) for name, stream in self._fixed.items()}

    def _index_keys(self, keys: Ragged) -> Ragged:
        return keys  # all of them, since any row may meet its own copy

    def _check_limits(self, worst: Footprints) -> None:
        """Allow for a row sharing a batch with copies of itself, since a round does not end where an epoch does."""
        first = 0
        for number, cycle in zip(self._datasets, self._cycles, strict=True):
            own = {name: stream.take(slice(first, first + cycle.size)) for name, stream in worst.items()}
            numbers, first = self._mixture.datasets[number].row_records, first + cycle.size
            with _naming(None if self._mixture.separate else self._mixture.names[number]):
                check_limits(own, numbers, self.settings, company="copies")


@contextmanager
def _naming(dataset: str | None) -> Iterator[None]:
    try:
        yield
    except SpecError as error:
        if dataset is None:
            raise
        raise SpecError(f"In the dataset {show(dataset)}: {error}") from None

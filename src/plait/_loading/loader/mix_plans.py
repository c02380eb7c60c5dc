"""The planner, bound to the datasets of a mix that share batches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from plait._core.errors import SpecError, show
from plait._core.orders import interleaved
from plait._core.ragged import Array, Ragged, offsets_of
from plait._data.mix import Mixture
from plait._data.mix.cycle import Cycle, Stretch
from plait._data.mix.mixture import Blend
from plait._data.mix.quotas import require_names
from plait._loading.loader.plans import Plans, field_names
from plait._loading.planner import Footprints, Settings, check_limits, shared_keys
from plait._loading.planner.mixed import plan_mixed


def plans_of_mix(
    mixture: Mixture, settings: Settings, sizes: Mapping[str, Any], distinct: bool | str | Sequence[str]
) -> list[MixPlans]:
    """`sizes` are the loader's batch_size and max_tokens, each of which may be given by name."""
    by_name = {argument: size for argument, size in sizes.items() if isinstance(size, Mapping)}
    for argument, size in by_name.items():
        if not mixture.separate:
            raise SpecError(f"{argument} by name needs batches of one dataset each. Pass separate=True to the mix.")
        require_names(argument, size, mixture.names)
    plans = []
    for blend, fields in zip(mixture.blends, _distinct_fields(mixture, field_names(distinct)), strict=True):
        name = mixture.names[blend.datasets.start]
        own = replace(settings, **{argument: size[name] for argument, size in by_name.items()})
        plans.append(MixPlans(mixture, blend, own, fields))
    return plans


def _distinct_fields(mixture: Mixture, distinct: bool | list[str]) -> list[bool | list[str]]:
    """Each blend goes by the fields that it has. A name that none has is kept, for the error that it raises."""
    if isinstance(distinct, bool):
        return [distinct] * len(mixture.blends)
    known = [{node.name for node in blend.records.compiled.nodes} for blend in mixture.blends]
    unknown = set(distinct).difference(*known)
    return [[name for name in distinct if name in own | unknown] for own in known]


class MixPlans(Plans):
    """Its batches list the mixture's visits."""

    def __init__(self, mixture: Mixture, blend: Blend, settings: Settings, distinct: bool | list[str]) -> None:
        self._mixture, self._datasets = mixture, blend.datasets
        self._cycles = mixture.cycles(seed=settings.seed, shuffle=settings.shuffle, datasets=blend.datasets)
        self._batch_tokens: dict[int, Array] = {}
        with _naming(mixture.names[blend.datasets.start] if mixture.separate else None):
            super().__init__(blend.records, settings, distinct)
        self.first_row = int(mixture.first_rows[blend.datasets.start])

    @property
    def has_even_epochs(self) -> bool:
        quotas = self._mixture.quotas
        return super().has_even_epochs and quotas.unit == "records" and len(quotas.amounts) == 1

    def rows_in(self, epoch: int) -> int:
        return sum(map(len, self._places(epoch)))

    def progress(self, epoch: int, delivered: Array) -> tuple[Array, int]:
        if self._mixture.by == "records":
            return super().progress(epoch, delivered)
        plan = self.of(epoch)
        if epoch not in self._batch_tokens:
            [cycle], (rounds, rows) = self._cycles, np.divmod(plan.values, self._mixture.row_count)
            self._batch_tokens = {epoch: offsets_of(cycle.tokens(rows - self.first_row, rounds))[plan.offsets]}
        sums = self._batch_tokens[epoch]
        return sums[plan.offsets.searchsorted(delivered)], int(sums[-1])

    def _places(self, epoch: int) -> list[range]:
        quotas = self._mixture.quotas
        return [cycle.places(quotas, number, epoch) for cycle, number in zip(self._cycles, self._datasets, strict=True)]

    def _plan(self, settings: Settings, epoch: int) -> Ragged:
        visits, copies = self._visits(epoch)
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

    def _visits(self, epoch: int) -> tuple[Array, Array | None]:
        """The epoch's visits with their datasets interleaved, and the `copies` that grouping by length needs."""
        visits, copies, bounds = [], [], []
        for cycle, number, places in zip(self._cycles, self._datasets, self._places(epoch), strict=True):
            stretch = cycle.stretch(places, epoch)
            visits.append(stretch.rounds * self._mixture.row_count + (stretch.rows + self._mixture.first_rows[number]))
            copies.append(stretch.copies if self.settings.group_by_length else None)
            bounds.append(self._bounds(cycle, stretch))
        if len(visits) == 1:
            return visits[0], copies[0]
        order = interleaved(bounds, [int(each[-1]) for each in bounds])
        if all(each is None for each in copies):
            return np.concatenate(visits).take(order), None
        filled = [np.zeros_like(own) if each is None else each for own, each in zip(visits, copies, strict=True)]
        return np.concatenate(visits).take(order), np.concatenate(filled).take(order)

    def _bounds(self, cycle: Cycle, stretch: Stretch) -> Array:
        if self._mixture.by == "tokens" and len(self._cycles) > 1:
            return offsets_of(cycle.tokens(stretch.rows, stretch.rounds))
        return np.arange(len(stretch.rows) + 1)

    def _footprints_of(self, rows: Array, rounds: Array) -> Footprints:
        if self.records.compiled.varies:
            return self.records.footprints(rows, epoch=rounds, seed=self.settings.seed)
        self._fixed = self._fixed or self._footprints(0)
        return {name: stream.take(rows) for name, stream in self._fixed.items()}

    def _index_keys(self, keys: Ragged) -> Ragged:
        return keys  # all of them, since any row may meet its own copy

    def _check_limits(self, worst: Footprints) -> None:
        """Any row may share a batch with copies of itself, as the cycles do not end where an epoch does."""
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

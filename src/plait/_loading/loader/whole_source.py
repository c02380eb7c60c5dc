"""What a dataset and a mix share as sources of plans: each epoch is planned whole, and alike on every rank."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from plait._core.errors import Error
from plait._core.orders import interleaved
from plait._data.dataset.families import require_family_name
from plait._data.dataset.record_set import RowSource
from plait._data.dataset.summary import Summary, added_up
from plait._encoding.spec.batch import Batch
from plait._loading.loader.delivery import Delivery
from plait._loading.loader.plans import Plans
from plait._loading.loader.source import LoaderOptions, Pass, PlanSource
from plait._loading.loader.state import require_version
from plait._loading.planner.ranks import Position, Steps, count_steps, deal


class WholeSource(PlanSource[Position]):
    """A `DatasetSource` or a `MixSource`.

    Attributes:
        rows: What the batches are made of.
        plans: One for each group of rows that may share a batch. They take turns.
    """

    def __init__(self, rows: RowSource, plans: Sequence[Plans], options: LoaderOptions) -> None:
        self.rows, self.plans, self.options = rows, plans, options
        if options.settings.together is not None:
            require_family_name(list(rows.named_datasets.values()), options.settings.together, "together")
        self.delivery = Delivery(rows, options.settings.seed, options.delivery)

    def start(self, epoch: int, previous: Position | None = None) -> Position:
        return (0,) * len(self.plans)

    def begin_pass(self, epoch: int, position: Position) -> Pass[Position]:
        return _WholePass(self.delivery, self.steps(epoch, position), epoch)

    def restore(self, state: Mapping[str, Any], *, changed: bool = False) -> tuple[int, Position]:
        require_version(state)
        if changed:
            raise Error(
                "changed=True needs a run that streams, since any other state is a place in one fixed plan. Begin such "
                "a run on data from prepare or load with streaming=True."
            )
        return self._restore(state)

    @abstractmethod
    def _restore(self, state: Mapping[str, Any]) -> tuple[int, Position]: ...

    def summary(self, position: Position) -> Summary:
        datasets = self.rows.named_datasets.values()
        return added_up([records.summary() for records in datasets], [0] * len(datasets))

    def with_labels(self, filler: Batch, epoch: int) -> Batch:
        return self.delivery.one_row(self._row_of_filler(filler), epoch, filler=False)

    def rows_in(self, epoch: int) -> int:
        return sum(plans.rows_in(epoch) for plans in self.plans)

    def describe(self, epoch: int) -> str:
        has_one_row_each = all(plans.records.row_counts is None for plans in self.plans)
        return f"{self.rows_in(epoch):,} {'records' if has_one_row_each else 'rows'}"

    def count_steps(self, epoch: int) -> int:
        world_size, drop_last = self.options.world_size, self.options.settings.drop_last
        return sum(count_steps(plans.count(epoch), world_size, drop_last=drop_last) for plans in self.plans)

    def steps(self, epoch: int, position: Position, rank: int | None = None) -> Steps:
        """Return what is left for this rank, or for another, from a position on. All plans advance at the same pace."""
        options = self.options
        rank = options.rank if rank is None else rank
        shares = [
            deal(plans.of(epoch), delivered, rank, options.world_size, drop_last=options.settings.drop_last)
            for plans, delivered in zip(self.plans, position, strict=True)
        ]
        filler_rows = [plans.first_row for plans in self.plans]
        if len(shares) == 1:
            return Steps.of(shares, position, np.arange(len(shares[0].delivered)), filler_rows)
        progress = [
            plans.progress(epoch, np.append(delivered, share.delivered))
            for plans, delivered, share in zip(self.plans, position, shares, strict=True)
        ]
        return Steps.of(shares, position, interleaved(*zip(*progress, strict=True)), filler_rows)

    def _row_of_filler(self, filler: Batch) -> int:
        return 0


class _WholePass(Pass[Position]):
    def __init__(self, delivery: Delivery, steps: Steps, epoch: int) -> None:
        self._delivery, self._steps, self._epoch, self._taken = delivery, steps, epoch, 0

    def batches(self) -> Generator[Batch, None, None]:
        with closing(self._delivery.batches(self._steps, self._epoch)) as batches:
            for batch in batches:
                self._taken += 1
                yield batch

    @property
    def position(self) -> Position:
        return self._steps.position_after(self._taken)

    @property
    def steps_left(self) -> int:
        return len(self._steps) - self._taken

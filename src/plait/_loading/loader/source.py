"""The one interface through which a loader gets its plans, whatever kind of data it was given."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import singledispatch
from typing import Any

import numpy as np

from plait._core.errors import SpecError, show
from plait._core.orders import interleaved
from plait._data.dataset.families import require_family_name
from plait._data.dataset.record_set import RowSource
from plait._encoding.spec.batch import Batch
from plait._loading.loader.plans import Plans
from plait._loading.planner.planner import Settings
from plait._loading.planner.ranks import Position, Steps, count_steps, deal


@dataclass(frozen=True)
class LoaderOptions:
    """The loader's arguments that decide which rows come when.

    Attributes:
        sizes: "batch_size" or "max_tokens", as the user gave it. For a mix it may map the datasets' names to numbers.
        distinct: True, False or the sorted names of some fields.
    """

    settings: Settings
    sizes: Mapping[str, Any]
    distinct: bool | list[str]
    rank: int
    world_size: int


class PlanSource(ABC):
    """What one rank gets in any epoch, from any position in it. It keeps no position of its own.

    A loader uses `rows`, `start`, `steps`, `count_steps`, `describe`, `save` and `restore`. `plan_source` makes
    a `DatasetSource` or a `MixSource`. Neither has to do with `plait.Source`, which reads files.

    Attributes:
        rows: What the batches are made of.
        plans: One for each group of rows that may share a batch. They take turns.
    """

    def __init__(self, rows: RowSource, plans: Sequence[Plans], options: LoaderOptions) -> None:
        self.rows, self.plans, self.options = rows, plans, options
        if options.settings.together is not None:
            require_family_name(list(rows.named_datasets.values()), options.settings.together, "together")

    @abstractmethod
    def save(self, epoch: int, position: Position) -> dict[str, Any]:
        """Return a position as a state, with all that it must be a position in."""

    @abstractmethod
    def restore(self, state: Mapping[str, Any]) -> tuple[int, Position]:
        """Return a state's epoch and position. Refuse one that was saved with other data or other settings."""

    @property
    def start(self) -> Position:
        return (0,) * len(self.plans)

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

    def row_of_filler(self, filler: Batch) -> int:
        """Return the row that a filler was made from."""
        return 0


@singledispatch
def plan_source(data: object, options: LoaderOptions) -> PlanSource:
    """Make the source of plans for a loader's data. Each kind of data registers its own."""
    raise SpecError(f"data must be a prepared dataset, not {show(data)}. Pass it through plait.prepare first.")

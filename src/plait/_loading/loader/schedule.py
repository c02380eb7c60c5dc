"""What one rank gets in any epoch. A loader adds only its own position to that."""

from __future__ import annotations

from collections.abc import Generator, Sequence
from dataclasses import dataclass

import numpy as np

from plait._core.orders import interleaved
from plait._data.mix import Mixture
from plait._encoding.spec.batch import Batch
from plait._loading.loader.delivery import Delivery
from plait._loading.loader.plans import Plans
from plait._loading.planner import Position, Settings, Steps, count_steps, deal


@dataclass(frozen=True)
class Schedule:
    """It has several `plans` only for a mix in separate batches: one for each dataset."""

    plans: Sequence[Plans]
    delivery: Delivery
    rank: int
    world_size: int

    @property
    def settings(self) -> Settings:
        """All plans have the same, but for their batches' size."""
        return self.plans[0].settings

    @property
    def start(self) -> Position:
        return (0,) * len(self.plans)

    def rows_in(self, epoch: int) -> int:
        return sum(plans.rows_in(epoch) for plans in self.plans)

    def count_steps(self, epoch: int) -> int:
        drop_last = self.settings.drop_last
        return sum(count_steps(plans.count(epoch), self.world_size, drop_last=drop_last) for plans in self.plans)

    def steps(self, epoch: int, position: Position) -> Steps:
        """What is left from that position on. The plans take turns so that all advance at the same pace."""
        shares = [
            deal(plans.of(epoch), delivered, self.rank, self.world_size, drop_last=self.settings.drop_last)
            for plans, delivered in zip(self.plans, position, strict=True)
        ]
        if len(shares) == 1:
            return Steps.of(shares, position, np.arange(len(shares[0].delivered)))
        progress = [
            plans.progress(epoch, np.append(delivered, share.delivered))
            for plans, delivered, share in zip(self.plans, position, shares, strict=True)
        ]
        return Steps.of(shares, position, interleaved(*zip(*progress, strict=True)))

    def batches(self, steps: Steps, epoch: int) -> Generator[Batch, None, None]:
        fillers = {step: self.plans[steps.plans[step]].first_row for step in steps.fillers}
        return self.delivery.batches(steps.batches, fillers, epoch)

    def every_row(self, epoch: int) -> Generator[Batch, None, None]:
        """This rank's share of one dataset's whole epoch, with nothing dropped."""
        [plans] = self.plans
        share = deal(plans.without_dropping(epoch), 0, self.rank, self.world_size, drop_last=False)
        return self.batches(Steps.of([share], self.start, np.arange(len(share.delivered))), epoch)

    def in_place_of(self, filler: Batch, epoch: int) -> Batch:
        """The record that a filler was made from, with its targets."""
        data, row = self.delivery.data, 0
        if isinstance(data, Mixture) and filler.info.datasets:
            row = int(data.first_rows[data.names.index(filler.info.datasets[0])])
        return self.delivery.one_row(row, epoch, filler=False)

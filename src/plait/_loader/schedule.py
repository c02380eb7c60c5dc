"""What one rank gets in any epoch. A loader adds only its own position to that."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass

from plait._loader.delivery import Delivery
from plait._loader.plans import Plans
from plait._plan import Share, count_steps, deal
from plait._spec.batch import Batch


@dataclass(frozen=True)
class Schedule:
    plans: Plans
    delivery: Delivery
    rank: int
    world_size: int

    def share(self, epoch: int, delivered: int) -> Share:
        """What is left once all ranks together have delivered so many rows."""
        drop_last = self.plans.settings.drop_last
        return deal(self.plans.of(epoch), delivered, self.rank, self.world_size, drop_last=drop_last)

    def steps(self, epoch: int) -> int:
        return count_steps(self.plans.count(epoch), self.world_size, drop_last=self.plans.settings.drop_last)

    def every_row(self, epoch: int) -> Generator[Batch, None, None]:
        """This rank's share of the whole epoch, with nothing dropped."""
        share = deal(self.plans.without_dropping(epoch), 0, self.rank, self.world_size, drop_last=False)
        return self.delivery.batches(share, epoch)

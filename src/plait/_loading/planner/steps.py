"""One rank's steps, where several plans take turns. All ranks follow the same plan at each step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from plait._core.ragged import Array, Ragged, offsets_of, owners
from plait._loading.planner.ranks import Share

Position = tuple[int, ...]
"""For each plan, the rows that all ranks together have delivered."""


@dataclass(frozen=True)
class Steps:
    """`batches` are those of all steps but the `fillers`. Each step has its plan's number, and that plan's position."""

    start: Position
    batches: Ragged
    fillers: list[int]
    plans: Array
    delivered: Array

    @classmethod
    def of(cls, shares: Sequence[Share], start: Position, order: Array) -> Steps:
        """`order` is for the shares' steps, numbered end to end."""
        counts = np.array([len(share.delivered) for share in shares])
        is_filler = np.zeros(len(order), np.bool_)
        is_filler[counts.cumsum()[[share.filler for share in shares]] - 1] = True
        batches = shares[0].batches
        if len(shares) > 1:
            batches = Ragged.concatenate([share.batches for share in shares])
            batches = batches.take(offsets_of(~is_filler)[order[~is_filler[order]]])
        delivered = np.concatenate([share.delivered for share in shares])
        return cls(start, batches, is_filler[order].nonzero()[0].tolist(), owners(counts)[order], delivered[order])

    def __len__(self) -> int:
        return len(self.plans)

    def position_after(self, steps: int) -> Position:
        taken = slice(max(steps - 1, 0) if len(self.start) == 1 else 0, steps)
        position = np.array(self.start)
        np.maximum.at(position, self.plans[taken], self.delivered[taken])
        return tuple(position.tolist())

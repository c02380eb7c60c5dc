"""What each dataset of a mix gives to an epoch."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from plait._data.mix import Mixture
from plait._report.model import DatasetShare, EpochShares


def epoch_shares(mixture: Mixture) -> Iterator[EpochShares]:
    """Of each epoch that has weights of its own, under seed 0."""
    cycles = mixture.cycles(seed=0, shuffle=True)
    for epoch in range(len(mixture.quotas.amounts)):
        shares = []
        for number, (name, cycle) in enumerate(zip(mixture.names, cycles, strict=True)):
            rows, rounds, _ = cycle.epoch_rows(cycle.positions(mixture.quotas, number, epoch), epoch)
            tokens = int(cycle.tokens(rows, rounds).sum(dtype=np.int64))
            shares.append(DatasetShare(name, len(rows), tokens, len(rows) / cycle.size))
        yield EpochShares(epoch, shares)

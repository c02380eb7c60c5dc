"""The epoch that a draw belongs to. In a mix each record has its own: the number of times that it came before."""

from __future__ import annotations

import numpy as np

from plait._core.hashing import salt
from plait._core.ragged import Array

Epoch = int | Array
"""One for all rows, or one for each."""


def of_rows(epoch: Epoch, rows: slice) -> Epoch:
    return epoch[rows] if isinstance(epoch, np.ndarray) else epoch


def of_members(epoch: Epoch, sizes: Array) -> Epoch:
    return epoch.repeat(sizes) if isinstance(epoch, np.ndarray) else epoch


def epoch_salt(seed: int, epoch: Epoch, *purpose: object) -> np.uint64 | Array:
    """`salt`, for each row's epoch."""
    if not isinstance(epoch, np.ndarray):
        return salt(seed, epoch, *purpose)
    epochs, places = np.unique(epoch, return_inverse=True)
    return np.array([salt(seed, each, *purpose) for each in epochs.tolist()], np.uint64)[places]

"""Random numbers that are pure functions of their keys, so a draw never depends on the draws before it.

Saved loader states depend on every bit of these functions, so they never change.
"""

from __future__ import annotations

import numpy as np

from plait._core.hashing import fingerprint
from plait._core.ragged import Array

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


_ROUNDS = [(np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)), (np.uint64(27), np.uint64(0x94D049BB133111EB))]


_LAST_SHIFT = np.uint64(31)


def salt(*parts: object) -> np.uint64:
    """Hash any JSON values, such as a seed, an epoch and the name of what is drawn, into a uint64."""
    return np.uint64(int(fingerprint(*parts)[:16], 16))


def hash_with(keys: Array, other: Array | np.uint64 | int) -> Array:
    """Hash each key with `other` into a uint64, by SplitMix64's finaliser. For a fixed `other`, no keys collide."""
    mixed = keys.astype(np.uint64, copy=False) * _GOLDEN
    mixed = mixed + np.asarray(other).astype(np.uint64, copy=False)
    for shift, factor in _ROUNDS:
        mixed ^= mixed >> shift
        mixed *= factor
    mixed ^= mixed >> _LAST_SHIFT
    return mixed


def draw_below(keys: Array, bounds: Array | int) -> Array:
    """Turn hashed keys into uniform draws from `range(bound)`."""
    return (keys % np.asarray(bounds).astype(np.uint64)).astype(np.int64)


Epoch = int | Array
"""One epoch for all rows or, in a mix, one for each: the number of times that the row came before."""


def epochs_of_rows(epoch: Epoch, rows: slice) -> Epoch:
    return epoch[rows] if isinstance(epoch, np.ndarray) else epoch


def epochs_of_members(epoch: Epoch, sizes: Array) -> Epoch:
    return epoch.repeat(sizes) if isinstance(epoch, np.ndarray) else epoch


def epoch_salt(seed: int, epoch: Epoch, *purpose: object) -> np.uint64 | Array:
    """Return the `salt` of the epoch, or an array of them if each row has its own epoch."""
    if not isinstance(epoch, np.ndarray):
        return salt(seed, epoch, *purpose)
    epochs, indices = np.unique(epoch, return_inverse=True)
    return np.array([salt(seed, each, *purpose) for each in epochs.tolist()], np.uint64)[indices]

"""Fingerprints of content, and random draws that are pure functions of their keys.

Stored keys and saved loader states depend on every bit of these functions, so they never change.
"""

from __future__ import annotations

import json
from itertools import pairwise

import numpy as np
import xxhash

from plait._core.ragged import Array, Ragged

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_ROUNDS = [(np.uint64(30), np.uint64(0xBF58476D1CE4E5B9)), (np.uint64(27), np.uint64(0x94D049BB133111EB))]
_LAST_SHIFT = np.uint64(31)


def fingerprint(*parts: object) -> str:
    """32 hex digits for any JSON values."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts).encode())


def array_fingerprint(*arrays: Array) -> str:
    """32 hex digits for some arrays of whole numbers, end to end."""
    digest = xxhash.xxh3_128()
    for numbers in arrays:
        digest.update(np.ascontiguousarray(numbers, "<i8").data)
    return digest.hexdigest()


def salt(*parts: object) -> np.uint64:
    """A key for any JSON values, such as a seed, an epoch and the name of what is drawn."""
    return np.uint64(int(fingerprint(*parts)[:16], 16))


def mix(keys: Array, other: Array | np.uint64 | int) -> Array:
    """Hash each key with `other` into a uint64, by SplitMix64's finaliser. For a fixed `other`, no two keys collide."""
    mixed = keys.astype(np.uint64, copy=False) * _GOLDEN
    mixed = mixed + np.asarray(other).astype(np.uint64, copy=False)
    for shift, factor in _ROUNDS:
        mixed ^= mixed >> shift
        mixed *= factor
    mixed ^= mixed >> _LAST_SHIFT
    return mixed


def below(keys: Array, bounds: Array | int) -> Array:
    """Turn hashed keys into uniform draws from `range(bound)`."""
    return (keys % np.asarray(bounds).astype(np.uint64)).astype(np.int64)


def row_keys(rows: Ragged) -> Array:
    """A uint64 for the bytes of each row."""
    data, digest = rows.values.tobytes(), xxhash.xxh3_64_digest  # bytes slice and join faster than views and ints
    bounds = (rows.offsets * rows.values.itemsize).tolist()
    digests = b"".join([digest(data[start:stop]) for start, stop in pairwise(bounds)])
    return np.frombuffer(digests, ">u8").astype(np.uint64)

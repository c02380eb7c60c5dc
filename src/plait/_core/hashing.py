"""Hashes of content.

Stored keys and saved loader states depend on every bit of these functions, so they never change.
"""

from __future__ import annotations

import json
import math
from itertools import pairwise

import numpy as np
import xxhash

from plait._core.ragged import Array, Ragged


def fingerprint(*parts: object) -> str:
    """Hash any JSON values into 32 hex digits."""
    return xxhash.xxh3_128_hexdigest(json.dumps(parts).encode())


def array_fingerprint(*arrays: Array) -> str:
    """Hash some arrays of whole numbers, end to end, into 32 hex digits."""
    digest = xxhash.xxh3_128()
    for numbers in arrays:
        digest.update(np.ascontiguousarray(numbers, "<i8").data)
    return digest.hexdigest()


def row_keys(rows: Ragged) -> Array:
    """Hash the bytes of each row into a uint64."""
    data, digest = rows.values.tobytes(), xxhash.xxh3_64_digest  # bytes slice and join faster than views and ints
    bounds = (rows.offsets * (rows.values.itemsize * math.prod(rows.values.shape[1:]))).tolist()
    digests = b"".join([digest(data[start:stop]) for start, stop in pairwise(bounds)])
    return np.frombuffer(digests, ">u8").astype(np.uint64)

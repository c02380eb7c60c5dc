"""From the subjects of rows or members to those of their records. `Node.subjects` says what a subject is."""

from __future__ import annotations

import numpy as np

from plait._core.arrays import Arrays
from plait._core.ragged import Array, Ragged, ranges, starts_and_lengths


def rows_of_records(arrays: Arrays, row_bounds: str | None, records: Array) -> Ragged:
    if row_bounds is None:
        return Ragged(records, np.arange(len(records) + 1))
    starts, counts = starts_and_lengths(arrays[row_bounds], records)
    return Ragged.from_lengths(ranges(starts, counts), counts)


def first_subjects(keys: Ragged) -> Array:
    """Return each record's first key that is not 0, or else 0."""
    places = keys.values.nonzero()[0]
    bounds = places.searchsorted(keys.offsets)
    firsts = np.append(keys.values[places], np.uint64(0))[bounds[:-1]]
    return np.where(np.diff(bounds) > 0, firsts, np.uint64(0))


def common_subjects(keys: Ragged) -> Array:
    """Return the key that all of a record's members have, or 0 if they differ."""
    lowest = keys.reduce(np.minimum)
    return np.where(lowest == keys.reduce(np.maximum), lowest, np.uint64(0))

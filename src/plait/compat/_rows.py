"""Turns the features that a collator is handed into checked columns and padded arrays."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from plait._core.errors import Error, show
from plait._core.padding import pad_rows
from plait._core.ragged import Array, Ragged

Features = Sequence[Mapping[str, Any]]


def require_features(features: Features) -> None:
    if not len(features):
        raise Error("The batch has no features. Pass at least one.")


def column(features: Features, key: str) -> list[Any]:
    """Return each feature's value for this key, and refuse a feature that lacks it."""
    values = [feature.get(key) for feature in features]
    for number, value in enumerate(values):
        if value is None:
            raise Error(f"Feature {number} of the batch has no {show(key)}. Give it to every feature.")
    return values


def optional_column(features: Features, key: str) -> list[Any] | None:
    """Return each feature's value for this key, or None if no feature has it."""
    return column(features, key) if any(feature.get(key) is not None for feature in features) else None


def ragged(name: str, rows: Sequence[Any]) -> Ragged:
    """Join rows of integers, each of which is a list, a tuple, an array or a tensor."""
    try:
        return Ragged.from_lists(rows)
    except (TypeError, OverflowError):
        pass  # not plain lists of ids: labels with -100, for one
    try:
        rows = [row.tolist() if hasattr(row, "tolist") else row for row in rows]
        packed = b"".join(struct.pack(f"{len(row)}q", *row) for row in rows)  # three times as fast as NumPy
    except (TypeError, struct.error):
        raise Error(f"Each row of {name} must be a list of whole numbers, but the rows are {show(rows)}.") from None
    return Ragged.from_lengths(np.frombuffer(packed, np.int64), list(map(len, rows)))


def pad_to_width(rows: Ragged, width: int, fill: int, *, left: bool = False) -> Array:
    return pad_rows(rows.values, rows.starts, rows.lengths, width, fill, left=left)


def require_equal(first: str, counts: Array | Sequence[int], second: str, others: Array | Sequence[int]) -> None:
    """Refuse a row whose two counts differ, since every later row would then get another row's data."""
    differ = np.not_equal(counts, others)
    if differ.any():
        row = int(differ.argmax())
        raise Error(f"Row {row} of the batch has {counts[row]} {first} but {others[row]} {second}. They must agree.")

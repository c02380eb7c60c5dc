"""What a user's field returns from `encode`, on its way into a store's arrays and out again."""

from __future__ import annotations

from collections.abc import Hashable, Mapping

import numpy as np

from plait._core.arrays import Arrays, ragged_arrays
from plait._core.hashing import row_keys
from plait._core.ragged import Array, Ragged
from plait._core.randomness import hash_with
from plait._input.images import StoredImage, image_arrays, images_in


class ImageList(list[StoredImage | None]):
    """An image, or None, for each record."""


StoredValues = Array | Ragged | ImageList
"""What a user's field stores under one name: an array with a row for each record, rows of unlike lengths, or images."""

IMAGES = ".images.values"  # ends the name of the array that holds an `ImageList`


def to_store(name: str, values: StoredValues) -> dict[str, Array]:
    """Return the arrays for these values. `name` is the field's path and its own name for them."""
    if isinstance(values, ImageList):
        return image_arrays(name + IMAGES, ([image] if image else [] for image in values))
    name += ".values"
    if not isinstance(values, Ragged):
        return {name: values}
    arrays = ragged_arrays(name, Ragged.from_lengths(values.flat, values.lengths))
    if arrays[name].shape == (0,) and arrays[name].dtype == np.int64:
        del arrays[name]  # empty lists have no dtype or shape that the other chunks' should agree with
    return arrays


def from_store(arrays: Arrays, name: str, rows: Array) -> StoredValues:
    if name + IMAGES in arrays:
        return ImageList(own[0] if own else None for own in images_in(arrays, name + IMAGES, rows))
    name += ".values"
    if f"{name}.offsets" not in arrays:
        return arrays[name][rows]
    return Ragged(arrays.get(name, np.zeros(0, np.int64)), arrays[f"{name}.offsets"]).take(rows)


def take_rows(values: StoredValues, rows: Array) -> StoredValues:
    if isinstance(values, ImageList):
        return ImageList(values[row] for row in rows.tolist())
    return values.take(rows) if isinstance(values, Ragged) else values[rows]


def row_shape(values: StoredValues) -> tuple[int, ...]:
    """Return the shape that must be the same for every record. It has -1 for a length that may differ."""
    if isinstance(values, ImageList):
        return ()
    return (-1, *values.values.shape[1:]) if isinstance(values, Ragged) else values.shape[1:]


def hash_rows(stored: Mapping[str, StoredValues], count: int) -> Array:
    keys = np.zeros(count, np.uint64)
    for name in sorted(stored):
        values = stored[name]
        if isinstance(values, ImageList):
            values = np.array([image.key if image else 0 for image in values], np.uint64)
        rows = values if isinstance(values, Ragged) else Ragged(values, np.arange(count + 1))
        keys = hash_with(keys, row_keys(Ragged(_whole_as_int(rows.values), rows.offsets)))
    return keys


def identities_of_rows(stored: Mapping[str, StoredValues], count: int) -> list[Hashable] | None:
    """Return what is equal for rows that may be stored once. That is worth it only for images, so else return None."""
    images = [values for values in stored.values() if isinstance(values, ImageList)]
    return list(zip(hash_rows(stored, count).tolist(), *images, strict=True)) if images else None


def _whole_as_int(numbers: Array) -> Array:
    """Give 2.0 the bits of 2, since NumPy makes a record's whole numbers floats if a neighbour has a fraction."""
    if numbers.dtype != np.float64:
        return numbers
    with np.errstate(invalid="ignore"):
        whole = numbers.astype(np.int64)
    return np.where(whole == numbers, whole, numbers.view(np.int64))

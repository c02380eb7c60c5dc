"""Columns that a field reads as arrays. They stay NumPy arrays, since lists and JSON text are many times slower.

A value that is not plainly an array of numbers is left as it is, for the field to say what is wrong with it.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import xxhash

from plait._core.ragged import Array


class TextWithArrays(str):
    """A record's JSON text, and beside it its `arrays`. The text has a hash of each, so a digest covers them."""

    arrays: dict[str, Array]


def arrays_in(record: Mapping[str, Any], columns: Collection[str]) -> dict[str, Array]:
    """Return those of the columns that hold an array of numbers. They are copies, since a source may reuse its own."""
    arrays = {}
    for column in columns:
        try:
            array = np.asarray(value := record.get(column))
        except (ValueError, TypeError, RuntimeError):  # lists of unlike length, or a tensor that NumPy cannot take
            continue
        if (
            array.ndim
            and array.dtype.kind in "biuf"
            and not (has_masked_entries(value) or may_be_rounded(value, array))
        ):
            arrays[column] = array.copy()
    return arrays


def has_masked_entries(value: Any) -> bool:
    """Say whether a NumPy mask hides any entry. `np.asarray` would drop that mask."""
    if isinstance(value, list | tuple) and value and isinstance(value[0], np.ndarray):
        return any(map(np.ma.is_masked, value))
    return bool(np.ma.is_masked(value))


def may_be_rounded(value: Any, array: Array) -> bool:
    """Say whether NumPy may have rounded a large whole number of a list, to make an `array` of floats."""
    return isinstance(value, list | tuple) and array.dtype == np.float64 and bool((abs(array) >= 2.0**53).any())


def array_digest(array: Array) -> str:
    return f"{array.dtype.str} {array.shape} {xxhash.xxh3_128_hexdigest(array.tobytes())}"


def bytes_beside(text: object) -> int:
    return sum(array.nbytes for array in text.arrays.values()) if isinstance(text, TextWithArrays) else 0


def arrow_cells(column: Any) -> list[Any]:
    """Return the cells of an Arrow column, as arrays where they can be."""
    import pyarrow as pa

    cells = []
    for chunk in column.chunks if isinstance(column, pa.ChunkedArray) else [column]:
        lists = chunk.storage if isinstance(chunk, pa.ExtensionArray) else chunk
        for row in range(len(chunk)):
            array = _as_array(lists.slice(row, 1))
            if array is not None and isinstance(chunk.type, pa.FixedShapeTensorType):  # which Arrow holds flat
                array = array.reshape(chunk.type.shape)
                array = array.transpose(chunk.type.permutation or range(array.ndim))
            cells.append(chunk[row].as_py() if array is None else array)
    return cells


def _as_array(cell: Any) -> Array | None:
    """Unnest an Arrow array of one cell, or return None if its lists differ in length or hold more than numbers."""
    import pyarrow as pa

    shape = []
    while isinstance(cell, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray) and not cell.null_count:
        lengths = np.unique(cell.value_lengths())
        if len(lengths) != 1 or isinstance(cell, pa.MapArray):
            return None
        shape.append(int(lengths[0]))
        cell = cell.flatten()
    are_numbers = pa.types.is_integer(cell.type) or pa.types.is_floating(cell.type) or pa.types.is_boolean(cell.type)
    return cell.to_numpy(zero_copy_only=False).reshape(shape) if shape and are_numbers and not cell.null_count else None

"""A column of a record as an array of a declared dtype, in which no value changes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from plait._core.errors import Fault, show
from plait._core.ragged import Array
from plait._encoding.fields.rows import Rows

_WORDS = {"true": 1, "false": 0}


def read_numbers(
    rows: Rows, column: str, dtype: str, *, size: int | None = None, optional: bool = False, inherit: bool = True
) -> tuple[Array, Array]:
    """A column's values, 0 where one is missing or faulty, and which are present."""
    values = rows.column(column, inherit=inherit)
    shape = (len(values), size) if size else (len(values),)
    if (whole := exact_array(values, dtype)) is not None and whole.shape == shape:
        return whole, np.ones(len(values), np.bool_)
    result, present = np.zeros(shape, dtype), np.zeros(len(values), np.bool_)
    if optional and not size and {*map(type, values)} <= {float, int, type(None)}:
        known = [value for value in values if value is not None]
        if (whole := exact_array(known, dtype)) is not None:
            present[:] = [value is not None for value in values]
            result[present] = whole
            return result, present
    convert = converter(dtype)
    for row, value in enumerate(values):
        value = value.tolist() if hasattr(value, "tolist") else value
        if value is None or (isinstance(value, str) and not value.strip()) or (optional and value != value):
            if not optional:
                rows.fail_missing(row, column)
            continue
        try:
            if isinstance(value, list | tuple) != bool(size) or (size and len(value) != size):
                raise ValueError(f"a list of {size} numbers" if size else "one number, as no size= is declared")
            result[row], present[row] = [*map(convert, value)] if size else convert(value), True
        except ValueError as error:
            problem = f"it must be {error}, not {show(value)}"
            rows.fail(row, Fault("wrong number", column, problem, "Correct it, or declare the field to fit"))
    return result, present


def exact_array(values: list[Any], dtype: str) -> Array | None:
    """All values at once, if they are plain finite numbers that the dtype holds; otherwise None."""
    try:
        found = np.array(values)
    except ValueError:
        return None
    if found.dtype.kind not in "biuf" or (found.dtype.kind == "f" and not dtype.startswith("float") and found.size):
        return None
    with np.errstate(all="ignore"):
        result = found.astype(dtype)
    return result if (np.isfinite(result) if dtype.startswith("float") else result == found).all() else None


def converter(dtype: str) -> Callable[[object], float]:
    """Checks one value. Its ValueError says what the value must be."""
    whole = not dtype.startswith("float")
    limits: Any = np.finfo(dtype) if not whole else np.iinfo("uint8" if dtype == "bool" else dtype)
    least, most = (int(limits.min), 1 if dtype == "bool" else int(limits.max))
    expected = "0 or 1" if dtype == "bool" else f"a {'whole' if whole else 'finite'} number that fits {dtype}"

    def convert(value: object) -> float:
        if isinstance(value, str) and "_" not in value:
            text = value.strip().lower()
            try:
                value = _WORDS[text] if text in _WORDS else int(text) if text.lstrip("+-").isdecimal() else float(text)
            except ValueError:
                raise ValueError(expected) from None
        if not isinstance(value, int | float) or not least <= value <= most or (whole and value != math.floor(value)):
            raise ValueError(expected)
        return value

    return convert

"""Reading a column as texts, or as numbers of a declared dtype. No value is changed on the way."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from plait._core.errors import Fault, show
from plait._core.ragged import Array
from plait._encoding.fields.items import Items
from plait._input.images import StoredImage, read_image

_WORDS = {"true": 1, "false": 0}


def as_python(value: Any) -> Any:
    """Turn an array, a tensor or a NumPy number into lists and Python numbers. Leave anything else as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def read_numbers(
    items: Items, column: str, dtype: str, *, size: int | None = None, optional: bool = False, inherit: bool = True
) -> tuple[Array, Array]:
    """Return a column's numbers, with 0 where one is missing or faulty, and a mask of those that are present."""
    values = items.column(column, inherit=inherit)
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
    for item, value in enumerate(values):
        value = as_python(value)
        if value is None or (isinstance(value, str) and not value.strip()) or (optional and value != value):
            if not optional:
                items.fail_missing(item, column)
            continue
        try:
            if isinstance(value, list | tuple) != bool(size) or (size and len(value) != size):
                raise ValueError(f"a list of {size} numbers" if size else "one number, as no size= is declared")
            result[item], present[item] = [*map(convert, value)] if size else convert(value), True
        except ValueError as error:
            problem = f"it must be {error}, not {show(value)}"
            cure = "Correct it, or declare the field to fit"
            if isinstance(value, list | tuple):
                cure += ". For a matrix, or lists of unlike length, use plait.Array"
            items.fail(item, Fault("wrong number", column, problem, cure))
    return result, present


def exact_array(values: Any, dtype: str, *, minus_infinity: bool = False) -> Array | None:
    """Convert all values at once if they are plain finite numbers that fit the dtype. Otherwise return None.

    With `minus_infinity`, a float may be that too. An array of this dtype is not copied.
    """
    try:
        found = np.asarray(values)
    except ValueError:
        return None
    if found.dtype.kind not in "biuf" or (found.dtype.kind == "f" and not dtype.startswith("float") and found.size):
        return None
    with np.errstate(all="ignore"):
        result = found.astype(dtype, copy=False)
    fits = np.isfinite(result) if dtype.startswith("float") else result == found
    if minus_infinity:
        fits |= found == -np.inf
    return result if fits.all() else None


def converter(dtype: str) -> Callable[[object], float]:
    """Return a function that checks and converts one value. Its ValueError says what the value must be."""
    whole = not dtype.startswith("float")
    limits: Any = np.finfo(dtype) if not whole else np.iinfo("uint8" if dtype == "bool" else dtype)
    least, most = int(limits.min), 1 if dtype == "bool" else int(limits.max)
    expected = "0 or 1" if dtype == "bool" else f"a {'whole' if whole else 'finite'} number that fits {dtype}"

    def convert(value: object) -> float:
        if isinstance(value, str) and "_" not in value:
            text = value.strip().lower()
            try:
                value = _parse_number(text)
            except ValueError:
                raise ValueError(expected) from None
        if not isinstance(value, int | float) or not least <= value <= most or (whole and value != math.floor(value)):
            raise ValueError(expected)
        return value

    return convert


def _parse_number(text: str) -> float:
    if text in _WORDS:
        return _WORDS[text]
    return int(text) if text.lstrip("+-").isdecimal() else float(text)


def read_images(items: Items, column: str, values: list[Any]) -> list[StoredImage | None]:
    """Read a column's values as one image each, with None where that is missing or faulty."""
    images: list[StoredImage | None] = [None] * len(values)
    for item, value in enumerate(values):
        if isinstance(value, list | tuple) and len(value) <= 1:  # as in a column "images"
            value = next(iter(value), None)
        is_blank = (isinstance(value, str) and not value.strip()) or (isinstance(value, float) and value != value)
        if value is None or is_blank or items.owner(item) in items.faults:
            continue
        try:
            images[item] = read_image(value, items.access(item, column))
        except Fault as fault:
            items.fail(item, fault.in_field(column))
    return images


def read_texts(items: Items, column: str, *, optional: bool = False, inherit: bool = True) -> list[str]:
    """Return a column as texts. A number is written out, and a faulty value is reported and read as empty."""
    values = items.column(column, inherit=inherit)
    for item in [item for item, value in enumerate(values) if type(value) is not str]:
        value, values[item] = values[item], ""
        if value is None or (isinstance(value, float) and value != value):  # pandas writes NaN for nothing
            if not optional:
                items.fail_missing(item, column)
        elif isinstance(value, str | int | float) and not isinstance(value, bool):
            values[item] = str(value)
        else:
            items.fail(item, Fault("wrong type", column, f"it must be text, not {show(value)}", "Convert it with map="))
    return values

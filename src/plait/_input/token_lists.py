"""Reading one record's ids, masks and numbers, be they lists, NumPy arrays or torch tensors.

An array or a tensor is read as it is, never through a Python list.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from plait._core.errors import Fault, show
from plait._core.ragged import Array, Ragged

_NUMBER_KINDS = "biuf"


def array_or_list(value: Any) -> Any:
    """Return an array or a tensor of numbers as a NumPy array, and any other sequence as a list.

    Anything else, such as a number or None, is returned as a plain Python value.
    """
    torch = sys.modules.get("torch")  # a user who has a tensor has imported the library
    if torch and isinstance(value, torch.Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if type(value) in (np.ndarray, np.memmap) and value.ndim and value.dtype.kind in _NUMBER_KINDS:
        return value
    if isinstance(value, tuple):
        return list(value)
    return value.tolist() if hasattr(value, "tolist") else value


def as_ids(value: Any, column: str) -> Array:
    """Return token ids as an array of whole numbers that fit uint32, or raise a Fault."""
    ids = array_or_list(value)
    if isinstance(ids, np.ndarray):
        # One pass finds both faults: a negative id sets the sign bit, and a huge one a bit above the 32nd.
        if ids.ndim == 1 and ids.dtype.kind in "iu" and 0 <= int(np.bitwise_or.reduce(ids)) < 1 << 32:
            return ids
        ids = ids.tolist()
    try:
        return Ragged.from_lists([ids]).values
    except (TypeError, OverflowError):
        problem = f"it must be a list of token ids, not {show(ids)}"
        raise Fault("wrong type", column, problem, "Give whole numbers from 0 up, or use Text for text") from None


def as_numbers(value: Any, column: str) -> Array:
    """Return a number, a list of numbers or a list of vectors as an array, with NaN for None. Or raise a Fault."""
    value = array_or_list(value)
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, list) and not {*map(type, value)} <= {float, int, bool}:
        value = list(map(array_or_list, value))
        vector = next((entry for entry in value if isinstance(entry, list | np.ndarray)), None)
        if vector is not None:
            value = [[None] * len(vector) if entry is None else entry for entry in value]
    try:
        numbers = np.array(value)
        return numbers if numbers.dtype.kind in _NUMBER_KINDS else np.array(value, np.float64)
    except (TypeError, ValueError, OverflowError):
        problem = f"it must hold numbers, or vectors of one size, not {show(value)}"
        raise Fault("wrong number", column, problem, "Correct it") from None


def as_mask(value: Any, column: str) -> Array:
    """Return a list of zeros and ones as an array of booleans, or raise a Fault."""
    numbers = as_numbers(value, column)
    mask = numbers.astype(np.bool_, copy=False)
    if numbers.dtype.kind == "f":
        is_binary = bool((numbers == mask).all())
    else:
        is_binary = np.bitwise_or.reduce(numbers, axis=None) in (0, 1)
    if numbers.ndim != 1 or not is_binary:
        problem = f"it must be a list of zeros and ones, not {show(numbers.tolist())}"
        raise Fault("wrong mask", column, problem, "Mark each token with 0 or 1, and name any weights in values=")
    return mask

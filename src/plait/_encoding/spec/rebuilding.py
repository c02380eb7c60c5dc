"""Knowing a batch again when another library has rebuilt it from its items, as Lightning and DDP do."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any


def has_same_rows(rebuilt: Mapping[str, Any], original: Mapping[str, Any]) -> bool:
    """Whether all its entries are the very same objects, but for floats in another precision."""
    if not isinstance(rebuilt, Mapping) or list(rebuilt) != list(original):
        return False
    return all(
        has_same_rows(rebuilt[key], value)
        if type(value) is dict
        else rebuilt[key] is value or _is_cast(rebuilt[key], value)
        for key, value in dict(original).items()
    )


def cast_numbers(rebuilt: dict[str, Any], original: Mapping[str, Any]) -> Iterator[tuple[dict[str, Any], str, Any]]:
    """The places where a number for each row, such as a score, was cast, and the tensor that was there."""
    for key, value in dict(original).items():
        if type(value) is dict:
            yield from cast_numbers(rebuilt[key], value)
        elif rebuilt[key] is not value and value.ndim == 1:
            yield rebuilt, key, value


def _is_cast(new: Any, old: Any) -> bool:
    are_floats = all(hasattr(each, "is_floating_point") and each.is_floating_point() for each in (new, old))
    if not are_floats or new.dtype == old.dtype or (new.shape, new.device) != (old.shape, old.device):
        return False
    return bool(old.to(new.dtype).isclose(new, rtol=0, atol=0, equal_nan=True).all())

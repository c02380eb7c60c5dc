"""Knowing a batch again when another library has rebuilt it as `type(batch)(its items)`, as Lightning and DDP do.

A batch that is made of the very same tensors as a living one is that batch. So this rests on nothing that the other
library does on the way: each batch is remembered, weakly, under the id of its first tensor of whole numbers.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Mapping
from typing import Any


class _Holders(list[weakref.ref[Any]]):
    """The batches that share a tensor. Each of them keeps this list alive."""


_HOLDERS: weakref.WeakValueDictionary[int, _Holders] = weakref.WeakValueDictionary()


def remember(batch: dict[str, Any]) -> None:
    if _is_compiling() or (tensor := _first_whole_numbers(batch)) is None:
        return
    holders = vars(batch)["_holders"] = _HOLDERS.setdefault(id(tensor), _Holders())
    holders[:] = [each for each in holders if each() is not None and each() is not batch]
    holders.append(weakref.ref(batch))


def find_original(rebuilt: dict[str, Any]) -> dict[str, Any] | None:
    """Return the living batch whose entries are the very same objects, but for floats in another precision."""
    if _is_compiling():
        return None
    batches = (each() for each in _HOLDERS.get(id(_first_whole_numbers(rebuilt)), ()))
    return next((batch for batch in batches if batch is not None and _has_same_rows(rebuilt, batch)), None)


def restore_precision(rebuilt: dict[str, Any], original: Mapping[str, Any]) -> None:
    """Undo the cast of a number for each row, such as a teacher's score. Lightning casts every float of a batch."""
    for key, value in original.items():
        if type(value) is dict:
            restore_precision(rebuilt[key], value)
        elif rebuilt[key] is not value and value.ndim == 1:
            rebuilt[key] = value


def _first_whole_numbers(entries: Mapping[str, Any]) -> Any:
    """Return the first array or tensor that no change of precision replaces, if there is one."""
    for value in entries.values():
        if type(value) is dict:
            value = _first_whole_numbers(value)
        if hasattr(value, "dtype") and not getattr(value.dtype, "is_floating_point", False):
            return value
    return None


def _has_same_rows(rebuilt: Any, original: Any) -> bool:
    if not isinstance(original, dict):
        return rebuilt is original or _is_cast(rebuilt, original)
    if not isinstance(rebuilt, Mapping) or list(rebuilt) != list(original):
        return False
    return all(_has_same_rows(rebuilt[key], value) for key, value in original.items())


def _is_cast(new: Any, old: Any) -> bool:
    are_floats = all(hasattr(each, "is_floating_point") and each.is_floating_point() for each in (new, old))
    if not are_floats or new.dtype == old.dtype or (new.shape, new.device) != (old.shape, old.device):
        return False
    return bool(old.to(new.dtype).isclose(new, rtol=0, atol=0, equal_nan=True).all())


def _is_compiling() -> bool:
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_compiling()

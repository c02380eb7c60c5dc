"""Whether JSON that plait wrote itself still has the types that its annotations name."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from plait._core.errors import show


def require_types(target: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
    """Raises TypeError unless `target`, a function or a dataclass, takes such arguments."""
    hints = get_type_hints(target)
    for name, value in arguments.items():
        if name not in hints or not _conforms(value, hints[name]):
            raise TypeError(f"{name} cannot be {show(value)}")


def _conforms(value: Any, hint: Any) -> bool:
    origin, inner = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return any(_conforms(value, each) for each in inner)
    if origin is Literal:
        return value in inner
    if origin is Sequence:
        return isinstance(value, list | tuple) and all(_conforms(each, inner[0]) for each in value)
    if origin is Mapping:
        return isinstance(value, dict) and all(_conforms(each, inner[1]) for each in value.values())
    if hint is float:
        return isinstance(value, int | float)
    return hint in (Any, bool) or isinstance(value, hint)  # any value has a truth

"""Dotted paths into a record, such as `ctxs.0.text`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_OBJECTS = (dict, Mapping)  # the first is checked much faster


def lookup(value: Any, path: str) -> Any:
    """The value at a dotted path, or None. A key that itself holds dots comes first, and a number indexes a list."""
    if isinstance(value, _OBJECTS):
        found = value.get(path)
        if found is not None or "." not in path:
            return found
        head, _, rest = path.partition(".")
        return lookup(value.get(head), rest)
    head, _, rest = path.partition(".")
    if isinstance(value, list | tuple) and head.isdecimal() and int(head) < len(value):
        return lookup(value[int(head)], rest) if rest else value[int(head)]
    return None

"""Walking nested outputs: tuples and mappings, with tensors, arrays or lists as their leaves."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import is_dataclass
from typing import Any


def zip_leaves(
    fn: Callable[[Sequence[Any], str], Any], trees: Sequence[Any], path: str = "", *, from_model: bool = False
) -> Any:
    """Merge trees of one structure into one, by calling `fn(leaves, path)` on the leaves that correspond.

    For {"a": (1, None)} and {"a": (2, None)} that is {"a": (fn((1, 2), "['a'][0]"), None)}.

    Args:
        from_model: Whether the trees are a model's outputs. A list is then walked like a tuple, and transformers'
            `ModelOutput` keeps its class. Otherwise a list is a leaf, and every mapping becomes a dict.
    """
    first = trees[0]
    if isinstance(first, Mapping):
        entries = {
            key: zip_leaves(fn, [tree[key] for tree in trees], f"{path}[{key!r}]", from_model=from_model)
            for key in first
        }
        return type(first)(**entries) if from_model and is_dataclass(first) else entries
    if isinstance(first, tuple) or (from_model and isinstance(first, list)):
        items = [
            zip_leaves(fn, branches, f"{path}[{index}]", from_model=from_model)
            for index, branches in enumerate(zip(*trees, strict=True))
        ]
        rebuild = type(first) if from_model else tuple
        return getattr(first, "_make", rebuild)(items)  # a named tuple keeps its names
    return None if first is None else fn(trees, path)


def map_leaves(fn: Callable[[Any], Any], tree: Any, *, from_model: bool = False) -> Any:
    """Apply `fn` to each leaf that is not None."""
    return zip_leaves(lambda leaves, _: fn(leaves[0]), [tree], from_model=from_model)

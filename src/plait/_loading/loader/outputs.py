"""What `collect` returns."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from plait._core.errors import Error, show


class Outputs(list[Any]):
    """A list with one output for each record of the source, in its order, and None where a record was skipped."""

    def stack(self, *, fill: float | None = None) -> Any:
        """All outputs as one tensor or array with a row for each record, or a tuple or dict of those, as `fn` gave.

        Skipped records and the ends of short rows hold `fill`: by default NaN, or -100 among integers, or False.
        So [[1, 2], None, [3]] gives [[1, 2], [-100, -100], [3, -100]].
        """
        places = [place for place, output in enumerate(self) if output is not None]
        if not places:
            raise Error("There is nothing to stack: every output is None. Return numbers from fn.")
        return _stack([self[place] for place in places], places, len(self), fill)


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def map_leaves(fn: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `fn` to all that is inside tuples and mappings, but for None."""
    if isinstance(tree, Mapping):
        return {name: map_leaves(fn, value) for name, value in tree.items()}
    if isinstance(tree, tuple):
        return _tuple_like(tree, [map_leaves(fn, value) for value in tree])
    return None if tree is None else fn(tree)


def concatenated(pieces: Sequence[Any]) -> Any:
    """Outputs of one shape as one, whose leaves have the entries of them all."""
    first = pieces[0]
    if first is None or len(pieces) == 1:
        return first
    if isinstance(first, Mapping):
        return {name: concatenated([piece[name] for piece in pieces]) for name in first}
    if isinstance(first, tuple):
        return _tuple_like(first, [concatenated(column) for column in zip(*pieces, strict=True)])
    entries = [entry for piece in pieces for entry in piece]
    if isinstance(first, list):
        return entries
    if len({tuple(piece.shape[1:]) for piece in pieces}) == 1:
        return sys.modules["torch"].cat(list(pieces)) if is_tensor(first) else np.concatenate(pieces)
    return _stack(entries, list(range(len(entries))), len(entries), None)


def _tuple_like(model: tuple[Any, ...], values: list[Any]) -> tuple[Any, ...]:
    return getattr(model, "_make", tuple)(values)


def _stack(rows: Sequence[Any], places: list[int], count: int, fill: float | None) -> Any:
    first = rows[0]
    if first is None:
        return None
    if isinstance(first, Mapping):
        return {name: _stack([row[name] for row in rows], places, count, fill) for name in first}
    if isinstance(first, tuple):
        return _tuple_like(first, [_stack(column, places, count, fill) for column in zip(*rows, strict=True)])
    if is_tensor(first):
        kind = "f" if first.is_floating_point() else "b" if first.dtype == sys.modules["torch"].bool else "i"
        kind, full, join = kind if first.is_signed() or kind == "b" else "u", first.new_full, sys.modules["torch"].stack
    else:
        rows = [np.asarray(row) for row in rows]
        dtype = np.result_type(*({row.dtype for row in rows if row.size} or {rows[0].dtype}))
        if dtype.kind not in "biuf":
            raise Error(f"Only numbers can be stacked, not {show(first)}. Use the outputs as the list that they are.")
        kind, full, join = dtype.kind, lambda shape, value: np.full(shape, value, dtype), np.stack
    shapes = {tuple(row.shape) for row in rows}
    if len(shapes) == 1 and len(rows) == count:
        return join(rows)
    default = {"f": float("nan"), "i": -100}.get(kind, 0)
    stacked = full((count, *map(max, zip(*shapes, strict=True))), default if fill is None else fill)
    for place, row in zip(places, rows, strict=True):
        stacked[(place, *map(slice, row.shape))] = row
    return stacked

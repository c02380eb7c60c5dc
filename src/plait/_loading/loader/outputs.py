"""What `collect` returns, and how outputs are joined into one array."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from plait._core.errors import Error, show
from plait._core.padding import IGNORED
from plait._core.trees import zip_leaves


class Outputs(list[Any]):
    """A list with one output for each record of the source, in its order, and None where a record was skipped."""

    def stack(self, *, fill: float | None = None) -> Any:
        """Return the outputs as one tensor or array with a row for each record, or as a tuple or dict of such.

        Skipped records and the ends of short rows hold `fill`: by default NaN, or -100 among integers, or False.
        So [[1, 2], None, [3]] gives [[1, 2], [-100, -100], [3, -100]].
        """
        indices = [index for index, output in enumerate(self) if output is not None]
        if not indices:
            raise Error("There is nothing to stack: every output is None. Return numbers from fn.")
        return zip_leaves(lambda rows, _: _stack(rows, indices, len(self), fill), [self[index] for index in indices])


def is_tensor(value: object) -> bool:
    """Tell whether the value is a tensor, without importing torch."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def concatenated(outputs: Sequence[Any]) -> Any:
    """Join outputs of one structure along their leaves' first axis, filling short rows as `Outputs.stack` does."""
    return outputs[0] if len(outputs) == 1 else zip_leaves(_concatenate, outputs)


def _concatenate(leaves: Sequence[Any], _path: str) -> Any:
    rows = [row for leaf in leaves for row in leaf]
    if isinstance(leaves[0], list):
        return rows
    if len({tuple(leaf.shape[1:]) for leaf in leaves}) > 1:
        return _stack(rows, range(len(rows)), len(rows), None)
    return sys.modules["torch"].cat(list(leaves)) if is_tensor(leaves[0]) else np.concatenate(leaves)


def _stack(rows: Sequence[Any], indices: Sequence[int], count: int, fill: float | None) -> Any:
    """Return an array or a tensor of `count` rows, with `rows` at `indices` and `fill` everywhere else."""
    first = rows[0]
    if is_tensor(first):
        is_float, is_signed = first.is_floating_point(), first.is_signed()
        full, stack = first.new_full, sys.modules["torch"].stack
    else:
        rows = [np.asarray(row) for row in rows]
        dtypes = {row.dtype for row in rows if row.size} or {rows[0].dtype}  # NumPy takes an empty list for floats
        dtype = np.result_type(*dtypes)
        if dtype.kind not in "biuf":
            raise Error(f"Only numbers can be stacked, not {show(first)}. Use the outputs as the list that they are.")
        is_float, is_signed = dtype.kind == "f", dtype.kind == "i"
        full, stack = partial(np.full, dtype=dtype), np.stack
    shapes = {tuple(row.shape) for row in rows}
    if len(shapes) == 1 and len(rows) == count:
        return stack(rows)
    if fill is None and is_float:
        fill = np.nan
    elif fill is None:
        fill = IGNORED if is_signed else 0
    stacked = full((count, *map(max, zip(*shapes, strict=True))), fill)
    for index, row in zip(indices, rows, strict=True):
        stacked[(index, *map(slice, row.shape))] = row
    return stacked

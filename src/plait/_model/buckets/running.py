"""Cutting padded rows into their parts, and calling a function on each."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from plait._core.errors import Error
from plait._core.ragged import Array
from plait._model.buckets.cutting import Part
from plait._model.buckets.joining import join_results, join_tensors


class Inputs(NamedTuple):
    """Tensors with an entry a token, and with one a row. `twins` has, for each row, the one computed in its place."""

    by_token: Mapping[str, Tensor]
    by_row: Mapping[str, Tensor]
    twins: Array
    width: int
    left: bool


def run_parts(fn: Callable[..., Any], rows: Inputs, plan: Sequence[Part]) -> Any:
    # Every part is cut before the first call, because copying row numbers to a GPU waits for the work queued on it.
    calls = [_cut(part, rows) for part in plan]
    computed = np.concatenate([part.rows[: 0 if part.spare else None] for part in plan])
    places = np.zeros(len(rows.twins), np.int64)
    places[computed] = np.arange(len(computed))
    order = torch.from_numpy(places[rows.twins]).to(next(iter(rows.by_token.values())).device)
    join = partial(join_tensors, plan=plan, order=order, width=rows.width, left=rows.left)
    return join_results([fn(**arguments) for arguments in calls], join)


def lengths_and_side(mask: Tensor, *, may_be_left: bool = True) -> tuple[Array, bool]:
    """The columns that each row needs, and whether the padding is on the left. A hole in a row is not padding."""
    if not mask.numel():
        return np.zeros(len(mask), np.int64), False
    steps = torch.arange(1, mask.shape[1] + 1, device=mask.device)
    from_left, from_right = torch.stack([(mask * steps).amax(1), (mask * steps.flip(0)).amax(1)]).cpu().numpy()
    return (from_right, True) if may_be_left and from_right.sum() < from_left.sum() else (from_left, False)


def first_twins(tensors: Sequence[Tensor]) -> Array:
    """For each row, the first that equals it in all the tensors: [7, 5, 7] gives [0, 1, 0]."""
    if any(values.requires_grad for values in tensors):
        raise Error("unique=True cannot merge rows that each need their own gradient. Embed the tokens inside fn.")
    rows = len(tensors[0])
    if not tensors[0].numel():
        return np.arange(rows)
    as_bytes = [values.flatten().contiguous().view(torch.uint8).view(rows, -1).cpu().numpy() for values in tensors]
    table = np.concatenate(as_bytes, axis=1)
    _, firsts, kinds = np.unique(table.view(f"V{table.shape[1]}").ravel(), return_index=True, return_inverse=True)
    return firsts[kinds]


def _cut(part: Part, rows: Inputs) -> dict[str, Tensor]:
    numbers = torch.from_numpy(part.rows)
    columns = slice(-part.width, None) if rows.left else slice(part.width)
    arguments = {key: value[:, columns] for key, value in rows.by_token.items()} | dict(rows.by_row)
    return {key: value.index_select(0, numbers.to(value.device)) for key, value in arguments.items()}

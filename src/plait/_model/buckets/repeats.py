"""Rows that are copies of each other, and stay so through a linear layer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from plait._core.errors import Error, show


def repeat_rows(values: Tensor, owner: Tensor) -> Tensor:
    """`values[owner]`, as a tensor that any linear layer projects once for each distinct row.

        encoder_outputs = (ops.repeat_rows(states, batch["candidates"]["owner"]),)

    A decoder then computes a source's cross-attention keys and values once for all its candidates. To every other
    operation it is an ordinary tensor.
    """
    if not isinstance(owner, Tensor) or owner.ndim != 1 or owner.dtype not in (torch.int64, torch.int32):
        raise Error(f"owner must be a tensor of row numbers, such as a group's 'owner', not {show(owner)}.")
    copies = _plain(values).index_select(0, owner)
    return RepeatedRows.of(copies, owner) if values.ndim > 1 else copies


class RepeatedRows(Tensor):
    """Rows with the same `owner` are copies. One that is part of a `whole` may use the projections kept there."""

    owner: Tensor
    version: int
    whole: RepeatedRows | None
    projections: dict[Any, Any] | None

    @classmethod
    def of(cls, copies: Tensor, owner: Tensor, whole: RepeatedRows | None = None) -> RepeatedRows:
        if copies.is_inference():  # such a tensor would not count its changes
            with torch.inference_mode(False):
                copies = copies.clone()
        rows = copies.as_subclass(cls)
        rows.owner, rows.version, rows.whole, rows.projections = owner, copies._version, whole, None
        return rows

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            rows = args[0] if args and not kwargs else None
            if isinstance(rows, cls) and vars(rows).get("version") == rows._version:
                if func is linear:
                    return rows._projected(*args[1:])
                if func is Tensor.index_select and args[1] == 0:
                    return cls.of(func(*args), rows.owner[args[2]], rows if rows.projections is not None else None)
            return func(*args, **(kwargs or {}))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _plain(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return _plain(self).__deepcopy__(memo)

    def _projected(self, *weights: Tensor | None) -> Tensor:
        whole = self if self.whole is None or self.whole.projections is None else self.whole
        kept = {} if whole.projections is None else whole.projections
        key = tuple(map(id, weights))
        if key not in kept:  # the weights stay in it too, so that no others get their ids
            owners, order = whole.owner.sort(stable=True)
            owners, counts = owners.unique_consecutive(return_counts=True)
            distinct = whole.index_select(0, order[counts.cumsum(0) - counts])
            kept[key] = linear(distinct, *weights), owners, weights  # type: ignore[arg-type]
        projected, owners, _ = kept[key]
        return projected.index_select(0, torch.searchsorted(owners, self.owner))


@contextmanager
def keeping_projections(values: Tensor | None) -> Iterator[None]:
    """While no weight changes, all the parts that are cut from `values` can share one projection by each layer."""
    if not isinstance(values, RepeatedRows):
        yield
        return
    values.projections = {}
    try:
        yield
    finally:
        values.projections = None


def _plain(values: Tensor) -> Tensor:
    return values.as_subclass(Tensor) if isinstance(values, RepeatedRows) else values

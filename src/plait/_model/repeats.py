"""Repeating rows so that a linear layer projects each original row only once."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from plait._core.errors import Error, show


def repeat_rows(values: Tensor, owner: Tensor) -> Tensor:
    """Return `values[owner]`, as a tensor that any linear layer projects once for each unique row.

        encoder_outputs = (ops.repeat_rows(states, batch["candidates"]["owner"]),)

    A decoder then computes a source's cross-attention keys and values once for all its candidates. To every other
    operation it is an ordinary tensor.
    """
    if not isinstance(owner, Tensor) or owner.ndim != 1 or owner.dtype not in (torch.int64, torch.int32):
        raise Error(f"owner must be a tensor of row numbers, such as a group's 'owner', not {show(owner)}.")
    copies = _plain(values).index_select(0, owner)
    return RepeatedRows.of(copies, owner) if values.ndim > 1 else copies


class RepeatedRows(Tensor):
    """A tensor that knows which of its rows are copies of each other.

    Attributes:
        owner: For each row, the original that it is a copy of.
        version: torch's count of changes in place when the rows were copied. After a change they may differ.
        whole: The tensor that these rows were selected from, if they may use its `projections`.
        projections: Each linear layer's result by the ids of its weights, while `keeping_projections` lasts.
    """

    owner: Tensor
    version: int
    whole: RepeatedRows | None
    projections: dict[Any, Any] | None

    @classmethod
    def of(cls, copies: Tensor, owner: Tensor, whole: RepeatedRows | None = None) -> RepeatedRows:
        if copies.is_inference():  # such a tensor does not count its changes in place
            with torch.inference_mode(False):
                copies = copies.clone()
        rows = copies.as_subclass(cls)
        rows.owner = owner
        rows.version = copies._version  # noqa: SLF001
        rows.whole = whole
        rows.projections = None
        return rows

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():  # noqa: SLF001
            rows = args[0] if args and not kwargs else None
            if isinstance(rows, cls) and vars(rows).get("version") == rows._version:  # noqa: SLF001
                if func is linear:
                    return rows.project(*args[1:])
                if func is Tensor.index_select and args[1] == 0:
                    return cls.of(func(*args), rows.owner[args[2]], rows if rows.projections is not None else None)
            return func(*args, **(kwargs or {}))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _plain(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return _plain(self).__deepcopy__(memo)

    def project(self, *weights: Tensor | None) -> Tensor:
        """Return `linear(self, *weights)`, computed on one row for each owner."""
        whole = self if self.whole is None or self.whole.projections is None else self.whole
        kept = {} if whole.projections is None else whole.projections
        key = tuple(map(id, weights))
        if key not in kept:  # the weights are kept too, so that no other tensors get their ids
            owners, order = whole.owner.sort(stable=True)
            owners, counts = owners.unique_consecutive(return_counts=True)
            unique = whole.index_select(0, order[counts.cumsum(0) - counts])
            kept[key] = linear(unique, *weights), owners, weights  # type: ignore[arg-type]
        projected, owners, _ = kept[key]
        return projected.index_select(0, torch.searchsorted(owners, self.owner))


@contextmanager
def keeping_projections(values: Tensor | None) -> Iterator[None]:
    """Let all selections from `values` share one projection by each layer. No weight may change meanwhile."""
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

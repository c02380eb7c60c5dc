"""Selecting tokens from the flat row many times, at a cost that follows the selections and not the row."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plait._core.ragged import Array


def on_device(arrays: Sequence[Array], device: torch.device) -> list[Tensor]:
    """Move integer arrays to the device in one copy, since each copy to a GPU waits for the work queued on it."""
    joined = torch.from_numpy(np.concatenate([array.ravel() for array in arrays], dtype=np.int64)).to(device)
    pieces = joined.split([array.size for array in arrays])
    return [piece.view(array.shape) for piece, array in zip(pieces, arrays, strict=True)]


def selected(values: Tensor, index: Tensor) -> Tensor:
    """Return `values[index]`, by `index_select`, which is the faster kernel."""
    return values.index_select(0, index.flatten().to(values.device)).unflatten(0, index.shape)


class Selector:
    """A tensor with a row for each token, to take many selections from.

    With `index_select`, each selection's backward pass would fill a tensor as large as `values`. Here the selections
    form a chain, along which one gradient is handed back and added to. That sum is in float32 at least, since a shared
    token's gradient has many terms.
    """

    def __init__(self, values: Tensor) -> None:
        self.values = values
        self._link: Tensor | None = None
        if values.requires_grad and torch.is_grad_enabled():
            self._link = _FirstLink.apply(values)  # type: ignore[no-untyped-call]

    def take(self, index: Tensor) -> Tensor:
        if self._link is None:
            return selected(self.values, index)
        rows = index.flatten().to(self.values.device)
        self._link, taken = _NextLink.apply(self._link, self.values.detach(), rows)  # type: ignore[no-untyped-call]
        return taken.unflatten(0, index.shape)


class _FirstLink(torch.autograd.Function):
    """Starts the chain. A link has the shape of the values and takes no memory. Its gradient is the sum so far."""

    @staticmethod
    def forward(_ctx: Any, values: Tensor) -> Tensor:
        return values.new_zeros((), dtype=torch.promote_types(values.dtype, torch.float32)).expand(values.shape)

    @staticmethod
    def backward(_ctx: Any, total: Tensor) -> Tensor:
        return total


class _NextLink(torch.autograd.Function):
    """Takes one selection, and in the backward pass adds its gradient to the sum."""

    @staticmethod
    def forward(ctx: Any, link: Tensor, values: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        ctx.index = index
        return link.view_as(link), values.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, total: Tensor, gradient: Tensor) -> tuple[Tensor, None, None]:
        return total.index_add_(0, ctx.index, gradient.to(total.dtype)), None, None

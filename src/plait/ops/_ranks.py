"""Rows from every rank, with their gradients."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, distributed

from plait._model.ranks import this_rank, world_size


def gather_ranks(values: Tensor) -> Tensor:
    """The rows of all ranks, in rank order. Their numbers may differ. On one process, `values` itself.

    A row's gradient is summed over all ranks' losses, so DDP's average is the gradient of the mean of those losses.
    """
    return _Gather.apply(values) if world_size() > 1 else values  # type: ignore[no-untyped-call]


def gather_sizes(values: Tensor) -> list[int]:
    """`len(values)` on each rank."""
    sizes = torch.zeros(world_size(), dtype=torch.int64, device=values.device)
    sizes[this_rank()] = len(values)
    if len(sizes) > 1:
        distributed.all_reduce(sizes)
    return sizes.tolist()


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        sizes = gather_sizes(values)
        ctx.start, ctx.size = sum(sizes[: this_rank()]), len(values)
        padded = torch.cat([values, values.new_zeros(max(sizes) - len(values), *values.shape[1:])])
        gathered = [torch.empty_like(padded) for _ in sizes]
        distributed.all_gather(gathered, padded)
        return torch.cat([rows[:size] for rows, size in zip(gathered, sizes, strict=True)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        total = gradient.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total.narrow(0, ctx.start, ctx.size)

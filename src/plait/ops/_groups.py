"""Groups: their members side by side, and as in-batch negatives, also from other ranks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, distributed

from plait._core.errors import Error
from plait._core.padding import IGNORED
from plait._model.ranks import this_rank, world_size
from plait.ops._streams import is_packed, require_no_images, size_mask, starts_of, sum_into


def regroup(values: Any, group: Mapping[str, Any], *, fill: float = 0) -> tuple[Any, Tensor]:
    """Return flat values [N, ...] as [B, G, ...], with G the largest size, and a mask [B, G] of the real entries.

    Values [1, 2, 3] and sizes [2, 0, 1] give [[1, 2], [0, 0], [3, 0]]. Only `group["sizes"]` is read, so positions
    can be regrouped too.

    A padded stream gives its entries as [B, G, width], which transformers' multiple-choice heads take. A record with
    fewer members is filled up with real rows, so that no score is NaN: mask those scores.
    """
    sizes = group["sizes"]
    if isinstance(values, Mapping):
        if is_packed(values):
            raise Error("A packed stream has no rows to regroup. Leave it padded.")
        require_no_images(values, "regroup", "Run the model on the stream as it is, and regroup its results")
        rows, mask = regroup(torch.arange(len(values["input_ids"]), device=sizes.device), group)
        return {key: entry[rows] for key, entry in values.items()}, mask
    if len(values) != (members := int(sizes.sum())):
        raise Error(f"values must have one entry for each of the group's {members} members, not {len(values)}.")
    mask = size_mask(sizes)
    return values.new_full((*mask.shape, *values.shape[1:]), fill).index_put((mask,), values), mask


def in_batch_targets(group: Mapping[str, Any], *, all_ranks: bool = False) -> tuple[Tensor, Tensor]:
    """Return each record's positive column and false negatives, for scores [B, N] of all records by all members.

        positives, false_negatives = ops.in_batch_targets(batch["passages"])
        loss = cross_entropy(scores.masked_fill(false_negatives, -inf), positives)

    A record's positives are the members of its first `Take`. Its column is the first of them, or -100, which
    `cross_entropy` ignores, if it has none. The mask [B, N] marks every other column that equals one of them, or
    with `Group(positives_of=...)` any positive that the dataset knows for the record's query.

    A filler has no positive, and its members are masked for every other record.

    With `all_ranks`, the columns are those of `gather_ranks(members)`, and every rank must make this call.
    """
    sizes, owner, keys = group["sizes"], group["owner"], group["key"]
    positive = (group["role"] == 0) & (keys != IGNORED)
    columns = starts_of(sizes)
    all_keys = keys
    if all_ranks:
        columns = columns + sum(_gather_sizes(keys)[: this_rank()])
        all_keys = gather_ranks(keys)
    columns = columns.where(sum_into(positive.long(), owner, len(sizes)) > 0, IGNORED)
    known, known_owner = keys[positive], owner[positive]
    if isinstance(group.get("positives"), Mapping) and "key" in group["positives"]:
        known, known_owner = group["positives"]["key"], torch.repeat_interleave(group["positives"]["sizes"])
    equal = sum_into((known[:, None] == all_keys).int(), known_owner, len(sizes)) > 0
    equal |= (all_keys == IGNORED) & (keys != IGNORED).any()  # a filler's members, unless this batch is the filler
    return columns, equal & (torch.arange(len(all_keys), device=keys.device) != columns[:, None])


def gather_ranks(values: Tensor) -> Tensor:
    """Return the rows of all ranks, in rank order, or on one process `values` itself. Ranks may differ in rows.

    A row's gradient is summed over all ranks' losses, so DDP's average is the gradient of the mean of those losses.
    """
    return _Gather.apply(values) if world_size() > 1 else values  # type: ignore[no-untyped-call]


def _gather_sizes(values: Tensor) -> list[int]:
    """Return `len(values)` of each rank."""
    sizes = torch.zeros(world_size(), dtype=torch.int64, device=values.device)
    sizes[this_rank()] = len(values)
    if len(sizes) > 1:
        distributed.all_reduce(sizes)
    return sizes.tolist()


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor) -> Tensor:
        sizes = _gather_sizes(values)
        ctx.start = sum(sizes[: this_rank()])
        ctx.size = len(values)
        padded = torch.cat([values, values.new_zeros(max(sizes) - len(values), *values.shape[1:])])
        gathered = [torch.empty_like(padded) for _ in sizes]
        distributed.all_gather(gathered, padded)
        return torch.cat([rows[:size] for rows, size in zip(gathered, sizes, strict=True)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        total = gradient.clone(memory_format=torch.contiguous_format)
        distributed.all_reduce(total)
        return total.narrow(0, ctx.start, ctx.size)

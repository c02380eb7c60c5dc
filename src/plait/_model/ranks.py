"""Asking about the other ranks of torch.distributed."""

from __future__ import annotations

import torch
from torch import distributed


def world_size() -> int:
    distributed = torch.distributed
    return distributed.get_world_size() if distributed.is_available() and distributed.is_initialized() else 1


def this_rank() -> int:
    return distributed.get_rank() if world_size() > 1 else 0


def most_of_any_rank(count: int) -> int:
    counts = [count] * world_size()
    if len(counts) > 1:
        distributed.all_gather_object(counts, count)  # which finds the device that the backend needs
    return max(counts)

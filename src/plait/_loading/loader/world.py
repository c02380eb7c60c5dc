"""Which of how many processes this is, and what the others have."""

from __future__ import annotations

import os
import sys
from typing import Any

from plait._core.arguments import require_count
from plait._core.errors import SpecError


def process_group() -> Any:
    """Return `torch.distributed` if it is running. It cannot be running unless someone has imported it."""
    distributed = sys.modules.get("torch.distributed")
    return distributed if distributed and distributed.is_available() and distributed.is_initialized() else None


def from_each_rank(own: Any, group: Any = None) -> list[Any]:
    """Return what each rank of a running process group gives this call, in the ranks' order."""
    distributed = process_group()
    values = [None] * distributed.get_world_size(group)
    distributed.all_gather_object(values, own, group)
    return values


def find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """Return the rank and the world size: as given, or else from torch.distributed, or else from the launcher."""
    if rank is None and world_size == 1:
        rank = 0
    if rank is None or world_size is None:
        found_rank, found_size = _launched_as()
        if world_size not in (None, found_size):
            raise SpecError(f"world_size={world_size} needs a rank, as this process is one of {found_size}. Pass both.")
        rank, world_size = found_rank if rank is None else rank, found_size
    require_count("world_size", world_size)
    require_count("rank", rank, least=0)
    if rank >= world_size:
        raise SpecError(f"rank must be below world_size, which is {world_size}, not {rank}. Ranks count from 0.")
    return rank, world_size


def rank_in_group(rank: int | None, world_size: int | None, group: Any) -> tuple[int, int]:
    """Return the rank and the world size in a running process group, which those that the user gave must match."""
    distributed = process_group()
    in_group = distributed.get_rank(group), distributed.get_world_size(group)
    if rank not in (None, in_group[0]) or world_size not in (None, in_group[1]) or in_group[0] < 0:
        raise SpecError(
            f"This process is rank {in_group[0]} of {in_group[1]} in the process group, not rank {rank} of "
            f"{world_size}. Leave those two out, and pass the ranks that share the data as group=."
        )
    return in_group


def _launched_as() -> tuple[int, int]:
    if distributed := process_group():
        return distributed.get_rank(), distributed.get_world_size()
    world_size = int(os.environ.get("WORLD_SIZE", "1"))
    if world_size > 1 and "RANK" not in os.environ:
        raise SpecError(
            f"WORLD_SIZE is {world_size}, but RANK is not set and torch.distributed has not started. "
            "Make the loader after it starts, or pass rank and world_size."
        )
    return int(os.environ["RANK"]) if world_size > 1 else 0, world_size

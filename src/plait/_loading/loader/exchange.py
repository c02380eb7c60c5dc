"""Letting every rank read the files that each has written, whether or not they share a disk."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from plait._core.errors import StoreError
from plait._data.store.joining import BLOCK_BYTES
from plait._data.store.spill import Spill
from plait._loading.loader.whole_epoch import WholeEpoch


def exchange_spills(epoch: WholeEpoch, own: Spill, names: Sequence[Sequence[str]]) -> list[Spill]:
    """Return, for each rank, a spill with that rank's files, whose `names` are given. All ranks must call it together.

    A rank reads another's files where they are, if it can. Of the ranks that share a disk, the first gets a copy of
    the files that are not on it.
    """
    if not epoch.ranks:
        return [own]
    rank = epoch.ranks.get_rank()
    spills = [_opened(folder) for folder in epoch.from_all_ranks(own.folder)]
    sees = epoch.from_all_ranks([spill is not None for spill in spills])
    for source, files in enumerate(names):
        copiers = _copiers(sees, source)
        if not copiers:
            continue
        copy = Spill.create() if copiers.get(rank) == rank else None
        for name in files:
            _send(epoch.ranks, source, own.folder / name, copy)
        folders = epoch.from_all_ranks(copy.folder if copy else None)
        if folder := rank in copiers and folders[copiers[rank]]:
            spills[source] = copy or Spill(folder)
        epoch.ranks.barrier()  # a copy must not go before the others have opened it
    return [spill for spill in spills if spill]


def _copiers(sees: Sequence[Sequence[bool]], source: int) -> dict[int, int]:
    """For each rank that does not see the source's folder, choose the rank whose copy it reads, which may be itself."""
    copiers: dict[int, int] = {}
    for rank, row in enumerate(sees):
        if not row[source]:
            copiers[rank] = next((other for other in copiers.values() if row[other]), rank)
    return copiers


def _opened(folder: Path) -> Spill | None:
    with suppress(StoreError, OSError):
        return Spill(folder)
    return None


def _send(ranks: Any, source: int, path: Path, copy: Spill | None) -> None:
    """Broadcast the source's file block by block. A rank that has a `copy` writes it there."""
    sent = 0
    while True:
        block = [b""]
        if ranks.get_rank() == source:
            with path.open("rb") as file:
                file.seek(sent)
                block = [file.read(BLOCK_BYTES)]
        ranks.broadcast_object_list(block, src=source)
        if not block[0]:
            return
        sent += len(block[0])
        if copy:
            copy.append(path.name, block[0])

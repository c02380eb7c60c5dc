"""The ranks that stream together. Each makes the same calls in the same order."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from plait._core.errors import Error, SpecError
from plait._loading.loader.source import LoaderOptions
from plait._loading.loader.world import from_each_rank, process_group, rank_in_group

T = TypeVar("T")


class Ranks:
    def __init__(self, options: LoaderOptions) -> None:
        self.rank, self.count, self._group = options.rank, options.world_size, options.group
        if self.count == 1:
            return
        if not process_group():
            raise SpecError(
                f"The {self.count} ranks must agree on who streams what, but torch.distributed has not started. Start "
                "it before the loader is made, or pass world_size=1 to have this process read everything."
            )
        rank_in_group(self.rank, self.count, self._group)

    def gather(self, compute: Callable[[], T]) -> list[T]:
        """Return what `compute` gives on each rank. If it fails on one, it fails on all, and so none waits for ever."""
        if self.count == 1:
            return [compute()]
        try:
            result = compute()
        except Exception as error:
            from_each_rank((None, f"{type(error).__name__}: {error}"), self._group)
            raise
        results = from_each_rank((result, None), self._group)
        for rank, (_, failure) in enumerate(results):
            if failure is not None:
                raise Error(f"Rank {rank} could not go on. {failure}")
        return [result for result, _ in results]

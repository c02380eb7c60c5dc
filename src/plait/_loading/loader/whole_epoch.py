"""What every kind of collecting shares: a pass over all of a dataset's rows, and the other ranks' results."""

from __future__ import annotations

import sys
from collections.abc import Callable, Generator
from contextlib import nullcontext
from typing import Any, TypeVar

from plait._core.errors import Error
from plait._data.dataset.views import Spread
from plait._encoding.spec.batch import Batch
from plait._loading.loader.dataset_source import DatasetSource
from plait._loading.loader.loader import Loader, whole_source
from plait._loading.loader.world import from_each_rank, process_group

T = TypeVar("T")


class WholeEpoch:
    """A loader's current epoch, with nothing dropped.

    Attributes:
        group: The group whose members the outputs are for, if any.
        ranks: `torch.distributed`, or None if there is one rank.
    """

    def __init__(self, loader: Loader, group: str | None) -> None:
        source = whole_source(loader, "collect")
        if not isinstance(source, DatasetSource):
            raise Error("A mix repeats some records and leaves others out. Run each of its datasets by itself.")
        self._source, options = source, source.options
        self.records, self.group, self.return_tensors = self._source.rows, group, options.delivery.return_tensors
        self.number, self.seed = loader.epoch, options.settings.seed
        if isinstance(self.records, Spread) and group != (name := self.records.group.name):
            raise Error(
                f"Some records are over max_tokens, so their members are spread over batches. Return an entry for each "
                f"member and pass group={name!r}, which puts them together again, or raise max_tokens."
            )
        self.ranks = process_group() if options.world_size > 1 else None
        if options.world_size != (self.ranks.get_world_size() if self.ranks else 1):
            raise Error(
                f"The loader is one of {options.world_size} ranks, but torch.distributed is not running with that "
                "many, so the others' outputs cannot be had. Start it first, or make a loader with world_size=1."
            )

    def batches(self) -> Generator[Batch, None, None]:
        return self._source.delivery.batches(self._source.every_row(self.number), self.number)

    def from_all_ranks(self, own: T) -> list[T]:
        """Return what each rank gives this call, in the ranks' order."""
        return from_each_rank(own) if self.ranks else [own]


def without_gradients(fn: Callable[[Batch], Any], batch: Batch) -> Any:
    torch = sys.modules.get("torch")
    with torch.no_grad() if torch else nullcontext():
        return fn(batch)

"""Turn a rank's share of a plan into batches. No option here changes what is in them."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Literal

from plait._core.ragged import Ragged
from plait._dataset import RecordSet
from plait._loader.background import in_workers, prefetched
from plait._plan import Share
from plait._spec.batch import Batch, as_tensors


@dataclass(frozen=True)
class Delivery:
    records: RecordSet
    seed: int
    return_tensors: Literal["pt", "np"] = "pt"
    prefetch: int = 0
    num_workers: int = 0
    start_method: str | None = None
    pin_memory: bool = False

    def __post_init__(self) -> None:
        self.records.assembler()  # now, or each forked worker would index the dataset again

    def batches(self, share: Share, epoch: int) -> Generator[Batch, None, None]:
        with ExitStack() as stack:
            if self.num_workers:  # they send arrays: torch would pass each tensor through a file of shared memory
                build = partial(replace(self, return_tensors="np").build, epoch=epoch)
                batches = stack.enter_context(in_workers(build, share.batches, self.num_workers, self.start_method))
                batches = map(as_tensors, batches) if self.return_tensors == "pt" else batches
            else:
                batches = self.build(share.batches, epoch)
            if share.filler:
                batches = chain(batches, [self.first_record(epoch, filler=True)])
            if self.pin_memory and _has_gpu():
                batches = map(Batch.pin_memory, batches)
            if self.prefetch:
                batches = stack.enter_context(closing(prefetched(batches, self.prefetch)))
            yield from batches

    def build(self, batches: Ragged, epoch: int, *, filler: bool = False) -> Iterator[Batch]:
        numbers = Ragged(self.records.row_records.take(batches.values), batches.offsets)
        return self.records.assembler().batches(
            numbers, epoch=epoch, seed=self.seed, return_tensors=self.return_tensors, filler=filler
        )

    def first_record(self, epoch: int, *, filler: bool) -> Batch:
        return next(self.build(Ragged.from_lists([[0]]), epoch, filler=filler))


def _has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()

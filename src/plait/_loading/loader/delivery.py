"""Building the batches of a rank's steps. No option here changes what is in them."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Literal

import numpy as np

from plait._core.ragged import Ragged
from plait._data.dataset.record_set import RowSource
from plait._encoding.spec.batch import Batch, as_tensors
from plait._loading.loader.background import in_workers, prefetched
from plait._loading.planner.ranks import Steps


@dataclass(frozen=True)
class DeliveryOptions:
    return_tensors: Literal["pt", "np"] = "pt"
    prefetch: int = 0
    num_workers: int = 0
    start_method: str | None = None
    pin_memory: bool = False

    def hand_over(self, batches: Iterator[Batch]) -> Generator[Batch, None, None]:
        """Yield the batches pinned and prefetched, if that was asked for."""
        if self.pin_memory and _has_gpu():
            batches = map(Batch.pin_memory, batches)
        yield from prefetched(batches, self.prefetch) if self.prefetch else batches


@dataclass(frozen=True)
class Delivery:
    """Gets each step's batch from `rows`. For a dataset that is its `RecordSet`, which hands on to an `Assembler`."""

    rows: RowSource
    seed: int
    options: DeliveryOptions = field(default_factory=DeliveryOptions)

    def __post_init__(self) -> None:
        self.rows.warm_up(for_workers=bool(self.options.num_workers))

    def batches(self, steps: Steps, epoch: int) -> Generator[Batch, None, None]:
        plan, options = steps.batches, self.options
        with ExitStack() as stack:
            if options.num_workers:  # they send arrays: torch would pass each tensor through a file of shared memory
                build = partial(replace(self, options=DeliveryOptions("np")).build, epoch=epoch)
                batches = stack.enter_context(in_workers(build, plan, options.num_workers, options.start_method))
                batches = map(as_tensors, batches) if options.return_tensors == "pt" else batches
            else:
                batches = self.build(plan, epoch)
            if steps.fillers:
                batches = self._with_fillers(batches, steps.fillers, epoch)
            yield from options.hand_over(batches)

    def build(self, batches: Ragged, epoch: int, *, filler: bool = False) -> Iterator[Batch]:
        return self.rows.batches(
            batches, epoch=epoch, seed=self.seed, return_tensors=self.options.return_tensors, filler=filler
        )

    def one_row(self, row: int, epoch: int, *, filler: bool) -> Batch:
        return next(self.build(Ragged.from_lengths(np.array([row]), [1]), epoch, filler=filler))

    def _with_fillers(self, batches: Iterator[Batch], fillers: Mapping[int, int], epoch: int) -> Iterator[Batch]:
        made = 0
        for step, row in fillers.items():
            yield from islice(batches, step - made)
            yield self.one_row(row, epoch, filler=True)
            made = step + 1
        yield from batches


def _has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()

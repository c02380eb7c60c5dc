"""Turn a rank's share of a plan into batches. No option here changes what is in them."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Literal

from plait._core.ragged import Ragged
from plait._dataset import Dataset
from plait._loader.background import in_workers, prefetched
from plait._plan import Share
from plait._spec.batch import Batch, as_tensors
from plait._spec.batching import build_batches


@dataclass(frozen=True)
class Delivery:
    data: Dataset
    seed: int
    return_tensors: Literal["pt", "np"]
    prefetch: int
    num_workers: int
    start_method: str | None
    pin_memory: bool

    def batches(self, share: Share, epoch: int) -> Generator[Batch, None, None]:
        build = partial(_build, self.data, seed=self.seed, epoch=epoch, return_tensors=self.return_tensors)
        with ExitStack() as stack:
            if self.num_workers:  # they send arrays: torch would pass each tensor through a file of shared memory
                as_arrays = partial(build, return_tensors="np")
                batches = stack.enter_context(in_workers(as_arrays, share.batches, self.num_workers, self.start_method))
                batches = map(as_tensors, batches) if self.return_tensors == "pt" else batches
            else:
                batches = build(share.batches)
            if share.filler:
                batches = chain(batches, build(Ragged.from_lists([[0]]), filler=True))
            if self.pin_memory and _has_gpu():
                batches = map(Batch.pin_memory, batches)
            if self.prefetch:
                batches = stack.enter_context(closing(prefetched(batches, self.prefetch)))
            yield from batches


def _build(
    data: Dataset, batches: Ragged, *, seed: int, epoch: int, return_tensors: Literal["pt", "np"], filler: bool = False
) -> Iterator[Batch]:
    rows = Ragged(data._rows.take(batches.values), batches.offsets)
    return build_batches(
        data.spec, data._columns, rows, epoch=epoch, seed=seed, return_tensors=return_tensors, filler=filler
    )


def _has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()

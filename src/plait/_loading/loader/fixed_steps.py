"""A loader's epochs as one run of a known length."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import islice
from typing import TYPE_CHECKING, Any

from plait._core.errors import Error
from plait._encoding.spec.batch import Batch

if TYPE_CHECKING:
    from plait._loading.loader.loader import Loader


class FixedSteps:
    """Each loop over it gives the loader's next `count` batches. It comes from `Loader.for_steps`."""

    def __init__(self, loader: Loader, count: int) -> None:
        self.loader, self._count = loader, count
        self._batches: Iterator[Batch] | None = None

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Batch]:
        self._batches = self._batches or _endless(self.loader)
        try:
            yield from islice(self._batches, self._count)
        except (Exception, KeyboardInterrupt):
            self._batches = None  # the error has ended it
            raise

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_batches": None}

    def state_dict(self) -> dict[str, Any]:
        return self.loader.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any], *, changed: bool = False) -> None:
        self._batches = None
        self.loader.load_state_dict(state_dict, changed=changed)


def _endless(loader: Loader) -> Iterator[Batch]:
    empty_passes = 0
    while empty_passes < 2:  # the rest of a resumed epoch may be empty
        empty_passes += 1
        for batch in loader:
            empty_passes = 0
            yield batch
    raise Error(f"{loader} has no batch to train on. Check its summary, and drop_last.")

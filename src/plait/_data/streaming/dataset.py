"""A dataset that is read while it is trained on."""

from __future__ import annotations

from typing import NoReturn

from plait._core.errors import Error, MissingAttribute, show
from plait._data.dataset import Dataset
from plait._data.streaming.mixture import StreamingMixture
from plait._data.streaming.shards import Shards
from plait._encoding.spec import Spec

_WHOLE = "Leave out streaming=True, for a dataset that has all its records at hand"
_CURES = {
    "summary": "A loader counts the records as it reads them, in loader.summary",
    "split": "Keep the held-out records in files of their own, and prepare those without streaming=True",
    "select": "Choose records with Source(map=), or leave out streaming=True",
    "with_values": "Add them to a dataset without streaming=True, save that, and load it with streaming=True",
    "with_spec": "Give prepare that spec. For a store, load it without streaming=True, and save that view",
}


class NoLength(Error, TypeError):
    """It is a TypeError, which `list()`, tqdm and trainers take to mean that there is no length."""


class StreamingDataset:
    """Files or stores that a `Loader` reads as it goes. It comes from `prepare` or `load` with `streaming=True`."""

    __iter__ = None

    def __init__(self, shards: Shards) -> None:
        self._shards, self._records = shards, StreamingMixture({"": shards}, is_mix=False)

    @property
    def spec(self) -> Spec:
        return self._shards.spec

    @property
    def shards(self) -> list[str]:
        """The names of its files or stores."""
        return [shard.name for shard in self._shards.shards]

    def __bool__(self) -> bool:
        return True

    def __len__(self) -> NoReturn:
        raise NoLength(f"A streaming dataset does not know how many records it has. {_WHOLE}.")

    def __getitem__(self, number: int) -> NoReturn:
        raise Error(f"A streaming dataset cannot look up record {show(number)}. Use a Loader, or plait.inspect.")

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(Dataset, name):
            raise AttributeError(f"'StreamingDataset' object has no attribute {name!r}")
        cure = _CURES.get(name, _WHOLE)
        raise MissingAttribute(f"A streaming dataset has no {name}, which needs all its data. {cure}.")

    def __repr__(self) -> str:
        return f"<plait.StreamingDataset of {self._shards.name}>"

"""What `collect(..., per="label")` returns."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from plait._core.errors import Error
from plait._core.ragged import Array
from plait._core.trees import map_leaves
from plait._data.dataset.provenance import Collected, Leaf, remember
from plait._data.dataset.spilling import to_tensor
from plait._loading.loader.outputs import Outputs


class LabelOutputs(Sequence[Any]):
    """For each record of the source, the outputs at its labels: [labels, ...], or None where it was skipped.

    In a group, a record has a list of those, with one for each member. They are read from disk when they are asked
    for, and the files go once nothing uses them.
    """

    def __init__(self, collected: Collected, usable: Array, count: int) -> None:
        assert collected.labels
        self._collected, self._labels, self._usable, self._count = collected, collected.labels, usable, count
        remember(self, collected)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: Any) -> Any:
        if isinstance(number, slice):
            return [self[each] for each in range(self._count)[number]]
        number = range(self._count)[operator.index(number)]
        index = int(self._usable.searchsorted(number))
        if index == len(self._usable) or self._usable[index] != number:
            return None
        return map_leaves(lambda leaf: self._entry(leaf, number, index), self._labels.values)

    def __iter__(self) -> Iterator[Any]:
        return (self[number] for number in range(self._count))

    def unzip(self) -> Any:
        """If `fn` returned a tuple or a dict, return a tuple or a dict of outputs, without reading them.

        log_probs, ids = plait.collect(loader, top_tokens, per="label").unzip()
        """
        if isinstance(self._labels.values, Leaf):
            raise Error("fn returned one output, so there is nothing to take apart. Use the outputs as they are.")

        def alone(leaf: Leaf) -> LabelOutputs:
            collected = self._collected._replace(labels=self._labels._replace(values=leaf))
            return LabelOutputs(collected, self._usable, self._count)

        return map_leaves(alone, self._labels.values)

    def stack(self, *, fill: float | None = None) -> Any:
        """Read all outputs into memory, as `Outputs.stack` returns them."""
        if self._collected.drawn is not None:
            raise Error("A group's members differ in their labels, so they cannot be stacked. Index the outputs.")
        return Outputs(self).stack(fill=fill)

    def __repr__(self) -> str:
        return f"<plait's outputs for each label of {self._count:,} records>"

    def _entry(self, leaf: Leaf, number: int, index: int) -> Any:
        def read(sequences: Array) -> Any:
            values = leaf.values.gather(sequences, leaf.values.counts[sequences])
            return to_tensor(values) if leaf.is_tensor else values

        start, stop = leaf.values.offsets[number : number + 2]
        if self._collected.drawn is None:
            return read(np.arange(start, stop))
        return [read(member) for member in (start + self._collected.drawn[index])[:, None]]

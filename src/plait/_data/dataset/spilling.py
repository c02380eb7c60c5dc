"""Writing values for each label into temporary files, a few at a time."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from plait._core.errors import Error, show
from plait._core.ragged import Array, offsets_of
from plait._data.store.spill import Spill
from plait._encoding.spec.label_values import BFLOAT16, ValuePiece, widened


class SpilledFile(NamedTuple):
    """The name of a file in a spill, and the array that it holds."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class SpilledPiece(ValuePiece):
    """It keeps its file for as long as it lives, and pickles by path."""

    def __init__(self, spill: Spill, file: SpilledFile) -> None:
        super().__init__(spill.mapped(*file))
        self._spill, self._file = spill, file

    def __reduce__(self) -> tuple[object, ...]:
        return SpilledPiece, (self._spill, self._file)


class ValueWriter:
    """Appends the values of one name to a file for each of their types. `what` names them in errors."""

    def __init__(self, spill: Spill, stem: str, what: str) -> None:
        self._spill, self._stem, self._what = spill, stem, what
        self.files: list[SpilledFile] = []

    def append(self, values: Array, counts: Array) -> Array:
        """Write some sequences' values, which lie end to end, and return their spans as `LabelValues` has them."""
        if self.files and values.shape[1:] != self.files[0].shape[1:]:
            shapes = f"{show(self.files[0].shape[1:])} and {show(values.shape[1:])}"
            raise Error(f"{self._what} must have one shape for every label, not {shapes}. Reduce or pad the values.")
        if values.dtype not in [file.dtype for file in self.files]:
            self.files.append(SpilledFile(f"{self._stem}-{len(self.files)}", values.dtype, (0, *values.shape[1:])))
        number = [file.dtype for file in self.files].index(values.dtype)
        name, _, (before, *shape) = self.files[number]
        self._spill.append(name, np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)
        self.files[number] = SpilledFile(name, values.dtype, (before + len(values), *shape))
        return np.stack([np.full(len(counts), number), before + offsets_of(counts)[:-1], counts], axis=1)


def from_tensor(tensor: Any) -> Array:
    """Return a tensor as an array of its own type, even if that is bfloat16."""
    import torch

    tensor = tensor.detach().cpu()
    return tensor.view(torch.int16).numpy().view(BFLOAT16) if tensor.dtype == torch.bfloat16 else tensor.numpy()


def to_tensor(values: Array) -> Any:
    import torch

    if values.dtype == BFLOAT16:
        return torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(values)


def are_nan(values: Array) -> Array:
    """Say for each label whether any of its numbers is NaN."""
    values = widened(values)
    return (values != values).any(axis=tuple(range(1, values.ndim)))

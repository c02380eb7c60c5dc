"""The images among a call's arguments, and which of them are copies of each other. A tile counts as an image."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from plait._core.ragged import Array, offsets_of, ranges
from plait._model.compact.calls import Unsupported

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class ImageTensors:
    """Tensors that describe some images. The first holds the pixels.

    Attributes:
        areas: Each image's size, if a tensor gives its height and width or its grid of patches. Otherwise ones.
            A tensor has a row for each image, or else as many rows for each as its area.
    """

    tensors: Mapping[str, Tensor]
    areas: Array

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> ImageTensors:
        if not tensors or not all(isinstance(each, Tensor) and each.ndim and each.numel() for each in tensors.values()):
            raise Unsupported("its images are not tensors")
        grids = [each for each in tensors.values() if each.dtype in (torch.int32, torch.int64) and each.ndim == 2]
        count = min(map(len, tensors.values()))
        has_grid = grids and grids[0].shape in ((count, 2), (count, 3)) and bool((grids[0] > 0).all())
        areas = grids[0].prod(1).cpu().numpy() if has_grid else np.ones(count, np.int64)
        if any(len(each) not in (count, areas.sum()) for each in tensors.values()):
            raise Unsupported("its inputs do not have one entry for each image")
        return cls(tensors, areas)

    def __len__(self) -> int:
        return len(self.areas)

    @property
    def pixels(self) -> Tensor:
        return next(iter(self.tensors.values()))

    def with_pixels(self, pixels: Tensor) -> ImageTensors:
        return ImageTensors({**self.tensors, next(iter(self.tensors)): pixels}, self.areas)

    def rows_in(self, values: Tensor) -> Array:
        """Return how many rows of one of the tensors each image has."""
        return np.ones_like(self.areas) if len(values) == len(self) else self.areas

    def take(self, chosen: Array) -> ImageTensors:
        tensors = {name: take_runs(values, self.rows_in(values), chosen) for name, values in self.tensors.items()}
        return ImageTensors(tensors, self.areas[chosen])

    def originals(self) -> Array:
        """Return for each image the first that equals it in all the tensors: images A, B, A give [0, 1, 0]."""
        originals = np.arange(len(self))
        if any(each.requires_grad for each in self.tensors.values()):  # each image then needs its own gradient
            return originals
        pieces = [values.split(self.rows_in(values).tolist()) for values in self.tensors.values()]
        bits = [each.contiguous().view(_INTEGERS[each.element_size()]) for each in pieces[0]]
        alike: dict[int, list[int]] = {}  # by a checksum, which only spares most of the comparisons
        for image, checksum in enumerate(torch.stack([each.sum() for each in bits]).tolist()):
            for earlier in alike.setdefault(checksum, []):
                if all(torch.equal(each[earlier], each[image]) for each in pieces):
                    originals[image] = earlier
                    break
            else:
                alike[checksum].append(image)
        return originals


def take_runs(values: Tensor, lengths: Array, chosen: Array, dim: int = 0) -> Tensor:
    """Cut `values` into runs of these lengths, and join the chosen ones."""
    index = ranges(offsets_of(lengths)[chosen], lengths[chosen])
    return values.index_select(dim, torch.from_numpy(index).to(values.device))

"""Which cells of a text backbone's call hold the same token, or the same part of the same image.

All images have the same placeholder ids. Equal embeddings would not do either: behind a projector that starts at zero
all images have equal ones, and yet each needs its own gradient. So two cells are the same only if both hold: they come
from equal ids or equal pixels, and their embeddings agree.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plait._core.ragged import Array, offsets_of, ranges
from plait._model.anatomy import parameters_of
from plait._model.compact.calls import Unsupported
from plait._model.compact.vision.copies import ImageTensors

_LEAST_ROUNDING = 1e-5  # a projector may round the copies of an image differently, by their place in the batch


class CellSources:
    """What a multimodal backbone makes its text backbone's embeddings from, in one call.

    Args:
        arguments: Those of the multimodal backbone.
        shares_images: False if copies of an image must stay apart, as under dropout.
    """

    def __init__(self, module: Any, arguments: Mapping[str, Any], *, shares_images: bool) -> None:
        self.ids: Tensor = arguments["input_ids"]
        self.mask = arguments.get("attention_mask")
        placeholder = getattr(module.config, "image_token_id", None)
        self.is_image = self.ids == (-1 if placeholder is None else placeholder)
        self._shares_images = shares_images
        named = [value for name, value in arguments.items() if name in parameters_of(module)]
        self._media = [each for each in named if isinstance(each, Tensor) and each.is_floating_point()]
        self._calls: list[tuple[dict[str, Tensor], Any]] = []

    def note_features(self, _module: Any, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Intercept `get_image_features`, and keep its images and its features."""
        output = method(*args, **kwargs)
        parameters = inspect.signature(method).parameters
        named = {**dict(zip(parameters, args, strict=False)), **kwargs}
        tensors = {name: named[name] for name in parameters if isinstance(named.get(name), Tensor)}
        self._calls.append((tensors, getattr(output, "pooler_output", output)))
        return output

    def identities(self, embeddings: Tensor) -> Tensor:
        """Return a number for each cell, which is equal for two cells only if they are the same."""
        numbers = self.ids.cpu().numpy().astype(np.int64)
        numbers[self.is_image.cpu().numpy()] = -1 - self._feature_numbers(embeddings)
        _, firsts, numbers = np.unique(numbers.ravel(), return_index=True, return_inverse=True)
        cells = embeddings.detach().flatten(0, 1)
        originals = torch.from_numpy(firsts[numbers]).to(cells.device)
        limit = cells.abs().amax(1) * max(_LEAST_ROUNDING, torch.finfo(cells.dtype).eps)
        agrees = (cells - cells[originals]).abs().amax(1) <= limit
        return originals.where(agrees, torch.arange(len(cells), device=cells.device)).view(self.ids.shape)

    def _feature_numbers(self, embeddings: Tensor) -> Array:
        """Return for each placeholder the first one that holds the same part of the same image."""
        lost = Unsupported("its embeddings cannot be traced to their images")
        if len(self._calls) != 1:
            raise lost
        [(tensors, features)] = self._calls
        has_other_media = any(all(each is not seen for seen in tensors.values()) for each in self._media)
        if has_other_media or not isinstance(features, Tensor | list | tuple):
            raise lost
        images = ImageTensors.of(tensors)
        by_image = [each.detach().reshape(-1, each.shape[-1]) for each in features]
        placed = embeddings.detach()[self.is_image.to(embeddings.device)]
        if len(by_image) != len(images) or not torch.equal(torch.cat(by_image).to(placed), placed):
            raise lost
        if not self._shares_images:
            return np.arange(len(placed))
        lengths = np.array([len(each) for each in by_image])
        with suppress(Unsupported):
            images, lengths = _as_tiles(images, lengths)
        originals = images.originals()
        if (lengths[originals] != lengths).any():
            raise lost
        return ranges(offsets_of(lengths)[originals], lengths)


def _as_tiles(rows: ImageTensors, lengths: Array) -> tuple[ImageTensors, Array]:
    """Take apart images that come row by row, as SmolVLM's do. A row is padded with tiles of zeros."""
    shape = rows.pixels.shape[:2]
    if rows.pixels.ndim != 5 or any(each.ndim < 4 or each.shape[:2] != shape for each in rows.tensors.values()):
        raise Unsupported("its images do not come row by row")
    is_real = rows.pixels.flatten(2).any(2).cpu().numpy()
    size = lengths.sum() // max(is_real.sum(), 1)
    if (is_real.sum(1) * size != lengths).any():
        raise Unsupported("its tiles have unlike numbers of tokens")
    return ImageTensors.of({name: each.flatten(0, 1) for name, each in rows.tensors.items()}), is_real.ravel() * size

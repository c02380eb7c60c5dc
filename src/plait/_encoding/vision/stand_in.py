"""An image processor that runs its own code on shapes alone.

Each image is an array of the right height and width whose strides are zero, so it takes no memory. The steps that all
families share, such as resizing, give another such array. A family's own code then cuts and arranges those as usual.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping
from functools import cache
from types import FunctionType
from typing import Any

import numpy as np

from plait._core.ragged import Array

CANDIDATES: tuple[Mapping[str, Any], ...] = tuple(
    {"channels": channels, "pads": pads} for channels in (0, 3) for pads in (False, True)
)
"""The options of `stand_in_for`, the quickest first. With no channels a copy is free, but some code needs three."""


def stand_in_for(processor: Any, *, channels: int, pads: bool) -> Any:
    """Return a copy of the processor that touches no pixels. Nothing says that it is right until that is proved."""
    import transformers

    # Under torchvision a family has a second class for PIL, with the same options and the same sizes.
    kind = getattr(transformers, type(processor.image_processor).__name__.removesuffix("Pil") + "Pil")
    images = _on_shapes(kind, channels).from_dict(processor.image_processor.to_dict())
    twin = copy.copy(processor)
    twin.image_processor = images
    if not pads:
        twin.images_kwargs = {**getattr(processor, "images_kwargs", {}), "do_pad": False}
    return twin


@cache
def _on_shapes(kind: Any, channels: int) -> Any:
    from transformers.image_processing_backends import PilBackend

    def blank(height: int, width: int) -> Array:
        return np.broadcast_to(np.float32(0), (channels, height, width))

    def with_size(image: Array, size: tuple[int, int], **options: Any) -> Array:
        return blank(*size)

    def unchanged(self: Any, image: Array, *arguments: Any, **options: Any) -> Array:
        return image

    def on_shapes(method: Any) -> Any:
        """Keep the backend's code that finds the new size, and replace the functions that it hands that size to."""
        names = method.__globals__ | {"np_resize": with_size, "np_center_crop": with_size}
        return FunctionType(method.__code__, names, method.__name__, method.__defaults__)

    steps = {
        "process_image": lambda self, image, *arguments, **options: blank(image.height, image.width),
        "resize": on_shapes(PilBackend.resize),
        "center_crop": on_shapes(PilBackend.center_crop),
        "rescale": unchanged,
        "normalize": unchanged,
    }
    # The steps come between the family's class and the backend, so that the family's `super().resize` finds them.
    return type(kind.__name__, (kind, type("OnShapes", (PilBackend,), steps)), {})

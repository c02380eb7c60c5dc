"""A batch's pixel values, as the processor gives them for all its chats, with the work done once for each image.

A batch in which no image recurs goes through the processor whole. Otherwise each different image goes through it alone,
and the results are joined as the processor would have joined them. Probe images show how that is.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import numpy as np

from plait._core.ragged import Array
from plait._encoding.vision.probing import PROBE_SIZES
from plait._encoding.vision.running import Processed, Processor, blank_images
from plait._input.images import StoredImage


class _Joining(NamedTuple):
    """How a processor joins one key's arrays.

    Attributes:
        by_chat: Whether the first axis is for the chats and the second for their images. Else the first is for images.
        pads: Whether the probes have shown that it pads arrays of unlike shapes with zeros.
    """

    by_chat: bool
    pads: bool


def process_once_each(processor: Processor, chats: Sequence[Sequence[StoredImage]]) -> Processed:
    """Return what `processor.process` gives for these chats' images."""
    different = {image.checksum: image for images in chats for image in images}
    loaded = {checksum: image.load() for checksum, image in different.items()}
    if len(different) < sum(map(len, chats)) and (joinings := _joinings(processor)):
        alone = {checksum: processor.process([[image]]) for checksum, image in loaded.items()}
        if joined := _joined([[alone[image.checksum] for image in images] for images in chats], joinings):
            return joined
    return processor.process([[loaded[image.checksum] for image in images] for images in chats])


@lru_cache(maxsize=16)
def _joinings(processor: Processor) -> dict[str, _Joining] | None:
    """Find how each key is joined. Return None if an image's results depend on the others in any other way."""
    chats = list(map(blank_images, PROBE_SIZES))
    together = processor.process(chats)
    alone = [[processor.process([[image]]) for image in images] for images in chats]
    if _texts_of(alone) != together.texts:
        return None
    joinings = {}
    for key, expected in together.pixels.items():
        candidates = (_Joining(*each) for each in product((False, True), repeat=2))
        right = next((each for each in candidates if _is_same(_join(alone, key, each), expected)), None)
        if right is None:
            return None
        joinings[key] = right
    return joinings


def _joined(chats: list[list[Processed]], joinings: dict[str, _Joining]) -> Processed | None:
    pixels = {}
    for key, joining in joinings.items():
        if (joined := _join(chats, key, joining)) is None:
            return None
        pixels[key] = joined
    return Processed(pixels, _texts_of(chats))


def _texts_of(chats: list[list[Processed]]) -> list[list[str]]:
    return [[image.texts[0][0] for image in images] for images in chats]


def _join(chats: list[list[Processed]], key: str, joining: _Joining) -> Array | None:
    """Join the arrays that the images have alone. Return None if their shapes do not allow it."""
    rows = [[image.pixels[key] for image in images] for images in chats]
    arrays, axis = [array for row in rows for array in row], int(joining.by_chat)
    if any(array.ndim != arrays[0].ndim or array.ndim <= axis or (axis and len(array) > 1) for array in arrays):
        return None
    shapes = {array.shape[axis + 1 :] for array in arrays}
    if len(shapes) > 1 and not joining.pads:
        return None
    rows = [[array[0] for array in row] for row in rows] if joining.by_chat else [arrays]
    longest = max(sum(map(len, row)) for row in rows)
    joined = np.zeros((len(rows), longest, *map(max, zip(*shapes, strict=True))), arrays[0].dtype)
    for target, row in zip(joined, rows, strict=True):
        start = 0
        for array in row:
            target[start:][tuple(map(slice, array.shape))] = array
            start += len(array)
    return joined if joining.by_chat else joined[0]


def _is_same(one: Array | None, other: Array) -> bool:
    return one is not None and one.dtype == other.dtype and np.array_equal(one, other)

"""An image for a model's own image encoder. It uses only the methods of `Field`, as a user's own field does."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np

from plait._core.arguments import require_count, suggests_options
from plait._core.errors import SpecError
from plait._encoding.fields.field import Field
from plait._encoding.processors import Settings, build_image_processor, image_processor_settings
from plait._input.images import blank_image

_VALUES_PER_TOKEN = 3 * 16 * 16
_TRIAL_SIZES = ((64, 48), (200, 420), (1000, 400))


@suggests_options
@dataclass(frozen=True)
class Image(Field):
    """The image in `column`, as the image processor's own outputs, such as `pixel_values`.

        Image("photo", AutoProcessor.from_pretrained("openai/clip-vit-base-patch16"))

    Only the header is read beforehand. The image is decoded and processed when its batch is built.

    Args:
        column: It holds a path, bytes, a data URL, a PIL image, or an object as `datasets` and OpenAI write them.
        processor: An image processor of transformers, a processor that holds one, or a hub name or a folder.
            The field keeps its settings.
        tokens: What an image counts in `max_tokens`. By default a token for each 16 by 16 pixels that the processor
            gives. It is needed if that size differs from one image to another.
    """

    column: str
    processor: Any
    _: KW_ONLY
    tokens: int | None = None

    varies: ClassVar[bool] = False

    def __post_init__(self) -> None:
        require_count("tokens", self.tokens, least=0, optional=True)
        if not isinstance(self.processor, dict):  # which a saved spec gives
            object.__setattr__(self, "processor", _settings_of(self.processor))
        if self.tokens is None:
            object.__setattr__(self, "tokens", _tokens_of(self.processor))

    def reads(self) -> Mapping[str, str]:
        return {"image": self.column}

    def reads_images(self) -> Collection[str]:
        return ["image"]

    def lengths(self, stored: Mapping[str, Any]) -> Mapping[str, Any]:
        return {"tokens": self.tokens}

    def lay_out(self, stored: Mapping[str, Any], keys: Any) -> Any:
        return _process(self.processor, [image.load() for image in stored["image"]])


def _process(settings: Settings, images: Sequence[Any]) -> dict[str, Any]:
    given = [[image] for image in images] if settings.get("takes_lists") else images
    tensors = "pt" if settings["class"].endswith("Fast") else "np"  # before version 5, those gave nothing else
    return dict(build_image_processor(settings)(given, return_tensors=tensors))


def _settings_of(processor: Any) -> dict[str, Any]:
    """Return the processor's settings, once a trial has shown that it makes one batch of images of unlike sizes."""
    if isinstance(processor, str | os.PathLike):
        from transformers import AutoImageProcessor

        processor = AutoImageProcessor.from_pretrained(processor, trust_remote_code=False)
    settings = image_processor_settings(processor)
    try:
        outputs = _process(settings, [blank_image(size) for size in _TRIAL_SIZES[:2]])
    except (ValueError, RuntimeError) as error:
        raise SpecError(
            f"This {settings['class']} cannot make one batch of images of unlike sizes ({error}). Have it resize or "
            "pad them, as with do_resize=True or do_pad=True."
        ) from error
    if len(_largest(outputs)) == 1:  # it has taken the two for the images of one record
        settings["takes_lists"] = True
    return settings


def _tokens_of(settings: Settings) -> int:
    shapes = [tuple(_largest(_process(settings, [blank_image(size)])).shape) for size in _TRIAL_SIZES]
    if min(shapes) != max(shapes):
        raise SpecError(
            f"This {settings['class']} gives outputs of unlike shapes, such as {min(shapes)} and {max(shapes)}, so "
            "plait cannot tell what an image costs. Pass tokens=, with the most that one should count in max_tokens."
        )
    return math.ceil(math.prod(shapes[0]) / _VALUES_PER_TOKEN)


def _largest(outputs: Mapping[str, Any]) -> Any:
    """Return the output with the pixels, whatever its name."""
    return max(map(np.asarray, outputs.values()), key=np.size)

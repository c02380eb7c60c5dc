"""Runs a processor on the images of some chats, for each image's text or for its pixels."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from plait._core.errors import Fault
from plait._core.ragged import Array
from plait._encoding.processors import Settings, build_processor
from plait._encoding.text.tokenizer import Tokenizer
from plait._encoding.vision.stand_in import stand_in_for

Size = tuple[int, int]
"""An image's width and height."""

_BETWEEN = "\ufdd6"  # stands around each image token, and so shows where the image's text starts and ends
_MOST_CHANNELS = 4  # a processor may take a side this short for the channels, and the stand-in would not


@dataclass(frozen=True)
class ProcessorTraits:
    """What builds a processor again, and what probes have shown about it. Saved specs hold these fields by name.

    Attributes:
        image_token: What a chat template writes for an image.
        placeholders: The tokens that only an image or a video may give, since a model puts features in their place.
        adds_special_tokens: Whether the tokenizer adds its BOS to a chat that does not start with one.
        token_types: For each key such as "token_type_ids", the pairs of an id and its type. Other ids have the type 0.
        pixel_keys: The keys that it gives for images, such as "pixel_values".
        stand_in: The options of the stand-in that gives the right texts. None if only the real processor does.
    """

    settings: Settings
    image_token: str
    placeholders: Sequence[str]
    adds_special_tokens: bool
    token_types: Mapping[str, Sequence[Sequence[int]]]
    pixel_keys: Sequence[str]
    stand_in: Mapping[str, Any] | None


class Processed(NamedTuple):
    """What a processor makes of the images of some chats: its `pixel_keys`, and each chat's image texts."""

    pixels: dict[str, Array]
    texts: list[list[str]]


class Processor:
    """The processor that a tokenizer's traits describe. It is built when it is first needed."""

    def __init__(self, tokenizer: Tokenizer, traits: ProcessorTraits) -> None:
        self._tokenizer, self.traits = tokenizer, traits
        self.image_texts = lru_cache(maxsize=1024)(self._image_texts)

    @cached_property
    def _built(self) -> Any:
        return build_processor(self.traits.settings, self._tokenizer)

    def process(self, chats: Sequence[Sequence[Any]]) -> Processed:
        """Run the real processor on each chat's PIL images."""
        listener = _Listener(self._built.tokenizer, stops=False)
        try:
            output = _call(self._built, listener, chats, return_tensors="np", padding=True)
        except (ValueError, ArithmeticError, IndexError) as error:
            raise _refusal(chats, error) from error
        return Processed({key: np.asarray(output[key]) for key in self.traits.pixel_keys}, listener.image_texts)

    def _image_texts(self, sizes: tuple[Size, ...]) -> tuple[str, ...]:
        """Return the text of each image of one chat. In some families that depends on the chat's other images."""
        if self._stand_in and min(map(min, sizes)) > _MOST_CHANNELS:
            with suppress(Exception):  # the real processor says whether the fault is the image's
                return tuple(texts_under(self._stand_in, sizes, has_pixels=False))
        return tuple(self.process([blank_images(sizes)]).texts[0])

    @cached_property
    def _stand_in(self) -> Any:
        with suppress(ImportError, AttributeError):  # another version of transformers has proved it
            return self.traits.stand_in and stand_in_for(self._built, **self.traits.stand_in)
        return None


def texts_under(processor: Any, sizes: Sequence[Size], *, has_pixels: bool) -> list[str]:
    """Run a processor on one chat's blank images, and stop it as it starts to tokenize."""
    listener = _Listener(processor.tokenizer, stops=True)
    with suppress(_Heard):
        _call(processor, listener, [blank_images(sizes, has_pixels=has_pixels)], return_tensors=None)
    return listener.image_texts[0]


def blank_images(sizes: Sequence[Size], *, has_pixels: bool = True) -> list[Any]:
    import PIL.Image

    return [PIL.Image.new("RGB", size, "grey") if has_pixels else PIL.Image.new("1", size, None) for size in sizes]


def _call(processor: Any, listener: _Listener, chats: Sequence[Sequence[Any]], **options: Any) -> Any:
    twin = copy.copy(processor)
    twin.tokenizer = listener
    texts = [_BETWEEN + f"{processor.image_token}{_BETWEEN}" * len(images) for images in chats]
    return twin(text=texts, images=[list(images) for images in chats], **options)


class _Heard(Exception):
    pass


class _Listener:
    """Takes the tokenizer's place in a processor, to hear the texts in which the image tokens have been replaced."""

    def __init__(self, tokenizer: Any, *, stops: bool) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self.image_texts: list[list[str]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)

    def __call__(self, text: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(text, list) and all(_BETWEEN in each for each in text):
            self.image_texts = [each.split(_BETWEEN)[1:-1] for each in text]
            if self._stops:
                raise _Heard
        return self._tokenizer(text, *arguments, **options)


def _refusal(chats: Sequence[Sequence[Any]], error: Exception) -> Fault:
    sizes = ", ".join(f"{image.width} by {image.height}" for images in chats for image in images)
    problem = f"the processor refuses images of {sizes} pixels: {str(error)[:200]!r}"
    return Fault("image refused", None, problem, "Resize the image, or skip such records with on_error='skip'")

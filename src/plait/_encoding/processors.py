"""A processor of transformers as plain data, and the processor again from that. No hub name is kept, and no code.

settings = image_processor_settings(processor)      # a field keeps this as an option, so a spec saves it
build_image_processor(settings)(images, return_tensors="np")

settings = processor_settings(processor)            # all of a multimodal processor but its tokenizer's definition
build_processor(settings, Tokenizer.of(processor.tokenizer))(text=text, images=images)
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from inspect import signature
from typing import Any

from plait._core.errors import SpecError, show
from plait._encoding.text.exporting import as_transformers
from plait._encoding.text.tokenizer import Tokenizer

Settings = Mapping[str, Any]
"""The name of a class of transformers under "class", and JSON values for the rest."""

_NOT_SETTINGS = ("image_processor_type", "processor_class", "_processor_class", "auto_map", "chat_template")


def image_processor_settings(processor: Any) -> dict[str, Any]:
    """Return the settings of an image processor, or of the one that a whole processor holds."""
    own = getattr(processor, "image_processor", processor)
    settings = {"class": _class_name(own, "ImageProcessingMixin", "an image processor"), "options": _options_of(own)}
    if _options_of(build_image_processor(settings)) != settings["options"]:
        raise SpecError(
            f"This {settings['class']} cannot be made again from its settings, as workers and stores need. Pass its "
            "options to from_pretrained(), and change none afterwards."
        )
    return settings


def build_image_processor(settings: Settings) -> Any:
    """Return the image processor with these settings. It is shared, so do not change it."""
    return _image_processor(settings["class"], json.dumps(settings["options"], sort_keys=True))


def processor_settings(processor: Any) -> dict[str, Any]:
    """Return the settings of a processor of text and images. Its chat template and its tokenizer are kept apart."""
    name = _class_name(processor, "ProcessorMixin", "a processor of text and images")
    tokens = processor.tokenizer.special_tokens_map
    return {
        "class": name,
        "attributes": _plain_attributes(processor),
        "image_processor": image_processor_settings(processor),
        "tokens": {role: tokens[role] for role in sorted(tokens) if isinstance(tokens[role], str)},
    }


def build_processor(settings: Settings, tokenizer: Tokenizer) -> Any:
    """Return a new processor with these settings, and None for its parts that read video or audio."""
    kind, attributes = _class_named(settings["class"], "ProcessorMixin"), settings["attributes"]
    parts = {
        "image_processor": build_image_processor(settings["image_processor"]),
        "tokenizer": as_transformers(tokenizer, settings["tokens"]),
    }
    processor = kind.__new__(kind)
    processor.check_argument_for_proper_class = lambda name, part: None  # it would refuse None for a video processor
    named = [each for each in signature(kind).parameters.values() if each.kind is each.POSITIONAL_OR_KEYWORD]
    required = {each.name: None for each in named if each.default is each.empty}
    options = {each.name: attributes[each.name] for each in named if each.name in attributes}
    kind.__init__(processor, **required | options | parts)
    del processor.check_argument_for_proper_class
    for name, value in attributes.items():  # the user may have set one that the class works out by itself
        if name not in vars(processor) or _as_json(vars(processor)[name]) != value:
            vars(processor)[name] = value
    return processor


@lru_cache(maxsize=16)
def _image_processor(name: str, options: str) -> Any:
    return _class_named(name, "ImageProcessingMixin").from_dict(json.loads(options))


def _options_of(image_processor: Any) -> dict[str, Any]:
    try:
        options = json.loads(image_processor.to_json_string())
    except (TypeError, ValueError) as error:
        raise SpecError(f"The settings of {type(image_processor).__name__} cannot be saved: {error}.") from error
    return {name: value for name, value in options.items() if name not in _NOT_SETTINGS}


def _plain_attributes(owner: Any) -> dict[str, Any]:
    public = {name: value for name, value in sorted(vars(owner).items()) if not name.startswith("_")}
    plain = {name: _as_json(value) for name, value in public.items() if name not in _NOT_SETTINGS}
    return {name: value for name, value in plain.items() if value is not NotImplemented and "_processor" not in name}


def _as_json(value: Any) -> Any:
    """Return the value as JSON gives it back, or NotImplemented if JSON cannot hold it."""
    with suppress(TypeError, ValueError):
        return json.loads(json.dumps(value))
    return NotImplemented


def _class_name(processor: Any, base: str, what: str) -> str:
    kind = type(processor)
    if all(each.__name__ != base for each in kind.__mro__):
        raise SpecError(f"processor must be {what} from transformers, not {show(processor)}.")
    if not kind.__module__.startswith("transformers."):
        raise SpecError(
            f"{kind.__name__} is not one of transformers' own classes. A spec holds settings and never code, so use "
            "the class that transformers has for this model, or run yours in a plait.Field that has reads_images()."
        )
    return kind.__name__


def _class_named(name: str, base: str) -> Any:
    """Find a class in transformers. A saved spec can name nothing else."""
    import transformers

    kind = getattr(transformers, name, None) if isinstance(name, str) and "Processor" in name else None
    if not isinstance(kind, type) or all(each.__name__ != base for each in kind.__mro__):
        raise SpecError(
            f"The spec's processor is a {show(name)}, which transformers {transformers.__version__} lacks here. "
            "Install the transformers, pillow and torchvision that it was made with, or make the spec again."
        )
    return kind

"""A transformers processor goes in, and a `Tokenizer` comes out whose traits say how it reads images.

The user's own processor runs once, on a batch of three probe chats. plait must get the same ids from each chat alone,
by putting each image's text in the place of its image token. If it cannot, the processor is refused.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from plait._core.errors import SpecError, show
from plait._core.hashing import fingerprint
from plait._core.ragged import Array
from plait._encoding.processors import Settings, build_processor, processor_settings
from plait._encoding.text.tokenizer import Tokenizer, TokenizerLike
from plait._encoding.vision.running import Processor, ProcessorTraits, Size, blank_images, texts_under
from plait._encoding.vision.stand_in import CANDIDATES, stand_in_for

# They are thin, since a processor that cuts an image into tiles is then quick.
PROBE_SIZES: Sequence[Sequence[Size]] = (((401, 90), (61, 333)), (), ((1203, 597),))
_PROBE_TEXTS = ("Compare {}{} please.", "Hello.", "Look:\n{}\nWhy?")
_proved: dict[str, Tokenizer] = {}
_processors: dict[str, Processor] = {}


def tokenizer_of(given: TokenizerLike) -> Tokenizer:
    """Return the tokenizer of a chat. That of a processor has the processor's template and its settings."""
    if not hasattr(given, "tokenizer") or not hasattr(given, "apply_chat_template"):
        return Tokenizer.of(given)
    if getattr(given, "image_processor", None) is None:
        raise SpecError(
            f"{type(given).__name__} reads no images, and plait reads no video or raw audio. For chats of text alone, "
            "pass processor.tokenizer."
        )
    settings, plain = processor_settings(given), _with_template_and_controls(given)
    key = fingerprint(asdict(plain.traits), settings)
    if key not in _proved:
        _proved[key] = _with_proof(given, plain, settings)
    return _proved[key]


def processor_of(tokenizer: Tokenizer) -> Processor | None:
    """Return the processor that a tokenizer came with. A process builds it once, however often the spec is copied."""
    traits = tokenizer.traits
    if traits.processor is None:
        return None
    key = fingerprint(traits.digest, traits.processor)
    return _processors.setdefault(key, Processor(tokenizer, ProcessorTraits(**traits.processor)))


def _with_template_and_controls(given: Any) -> Tokenizer:
    """Copy the tokenizer. It gets the processor's template, and each token that the processor names is a control."""
    plain, ids = Tokenizer.of(given.tokenizer), given.tokenizer.get_added_vocab()
    named = [str(token) for name, token in vars(given).items() if name.endswith("_token")]
    controls = {**plain.traits.controls, **{token: ids[token] for token in named if token in ids and len(token) > 1}}
    template = copy.copy(given.chat_template)
    return replace(plain, traits=replace(plain.traits, controls=dict(sorted(controls.items())), chat_template=template))


def _with_proof(given: Any, plain: Tokenizer, settings: Settings) -> Tokenizer:
    token = str(getattr(given, "image_token", None))
    if token not in plain.traits.controls:
        raise _cannot_follow(given, "it has no image token for a chat template to write")
    texts = [text.format(*[token] * len(sizes)) for text, sizes in zip(_PROBE_TEXTS, PROBE_SIZES, strict=True)]
    images = list(map(blank_images, PROBE_SIZES))
    try:
        output = given(text=texts, images=images, padding=True, return_tensors="np")
        arrays = {key: np.asarray(value) for key, value in output.items()}
        built = build_processor(settings, plain)
    except Exception as error:
        raise _cannot_follow(given, f"it fails on chats with two images, none and one: {show(str(error))}") from error
    ids, is_real = arrays.pop("input_ids"), arrays.pop("attention_mask").astype(bool)
    expected = [row[mask].tolist() for row, mask in zip(ids, is_real, strict=True)]
    stand_in, adds_special_tokens = _way_to(expected, given, built)

    by_token = {key: values[is_real] for key, values in arrays.items() if values.shape[:2] == ids.shape}
    token_types = {key: _types(given, key, ids[is_real], values) for key, values in by_token.items()}
    typed = {id for pairs in token_types.values() for id, _ in pairs}
    named = (token, getattr(given, "video_token", None), plain.traits.named_tokens.get("image_token"))
    placeholders = [name for name, id in plain.traits.controls.items() if id in typed or name in named]
    pixel_keys = [key for key in arrays if key not in by_token]
    traits = ProcessorTraits(settings, token, placeholders, adds_special_tokens, token_types, pixel_keys, stand_in)
    pixels = Processor(plain, traits).process(images).pixels
    if differing := [key for key in pixel_keys if not np.array_equal(pixels[key], arrays[key])]:
        raise _cannot_follow(given, f"a copy that is made from its settings gives other {differing[0]}")
    side = "right" if is_real[:, 0].all() else "left"  # a processor may overrule its tokenizer
    return replace(plain, traits=replace(plain.traits, processor=asdict(traits), padding_side=side))


def _way_to(expected: list[list[int]], given: Any, built: Any) -> tuple[Mapping[str, Any] | None, bool]:
    """Return the quickest stand-in that gives the probe chats' ids, and whether special tokens are added."""
    for stand_in, texts in _filled_probes(built):
        for adds in (True, False):
            if given.tokenizer(texts, add_special_tokens=adds, verbose=False)["input_ids"] == expected:
                return stand_in, adds
    raise _cannot_follow(given, "it does more than replace each image token by a text that follows from its own chat")


def _filled_probes(built: Any) -> Iterator[tuple[Mapping[str, Any] | None, list[str]]]:
    """Yield each stand-in that runs, and last None for the real processor, with the probe chats as it writes them."""
    for options in (*CANDIDATES, None):
        filled = None
        with suppress(Exception):  # a family's code may fail in any way on what is no real image
            processor = stand_in_for(built, **options) if options else built
            filled = [
                text.format(*texts_under(processor, sizes, has_pixels=not options)) if sizes else text
                for text, sizes in zip(_PROBE_TEXTS, PROBE_SIZES, strict=True)
            ]
        if filled:
            yield options, filled


def _types(given: Any, key: str, ids: Array, types: Array) -> list[list[int]]:
    """Return each id whose type is not 0, with its type. Refuse values that do not follow from a control token's id."""
    pairs = np.unique(np.stack([ids, types], 1), axis=0) if types.ndim == 1 else None
    if pairs is None or len(pairs) > len(np.unique(ids)) or types[0] or types[-1]:
        raise _cannot_follow(given, f"its {key!r} does not follow from which tokens are an image's")
    return [pair for pair in pairs.tolist() if pair[1]]


def _cannot_follow(given: Any, why: str) -> SpecError:
    return SpecError(
        f"plait cannot give exactly what {type(given).__name__} gives, since {why}. "
        "Change no setting after from_pretrained(), and upgrade transformers if it is old. "
        "For chats of text alone, pass processor.tokenizer."
    )

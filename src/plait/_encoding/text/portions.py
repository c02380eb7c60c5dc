"""A long text, tokenized in portions that end at gaps, since the library takes hundreds of bytes a token."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from plait._core.ragged import Array
from plait._encoding.text.gaps import CONTEXT, Gaps
from plait._encoding.text.offsets import CountedOffsets, EncodedOffsets, Offsets

LONG = 1 << 17  # characters
_PORTION, _AT_ONCE = 1 << 15, 4


def count_in_portions(backend: Any, gaps: Gaps, text: str, start: int, stop: int) -> Iterator[int]:
    portions = _encoded(backend.encode_batch_fast, gaps, text, start, stop)
    return (len(encoding) - before for encoding, before, _ in portions)


def ids_in_portions(backend: Any, gaps: Gaps, text: str) -> Array:
    portions = _encoded(backend.encode_batch_fast, gaps, text, 0, len(text))
    return np.concatenate([np.array(encoding.ids[before:], np.uint32) for encoding, before, _ in portions])


def offsets_in_portions(backend: Any, gaps: Gaps, text: str) -> tuple[Array, Offsets]:
    """The ids, and their offsets."""
    columns, last_word = list[Array](), 0
    for encoding, before, origin in _encoded(backend.encode_batch, gaps, text, 0, len(text)):
        own = EncodedOffsets(encoding)
        (starts, ends), words = own.of_all(), own.words()
        if columns:  # a gap may lie within a word
            words += last_word - (words[before - 1] if before else -1)
        columns.append(np.array([encoding.ids, starts + origin, ends + origin, words], np.int32)[:, before:])
        last_word = words[-1] if len(words) else last_word
    ids, starts, ends, words = np.concatenate(columns, axis=1)
    return ids.view(np.uint32), CountedOffsets(starts.data, ends.data, words)


def _encoded(encode: Any, gaps: Gaps, text: str, start: int, stop: int) -> Iterator[tuple[Any, int, int]]:
    """For each portion: an encoding, its number of tokens from before the portion, and its first character.

    The characters before a portion keep it from counting as a text's start, which some tokenizers mark.
    """
    bounds = _bounds(gaps, text, start, stop)
    while batch := list(islice(bounds, _AT_ONCE)):
        texts = [text[max(first - CONTEXT, 0) : end] for first, last in batch for end in (first, last)]
        encodings = encode(texts, add_special_tokens=False)
        for (first, _), before, encoding in zip(batch, encodings[::2], encodings[1::2], strict=True):
            yield encoding, len(before), max(first - CONTEXT, 0)


def _bounds(gaps: Gaps, text: str, start: int, stop: int) -> Iterator[tuple[int, int]]:
    for wanted in range(start + _PORTION, stop, _PORTION):
        if gap := gaps.first(text, wanted, stop):
            yield start, gap
            start = gap
    yield start, stop

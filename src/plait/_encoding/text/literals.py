"""Which of a stored row's tokens spell its template's own words, for `inspect`."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from plait._core.ragged import Array, offsets_of
from plait._encoding.text.template import Template


def spell_template(template: Template, texts: Sequence[str]) -> Array:
    """Which tokens spell the template's own words, found by searching for those."""
    words = [_squashed(text) for text in texts]
    whole, bounds = "".join(words), offsets_of([len(word) for word in words]).tolist()
    pieces = [piece for segment in template.segments for piece in segment]
    literal, cursor = np.zeros(len(whole), np.bool_), 0
    for number, piece in enumerate(pieces, 1):
        if isinstance(piece, str) and (sought := _squashed(piece)):
            found = whole.rfind(sought, cursor) if number == len(pieces) else whole.find(sought, cursor)
            if found >= 0:
                cursor = found + len(sought)
                literal[found:cursor] = True
    return np.array([start < stop and literal[start:stop].all() for start, stop in pairwise(bounds)], np.bool_)


def _squashed(text: str) -> str:
    return "".join(text.lower().split())

"""Finds a template's literal text among the tokens of a stored row, so that `inspect` can show it as template."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from plait._core.ragged import Array, offsets_of
from plait._encoding.text.template import Template


def spell_template(template: Template, texts: Sequence[str]) -> Array:
    """Return a mask of the tokens that spell the template's literal text. `texts` has each token, decoded.

    Under "query: {q}", the tokens "query", ":" and " owls" give [True, True, False].
    """
    tokens = [_comparable(text) for text in texts]
    row = "".join(tokens)
    elements = [element for segment in template.segments for element in segment]
    is_literal = np.zeros(len(row), np.bool_)
    cursor = 0
    for number, element in enumerate(elements, 1):
        if isinstance(element, str) and (literal := _comparable(element)):
            found = row.rfind(literal, cursor) if number == len(elements) else row.find(literal, cursor)
            if found >= 0:
                cursor = found + len(literal)
                is_literal[found:cursor] = True
    bounds = offsets_of([len(token) for token in tokens]).tolist()
    return np.array([start < stop and is_literal[start:stop].all() for start, stop in pairwise(bounds)], np.bool_)


def _comparable(text: str) -> str:
    """Remove case and white space, which decoding may not give back."""
    return "".join(text.lower().split())

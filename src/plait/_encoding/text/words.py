"""The way from a slot's tokens back to its text: each token's characters, and its word."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from plait._core.ragged import Array
from plait._encoding.text.backend import Backend
from plait._encoding.text.rendered import Span
from plait._encoding.text.token_row import TokenRow

STAND_IN_WORD = "\N{WHITE SQUARE}"

_LAST_SPACE = 0x3000
_IS_SPACE = np.array([chr(code).isspace() for code in range(_LAST_SPACE + 2)])
# Where the blocks of scripts that put no spaces between their words start and stop.
_UNSPACED = np.array(
    [
        *(0x0E00, 0x10A0),  # Thai, Lao, Tibetan, Myanmar
        *(0x1780, 0x1800),  # Khmer
        *(0x3001, 0x3100),  # CJK punctuation, Hiragana, Katakana
        *(0x3400, 0xA000, 0xF900, 0xFB00, 0x20000, 0x40000),  # CJK ideographs
    ]
)


class SlotTokens(NamedTuple):
    """The tokens of "Owls hunting", as "Owls", " hunt" and "ing", have `starts` [0, 5, 9], `ends` [4, 9, 12] and
    `words` [0, 1, 1]. `places` are their positions in the row before any edit."""

    places: slice
    starts: Array
    ends: Array
    words: Array


def slot_tokens(token_row: TokenRow, span: Span) -> SlotTokens:
    """White space before a token is none of its characters, whatever the tokenizer says."""
    rendered, base = token_row.source.rendered, token_row.bases[span.segment]
    offsets, text = token_row.source.offsets[span.segment], rendered.segments[span.segment][span.start : span.end]
    first, stop = token_row.touching(span.segment, span.start, span.end)
    stop = max(min(stop, len(token_row.ids)), first)  # a prompt may end within it
    own = slice(first - base, stop - base)
    starts, ends = (np.clip(bounds[own] - span.start, 0, len(text)) for bounds in offsets.of_all())

    characters = np.frombuffer(text.encode("utf-32-le"), "<u4")
    is_space = _IS_SPACE.take(characters, mode="clip")
    others = np.append(np.flatnonzero(~is_space), len(text))
    trimmed = np.minimum(others[others.searchsorted(starts)], ends)
    if rendered.word_starts and span.name in rendered.word_starts:
        words = (rendered.word_starts[span.name] - 1).searchsorted(starts, "right") - 1  # with the space before each
    else:
        words = _words(offsets.words()[own], trimmed, ends, is_space, None if text.isascii() else characters)
    return SlotTokens(slice(first, stop), trimmed, ends, words)


def _words(own_words: Array, starts: Array, ends: Array, is_space: Array, characters: Array | None) -> Array:
    """The tokenizer's words, split further, since some tokenizers take a whole text for one word.

    They are split at white space and, in a script without spaces, between any two tokens that share no character.
    `characters` is None for ASCII.
    """
    spaces, is_filled = np.append(0, is_space.cumsum()), starts[:-1] < ends[:-1]
    parts = spaces[starts[1:]] > spaces[ends[:-1]]
    if characters is not None:
        is_unspaced = _UNSPACED.searchsorted(characters.take(starts, mode="clip"), "right") % 2 == 1
        parts |= (is_unspaced[:-1] | is_unspaced[1:]) & (starts[1:] >= ends[:-1])
    return np.append(0, ((np.diff(own_words) != 0) | (parts & is_filled)).cumsum())[: len(starts)]


def without_tokens(words: Sequence[str], backend: Backend) -> set[str]:
    """The words that the tokenizer drops, as BERT's does with a lone zero-width space."""
    doubtful = [word for word in set(words) if not (word.isascii() and word.isalnum())]
    lengths = backend.encode(["a", *(f"a {word}".encode(errors="replace").decode() for word in doubtful)]).lengths
    return {
        word for word, length in zip(doubtful, lengths[1:], strict=True) if length <= lengths[0] or not word.strip()
    }

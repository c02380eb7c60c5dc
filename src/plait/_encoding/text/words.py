"""The way back from tokens to text: a row and one of its spans go in, and each token's characters and word come out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from plait._core.ragged import Array
from plait._encoding.text.backend import Backend
from plait._encoding.text.rendered import Span
from plait._encoding.text.token_row import TokenRow

STAND_IN_WORD = "\N{WHITE SQUARE}"
"""Replaces a word that would give no token, so that the word's tag still has a token to sit on."""

_LAST_SPACE = 0x3000
_IS_SPACE = np.array([chr(code).isspace() for code in range(_LAST_SPACE + 2)])
# The starts and ends of the Unicode blocks whose scripts put no spaces between words.
_UNSPACED = np.array(
    [
        *(0x0E00, 0x10A0),  # Thai, Lao, Tibetan, Myanmar
        *(0x1780, 0x1800),  # Khmer
        *(0x3001, 0x3100),  # CJK punctuation, Hiragana, Katakana
        *(0x3400, 0xA000, 0xF900, 0xFB00, 0x20000, 0x40000),  # CJK ideographs
    ]
)


class SlotTokens(NamedTuple):
    """The tokens of one span. `positions` are their positions in the row before any edit.

    The tokens "Owls", " hunt" and "ing" have the `starts` [0, 5, 9], the `ends` [4, 9, 12] and the `words` [0, 1, 1].
    """

    positions: slice
    starts: Array
    ends: Array
    words: Array


def slot_tokens(token_row: TokenRow, span: Span) -> SlotTokens:
    """Locate a span's tokens in the span's own text. A token starts after its white space, under any tokenizer."""
    rendered, offsets = token_row.tokenized.rendered, token_row.tokenized.offsets[span.segment]
    text = rendered.text_of(span)
    first, stop = token_row.touching(span.segment, span.start, span.end)
    stop = max(min(stop, len(token_row.ids)), first)  # a prompt may end within the span
    base = token_row.segment_starts[span.segment]
    in_segment = slice(first - base, stop - base)
    starts, ends = (np.clip(bounds[in_segment] - span.start, 0, len(text)) for bounds in offsets.as_arrays())

    characters = np.frombuffer(text.encode("utf-32-le"), "<u4")
    is_space = _IS_SPACE.take(characters, mode="clip")
    non_spaces = np.append(np.flatnonzero(~is_space), len(text))
    trimmed_starts = np.minimum(non_spaces[non_spaces.searchsorted(starts)], ends)
    if rendered.word_starts and span.name in rendered.word_starts:
        words = (rendered.word_starts[span.name] - 1).searchsorted(starts, "right") - 1  # with the space before each
    else:
        non_ascii = None if text.isascii() else characters
        words = _split_words(offsets.word_ids()[in_segment], trimmed_starts, ends, is_space, non_ascii)
    return SlotTokens(slice(first, stop), trimmed_starts, ends, words)


def _split_words(word_ids: Array, starts: Array, ends: Array, is_space: Array, characters: Array | None) -> Array:
    """Split the tokenizer's words further, since some tokenizers take a whole text for one word.

    A word also ends at white space and, in a script without spaces, between any two tokens that share no character.
    `characters` has the text's code points, or is None for ASCII.
    """
    spaces_before = np.append(0, is_space.cumsum())
    is_break = spaces_before[starts[1:]] > spaces_before[ends[:-1]]
    if characters is not None:
        is_unspaced = _UNSPACED.searchsorted(characters.take(starts, mode="clip"), "right") % 2 == 1
        is_break |= (is_unspaced[:-1] | is_unspaced[1:]) & (starts[1:] >= ends[:-1])
    is_break &= starts[:-1] < ends[:-1]  # a token of white space alone joins the next word
    return np.append(0, ((np.diff(word_ids) != 0) | is_break).cumsum())[: len(starts)]


def words_without_tokens(words: Sequence[str], backend: Backend) -> set[str]:
    """Return the words that give no token, as a lone zero-width space does under BERT's tokenizer."""
    unusual = [word for word in set(words) if not (word.isascii() and word.isalnum())]
    lengths = backend.encode(["a", *(f"a {word}".encode(errors="replace").decode() for word in unusual)]).lengths
    return {word for word, length in zip(unusual, lengths[1:], strict=True) if length <= lengths[0] or not word.strip()}

"""Which characters each token of a text holds: read from an `Encoding` or, more cheaply, worked out from the ids."""

from __future__ import annotations

import unicodedata
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import chain, pairwise
from typing import Any

import numpy as np

from plait._core.ragged import Array, Ragged
from plait._encoding.text.tokenizer import BPE_OPTIONS, normalizers_of, pre_tokenizers_of

# A byte-level vocabulary spells a printable byte as itself, and the others by letters from U+0100 on. These are the
# letters of UTF-8's continuation bytes, from 0x80 to 0xBF.
_CONTINUATION_BYTES = frozenset(map(chr, [*range(0x122, 0x144), *range(0xA1, 0xAD), *range(0xAE, 0xC0)]))
_DELETE_CONTINUATION_BYTES = dict.fromkeys(map(ord, _CONTINUATION_BYTES))


class Offsets(ABC):
    """The offsets of one text. The tokens "Owls", " hunt" and "." start at 0, 4 and 9, and end at 4, 9 and 10."""

    @abstractmethod
    def start_of(self, token: int) -> int: ...

    @abstractmethod
    def first_ending_after(self, character: int) -> int:
        """Return the index of the first token that ends after this character: 1 for 6, in the example."""

    @abstractmethod
    def first_starting_from(self, character: int) -> int:
        """Return the index of the first token that starts at this character or later: 2 for 6, in the example."""

    @abstractmethod
    def as_arrays(self) -> tuple[Array, Array]:
        """Return the starts and the ends of all tokens."""

    @abstractmethod
    def word_ids(self) -> Array:
        """Return each token's word, as the pre-tokenizer splits the text."""


class EncodingOffsets(Offsets):
    """Bisects an `Encoding` token by token, which is faster than building its list of offsets."""

    def __init__(self, encoding: Any) -> None:
        self._encoding = encoding
        self._characters = encoding.token_to_chars
        self._tokens = range(len(encoding))

    def start_of(self, token: int) -> int:
        return self._characters(token)[0]

    def first_ending_after(self, character: int) -> int:
        return bisect_right(self._tokens, character, key=lambda token: self._characters(token)[1])

    def first_starting_from(self, character: int) -> int:
        return bisect_left(self._tokens, character, key=lambda token: self._characters(token)[0])

    def as_arrays(self) -> tuple[Array, Array]:
        bounds = np.fromiter(chain.from_iterable(self._encoding.offsets), np.int64, 2 * len(self._tokens))
        return bounds[::2], bounds[1::2]

    def word_ids(self) -> Array:
        return np.array(self._encoding.word_ids, np.int64)


class ArrayOffsets(Offsets):
    """Takes its starts and ends as memory views, which a bisection reads faster than NumPy's arrays."""

    def __init__(self, starts: Sequence[int], ends: Sequence[int], word_ids: Array | None = None) -> None:
        self._starts, self._ends, self._word_ids = starts, ends, word_ids

    def start_of(self, token: int) -> int:
        return self._starts[token]

    def first_ending_after(self, character: int) -> int:
        return bisect_right(self._ends, character)

    def first_starting_from(self, character: int) -> int:
        return bisect_left(self._starts, character)

    def as_arrays(self) -> tuple[Array, Array]:
        return np.asarray(self._starts), np.asarray(self._ends)

    def word_ids(self) -> Array:
        if self._word_ids is None:
            raise NotImplementedError("The text was encoded without words=True.")
        return self._word_ids


class EdgeOffsets(Offsets):
    """Knows without any offsets where a text's tokens begin and end, which is all that windows and masks ask.

    It holds if each token has at least one character. Any other question goes to the offsets that `find` returns.

    Args:
        tokens: The text's number of tokens.
        ends_with_own_token: Whether the text's last character is a token by itself, so that an edge lies before it too.
    """

    def __init__(self, text: str, tokens: int, find: Callable[[str], Offsets], *, ends_with_own_token: bool) -> None:
        self._text, self._find = text, find
        self._edges = {0: 0, len(text): tokens}  # for each edge, the number of tokens before it
        if ends_with_own_token:
            self._edges[len(text) - 1] = tokens - 1

    @cached_property
    def _all(self) -> Offsets:
        return self._find(self._text)

    def start_of(self, token: int) -> int:
        return self._all.start_of(token)

    def first_ending_after(self, character: int) -> int:
        return self._edges[character] if character in self._edges else self._all.first_ending_after(character)

    def first_starting_from(self, character: int) -> int:
        return self._edges[character] if character in self._edges else self._all.first_starting_from(character)

    def as_arrays(self) -> tuple[Array, Array]:
        return self._all.as_arrays()

    def word_ids(self) -> Array:
        return self._all.word_ids()


class ByteLevelOffsets:
    """Works out offsets from ids alone, for a tokenizer whose tokens spell the text byte for byte.

    A token ends after all the characters that begin in it or before it, so the ends are a cumulative sum.
    """

    def __init__(self, vocabulary: Mapping[str, int], added: Mapping[str, int], *, has_nfc: bool) -> None:
        self._has_nfc = has_nfc
        ids, added_ids = list(vocabulary.values()), list(added.values())
        size = 1 + max(ids + added_ids)
        self._characters_begun = np.zeros(size, np.int32)
        self._characters_begun[ids] = [len(token.translate(_DELETE_CONTINUATION_BYTES)) for token in vocabulary]
        self._characters_begun[added_ids] = list(map(len, added))
        self._starts_mid_character = np.zeros(size, np.int32)
        self._starts_mid_character[ids] = [token[:1] in _CONTINUATION_BYTES for token in vocabulary]
        self._starts_mid_character[added_ids] = 0

    @staticmethod
    def supports(config: Mapping[str, Any]) -> bool:
        """Return whether the tokenizer with this parsed `tokenizer.json` spells texts byte for byte."""
        steps = pre_tokenizers_of(config)
        return (
            [step["type"] for step in normalizers_of(config)] in ([], ["NFC"])
            and [step["type"] for step in steps].count("ByteLevel") == 1
            and all(step["type"] in ("ByteLevel", "Digits") or step.get("behavior") == "Isolated" for step in steps)
            and not any(step.get("add_prefix_space") for step in steps)
            and not any(token["lstrip"] or token["rstrip"] for token in config["added_tokens"])
            and config["model"].get("type") == "BPE"
            and not any(map(config["model"].get, BPE_OPTIONS))
        )

    def offsets(self, texts: Sequence[str], ids: Ragged) -> list[Offsets | None]:
        """Return each text's offsets, or None if its tokens do not spell it, as when the vocabulary lacks a byte."""
        begun = self._characters_begun.take(ids.values)
        totals = begun.cumsum()
        totals -= np.append(0, totals)[ids.starts].repeat(ids.lengths)  # each text counts from 0
        starts, ends = (totals - begun - self._starts_mid_character.take(ids.values)).data, totals.data
        found: list[Offsets | None] = []
        for text, (first, stop) in zip(texts, pairwise(ids.offsets.tolist()), strict=True):
            length = ends[stop - 1] if first < stop else 0
            is_spelt = length == len(text) and (not self._has_nfc or unicodedata.is_normalized("NFC", text))
            found.append(ArrayOffsets(starts[first:stop], ends[first:stop]) if is_spelt else None)
        return found

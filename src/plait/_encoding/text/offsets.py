"""Where the tokens of a text stand in it: as the tokenizer says or, more cheaply, counted from their ids."""

from __future__ import annotations

import unicodedata
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np

from plait._core.ragged import Array, Ragged
from plait._encoding.text.tokenizer import steps_of

# A byte-level vocabulary spells a printable byte as itself, and the others by letters from U+0100 on. These are the
# letters of the bytes that continue a character in UTF-8, from 0x80 to 0xBF.
_CONTINUING = frozenset(map(chr, [*range(0x122, 0x144), *range(0xA1, 0xAD), *range(0xAE, 0xC0)]))
_WITHOUT_CONTINUING = dict.fromkeys(map(ord, _CONTINUING))


class Offsets(ABC):
    @abstractmethod
    def start_of(self, token: int) -> int: ...

    @abstractmethod
    def ending_after(self, character: int) -> int:
        """The first token that does."""

    @abstractmethod
    def starting_from(self, character: int) -> int:
        """The first token that does."""

    @abstractmethod
    def of_all(self) -> tuple[Array, Array]:
        """Every token's first character, and the one after its last."""

    def words(self) -> Array:
        """Every token's word, as the tokenizer splits the text."""
        raise NotImplementedError


class EncodedOffsets(Offsets):
    """A question about one token is a bisection of the tokenizer's encoding, which builds no list of offsets."""

    def __init__(self, encoding: Any) -> None:
        self._encoding, self._characters, self._tokens = encoding, encoding.token_to_chars, range(len(encoding))

    def of_all(self) -> tuple[Array, Array]:
        bounds = np.fromiter(chain.from_iterable(self._encoding.offsets), np.int64, 2 * len(self._tokens))
        return bounds[::2], bounds[1::2]

    def words(self) -> Array:
        return np.array(self._encoding.word_ids, np.int64)

    def start_of(self, token: int) -> int:
        return self._characters(token)[0]

    def ending_after(self, character: int) -> int:
        return bisect_right(self._tokens, character, key=lambda token: self._characters(token)[1])

    def starting_from(self, character: int) -> int:
        return bisect_left(self._tokens, character, key=lambda token: self._characters(token)[0])


class CountedOffsets(Offsets):
    def __init__(self, starts: Sequence[int], ends: Sequence[int], words: Array | None = None) -> None:
        self._starts, self._ends, self._words = starts, ends, words

    def words(self) -> Array:
        return super().words() if self._words is None else self._words

    def of_all(self) -> tuple[Array, Array]:
        return np.asarray(self._starts), np.asarray(self._ends)

    def start_of(self, token: int) -> int:
        return self._starts[token]

    def ending_after(self, character: int) -> int:
        return bisect_right(self._ends, character)

    def starting_from(self, character: int) -> int:
        return bisect_left(self._starts, character)


class CharacterCounts:
    """For a tokenizer whose tokens spell the text byte for byte: the characters that begin in each token."""

    def __init__(self, vocabulary: Mapping[str, int], added: Mapping[str, int], *, composes: bool) -> None:
        size = 1 + max([*vocabulary.values(), *added.values()])
        self._begun, self._continues, self._composes = np.zeros(size, np.int32), np.zeros(size, np.int32), composes
        ids = list(vocabulary.values())
        self._begun[ids] = [len(token.translate(_WITHOUT_CONTINUING)) for token in vocabulary]
        self._continues[ids] = [token[:1] in _CONTINUING for token in vocabulary]
        self._begun[list(added.values())], self._continues[list(added.values())] = list(map(len, added)), 0

    @staticmethod
    def suit(parts: Mapping[str, Any]) -> bool:
        """`parts` is the tokenizer's definition."""
        steps = steps_of(parts["pre_tokenizer"], "pretokenizers")
        return (
            [step["type"] for step in steps_of(parts["normalizer"], "normalizers")] in ([], ["NFC"])
            and [step["type"] for step in steps].count("ByteLevel") == 1
            and all(step["type"] in ("ByteLevel", "Digits") or step.get("behavior") == "Isolated" for step in steps)
            and not any(step.get("add_prefix_space") for step in steps)
            and not any(token["lstrip"] or token["rstrip"] for token in parts["added_tokens"])
            and parts["model"]["is_plain_bpe"]
        )

    def offsets(self, texts: Sequence[str], ids: Ragged) -> list[Offsets | None]:
        """None for a text that the tokens do not spell, as where the vocabulary lacks one of its bytes."""
        begun = self._begun.take(ids.values)
        ends = begun.cumsum()
        ends -= np.append(0, ends)[ids.starts].repeat(ids.lengths)
        # A bisection reads a memory view faster than an array.
        starts, stops = (ends - begun - self._continues.take(ids.values)).data, ends.data
        found: list[Offsets | None] = []
        for text, (first, last) in zip(texts, pairwise(ids.offsets.tolist()), strict=True):
            is_spelt = (stops[last - 1] if first < last else 0) == len(text)
            is_spelt = is_spelt and not (self._composes and not unicodedata.is_normalized("NFC", text))
            found.append(CountedOffsets(starts[first:last], stops[first:last]) if is_spelt else None)
        return found

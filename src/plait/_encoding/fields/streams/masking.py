"""Tokens that are hidden from a model afresh each epoch, for it to guess."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import xxhash

from plait._core.arguments import require_count, suggests_options
from plait._core.arrays import Arrays
from plait._core.errors import SpecError, show
from plait._core.padding import IGNORED
from plait._core.ragged import Array, offsets_of
from plait._core.randomness import epoch_salt, hash_with
from plait._encoding.fields.node import BatchContext
from plait._encoding.fields.streams.features import Feature
from plait._encoding.fields.streams.names import StreamArrayNames
from plait._encoding.fields.streams.stream import StreamRows
from plait._encoding.fields.streams.token_rows import joined_windows
from plait._encoding.layouts import Layout
from plait._encoding.text.backend import backend_of
from plait._encoding.text.token_row import TokenRow
from plait._encoding.text.tokenizer import Tokenizer
from plait._encoding.text.words import slot_tokens

_DRAWS = 1 << 32
_ODD = [np.uint32(factor) for factor in (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35)]


@suggests_options
@dataclass(frozen=True)
class Masking:
    """Choose each token of a stream's columns with the chance `rate`, and put the chosen ones into `labels`.

    A draw depends on the seed, the epoch, the column's text and the token's position in it, not on the stream. So of
    two streams of one text, the one with the higher rate has all the other's targets, unless their `seed`s differ.

    Args:
        whole_word: Choose words, with all their tokens.
        masked, random: The shares of the chosen that become the mask token, and a random one. The rest stay.
        seed: Streams with different seeds get independent masks. The loader's seed still changes them all.
    """

    rate: float
    _: KW_ONLY
    whole_word: bool = False
    masked: float = 0.8
    random: float = 0.1
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("rate", "masked", "random"):
            share = getattr(self, name)
            if isinstance(share, bool) or not isinstance(share, Real) or not 0 <= float(share) <= 1:
                raise SpecError(f"{name} is a share between 0 and 1, such as 0.15, not {show(share)}.")
            object.__setattr__(self, name, float(share))
        require_count("seed", self.seed, least=0)
        if not self.rate:
            raise SpecError("A rate of 0 leaves nothing to learn. Raise it, or leave masking out.")
        if self.masked + self.random > 1 + 1e-9:
            raise SpecError(f"masked={self.masked} and random={self.random} add up to more than 1. Lower one.")


class Masker(Feature):
    """Stores a random key for each token, from which each epoch draws whether the token is hidden.

    The key is a hash of the column's text and of the token's position, or its word's. It is 0 for a special token.
    """

    inputs = ("labels",)

    def __init__(self, names: StreamArrayNames, masking: Masking, tokenizer: Tokenizer) -> None:
        self.token_arrays = (names.random_keys,)
        self._masking, self._tokenizer, self._names = masking, tokenizer, names
        traits = tokenizer.traits
        self._mask_id = traits.controls.get(traits.named_tokens.get("mask_token", ""), -1)
        if masking.masked and self._mask_id < 0:
            raise SpecError("Masking needs a tokenizer with a mask token. Use an encoder's, or set its mask_token.")
        self._highest_draw = np.uint32(min(int(masking.rate * _DRAWS), _DRAWS - 1))
        self._purpose = ("masking", masking.seed) if masking.seed else ("masking",)

    @cached_property
    def _is_special(self) -> Array:
        """A mask by id. It also covers the sentinel that stands for a bare id while a row is rendered."""
        traits, backend = self._tokenizer.traits, backend_of(self._tokenizer)
        is_special = backend.is_control.astype(np.bool_)
        named = (backend.id_of(token) for token in traits.named_tokens.values())
        is_special[[id for id in named if id is not None]] = True
        return is_special

    @cached_property
    def _ordinary_ids(self) -> Array:
        return np.flatnonzero(~self._is_special[: self._tokenizer.traits.size])

    def encode(self, token_rows: Sequence[TokenRow | None]) -> dict[str, Array]:
        random_keys = [None if token_row is None else self._random_keys(token_row) for token_row in token_rows]
        return {self._names.random_keys: joined_windows(token_rows, random_keys, 0, np.uint32, once=True)}

    def _random_keys(self, token_row: TokenRow) -> Array:
        rendered, random_keys = token_row.tokenized.rendered, np.zeros(len(token_row.ids), np.uint32)
        for span in rendered.spans:
            first, stop = token_row.within(span)
            positions = np.arange(stop - first)
            if self._masking.whole_word and first < stop:
                tokens = slot_tokens(token_row, span)
                if len(tokens.words):
                    positions = tokens.words.take(positions + first - tokens.positions.start, mode="clip")
            text = rendered.segments[span.segment][span.start : span.end]
            text_key = np.uint64(xxhash.xxh3_64_intdigest(text.encode()))
            random_keys[first:stop] = hash_with(positions, text_key) | np.uint64(1)
        random_keys[self._is_special.take(token_row.ids)] = 0
        return random_keys

    def are_labels(self, arrays: Arrays, indices: Array | slice) -> Array:
        """Say which of the stored tokens at these indices are chosen in epoch 0, under seed 0."""
        random_keys = arrays[self._names.random_keys][indices]
        return (_draws(random_keys, epoch_salt(0, 0, *self._purpose)) <= self._highest_draw) & (random_keys != 0)

    def lay_out(self, rows: StreamRows, batch: BatchContext, stream: dict[str, Any]) -> None:
        random_keys = rows.layout.fill(batch.arrays[self._names.random_keys], rows.starts, 0, np.uint32).reshape(-1)
        salts = epoch_salt(batch.seed, batch.epoch, *self._purpose)
        draws = _draws(random_keys, _for_tokens(salts, rows.layout))
        chosen = ((draws <= self._highest_draw) & (random_keys != 0)).nonzero()[0]
        shape, ids = stream["input_ids"].shape, stream["input_ids"].reshape(-1)
        labels = np.full(len(ids), IGNORED)
        if not batch.filler:
            labels[chosen] = ids[chosen]
        ids[chosen] = self._hidden(ids[chosen], draws[chosen])
        stream["input_ids"], stream["labels"] = ids.reshape(shape), labels.reshape(shape)

    def _hidden(self, ids: Array, draws: Array) -> Array:
        """Replace some of the chosen ids with the mask token and some with a random one. The rest stay."""
        # A word's tokens share their draw, and so their fate, but each gets a random token of its own.
        masking, fates = self._masking, draws * _ODD[2]
        changed = (fates < (masking.masked + masking.random) * _DRAWS).nonzero()[0]
        swapped = changed[fates[changed] >= masking.masked * _DRAWS]
        picks = (fates[swapped] ^ ids[swapped].astype(np.uint32)) * _ODD[0]
        ids[changed] = self._mask_id
        ids[swapped] = self._ordinary_ids[picks.astype(np.int64) * len(self._ordinary_ids) >> 32]
        return ids


def _draws(random_keys: Array, salts: np.uint64 | Array) -> Array:
    """Hash the keys with the salts. They are hashes already, so two rounds on 32 bits do, which is much faster."""
    draws = random_keys ^ salts.astype(np.uint32)
    draws *= _ODD[0]
    draws ^= draws >> np.uint32(15)
    draws += (salts >> np.uint64(32)).astype(np.uint32)
    draws *= _ODD[1]
    return draws


def _for_tokens(salts: np.uint64 | Array, layout: Layout) -> np.uint64 | Array:
    """Return one salt for the batch or, where each row has its own epoch, one for each token."""
    if not isinstance(salts, np.ndarray):
        return salts
    return layout.fill(salts.repeat(layout.lengths), offsets_of(layout.lengths)[:-1], 0, np.uint64).reshape(-1)

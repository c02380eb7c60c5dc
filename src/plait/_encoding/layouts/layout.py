"""A stream's layout settings, and the padded layout that they give for one batch. `packed` has the other."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from plait._core.chain import ChainedArray
from plait._core.footprint import Footprint
from plait._core.padding import length_mask, pad_rows, padded_width
from plait._core.ragged import Array
from plait._encoding.layouts.packed import Packed, PackedLayout


class PaddedLayout:
    """One sequence in each row, padded on either side. `PackedLayout` has the same methods."""

    def __init__(
        self, lengths: Array, left: bool, multiple: int | None, width: int | None, first_position: int | None
    ) -> None:
        self.lengths, self._left, self._first_position = lengths, left, first_position
        self._width = width or padded_width(lengths, multiple)

    @property
    def follows_other_tokens(self) -> bool:
        """Whether something stands before a sequence's first token, from which a model would predict it."""
        return self._left

    def fill(self, values: Array, starts: Array, padding: float, dtype: Any = np.int64) -> Array:
        """Return a matrix with each sequence's `values`, which start at `starts`, and `padding` elsewhere.

        If `values` has a vector for each token, the result has a third dimension for those.
        """
        if len(values.shape) > 1:
            size = values.shape[1]
            flat = values if isinstance(values, ChainedArray) else values.reshape(-1)
            lengths, width = self.lengths * size, self._width * size
            rows = pad_rows(flat, starts.astype(np.int64) * size, lengths, width, padding, left=self._left, dtype=dtype)
            return rows.reshape(len(lengths), self._width, size)
        return pad_rows(values, starts, self.lengths, self._width, padding, left=self._left, dtype=dtype)

    def ones_from(self, positions: Array | None) -> Array:
        """Return ones from a position of each sequence to its end, as in the type ids of a pair. None gives zeros."""
        if positions is None:
            return np.zeros((len(self.lengths), self._width), np.int64)
        if self._left:
            return length_mask(self.lengths - positions, self._width, left=True)
        ones = length_mask(self.lengths, self._width, dtype=np.int8)
        ones -= length_mask(positions, self._width, dtype=np.int8)
        return ones.astype(np.int64)

    def locate(self, sequences: Array, positions: Array) -> tuple[Array, Array]:
        """Return the row and the column at which a position of each of these sequences stands."""
        return sequences, positions + (self._width - self.lengths[sequences]) if self._left else positions

    def structure(self) -> dict[str, Any]:
        """Return the entries that tell a model where the sequences are."""
        keys = {"attention_mask": length_mask(self.lengths, self._width, left=self._left)}
        if self._first_position is not None:
            counting = np.arange(self._width) + self._first_position
            keys["position_ids"] = self.fill(counting, np.zeros_like(self.lengths), 0)
        return keys


Layout = PaddedLayout | PackedLayout


@dataclass(frozen=True)
class LayoutSettings:
    """A stream's options, resolved. `first_position` is None for a padded stream without position ids."""

    left: bool = False
    multiple: int | None = None
    width: int | None = None
    first_position: int | None = None
    packed: Packed | None = None

    def for_lengths(self, lengths: Array) -> Layout:
        """Return the layout of one batch, whose sequences have these lengths."""
        if self.packed:
            return PackedLayout(lengths, self.packed, self.multiple, self.width, self.first_position or 0)
        return PaddedLayout(lengths, self.left, self.multiple, self.width, self.first_position)

    def footprint(self, rows: Array, longest: Array, tokens: Array) -> Footprint:
        if self.packed is None:
            return Footprint(rows, longest, tokens, False, self.multiple, self.width)
        max_rows, packed_rows = self.packed.max_rows, self.packed.rows or 1
        return Footprint(rows, longest, tokens, True, self.multiple, self.width, max_rows, packed_rows)

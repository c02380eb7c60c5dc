"""One sequence a row, padded on either side."""

from __future__ import annotations

from typing import Any

import numpy as np

from plait._core.padding import length_mask, pad_rows, padded_width
from plait._core.ragged import Array


class PaddedLayout:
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
        return pad_rows(values, starts, self.lengths, self._width, padding, left=self._left, dtype=dtype)

    def ones_from(self, places: Array | None) -> Array:
        """Ones from each sequence's place to its end, as the type ids of a pair."""
        if places is None:
            return np.zeros((len(self.lengths), self._width), np.int64)
        if self._left:
            return length_mask(self.lengths - places, self._width, left=True)
        ones = length_mask(self.lengths, self._width, dtype=np.int8)
        ones -= length_mask(places, self._width, dtype=np.int8)
        return ones.astype(np.int64)

    def locate(self, sequences: Array, places: Array) -> tuple[Array, Array]:
        return sequences, places + (self._width - self.lengths[sequences]) if self._left else places

    def structure(self) -> dict[str, Any]:
        """What tells a model where the sequences are."""
        keys = {"attention_mask": length_mask(self.lengths, self._width, left=self._left)}
        if self._first_position is not None:
            counting = np.arange(self._width) + self._first_position
            keys["position_ids"] = self.fill(counting, np.zeros_like(self.lengths), 0)
        return keys

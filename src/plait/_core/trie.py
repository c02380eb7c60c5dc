"""The distinct tokens of some rows: `compact` computes only those, and `inspect` counts them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np

from plait._core.ragged import Array, Ragged, ranges

Sharing = Literal["prefixes", "rows", "nothing"]


@dataclass(frozen=True)
class TokenTrie:
    """Distinct tokens, numbered so that all that follows a token in any row comes right after it.

    Rows [7, 8, 9], [5] and [7, 8, 6] have the distinct tokens [5, 7, 8, 6, 9]. Their `paths` are [0], [1, 2, 3] and
    [1, 2, 4], of which 0, 0 and 2 tokens are `shared`.

    Attributes:
        index: The distinct token of each given token.
        firsts: One given token for each distinct token.
        paths: The distinct tokens of each row that adds any, in their order.
        shared: How many tokens at the start of each path belong to the path before.
    """

    index: Array
    firsts: Array
    paths: Ragged
    shared: Array

    @classmethod
    def of(cls, rows: Ragged, sharing: Sharing) -> TokenTrie:
        """Two tokens are one if their rows agree up to them, or with "rows" if those agree throughout."""
        filled = np.flatnonzero(rows.lengths)
        starts, lengths = rows.starts[filled] - rows.offsets[0], rows.lengths[filled]
        if sharing == "nothing" or len(filled) < 2:
            index = np.arange(lengths.sum())
            return cls(index, index, Ragged.from_lengths(index, lengths), np.zeros_like(lengths))

        columns = np.arange(lengths.max())
        table = np.full((len(filled), len(columns)), -1, np.int64)
        table[columns < lengths[:, None]] = rows.flat
        order = table.view(f"V{table.strides[0]}").ravel().argsort(kind="stable")
        table, starts, lengths = table[order], starts[order], lengths[order]
        shared = _shared_with_previous(table, lengths, sharing)

        real = columns < lengths[:, None]
        own = real & (columns >= shared[:, None])
        numbers = np.zeros_like(table)
        numbers[own] = np.arange(np.count_nonzero(own))
        np.maximum.accumulate(numbers, out=numbers)  # a shared token takes the number from the row above
        index = np.empty(lengths.sum(), np.int64)
        index[ranges(starts, lengths)] = numbers[real]
        adds = shared < lengths
        paths = Ragged.from_lengths(numbers[real & adds[:, None]], lengths[adds])
        return cls(index, ranges(starts + shared, lengths - shared), paths, shared[adds])

    def __len__(self) -> int:
        return len(self.firsts)


def _shared_with_previous(table: Array, lengths: Array, sharing: Sharing) -> Array:
    differs = table[1:] != table[:-1]
    first_difference = differs.argmax(1) if sharing == "prefixes" else 0
    return np.concatenate([[0], np.where(differs.any(1), first_difference, lengths[1:])])

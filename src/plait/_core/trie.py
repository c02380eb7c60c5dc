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

    Rows [7, 8, 9], [5] and [7, 8, 6] have the distinct tokens [7, 8, 9, 6, 5]. Their `paths` are [0, 1, 2], [0, 1, 3]
    and [4], of which 0, 2 and 0 tokens are `shared`. The rest of a path is its branch.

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
        """Build the trie. Two tokens are merged if their rows agree up to them or, with "rows", agree throughout."""
        filled = np.flatnonzero(rows.lengths)
        starts, lengths = rows.starts[filled] - rows.offsets[0], rows.lengths[filled]
        if sharing == "nothing" or len(filled) < 2:
            index = np.arange(lengths.sum())
            return cls(index, index, Ragged.from_lengths(index, lengths), np.zeros_like(lengths))

        order = _sorted_order(rows.flat, starts, lengths)
        given = ranges(starts[order], lengths[order])
        ordered = Ragged.from_lengths(rows.flat[given], lengths[order])
        shared = _shared_with_previous(ordered, sharing)
        columns = ranges(0, ordered.lengths)
        is_own = columns >= shared.repeat(ordered.lengths)

        # Down each column, a shared token takes the number of the last one above it that is its row's own.
        by_column = columns.argsort(kind="stable")
        last_own = np.maximum.accumulate(np.where(is_own[by_column], np.arange(len(given)), 0))
        index = np.empty(len(given), np.int64)
        index[given[by_column]] = (is_own.cumsum() - 1)[by_column[last_own]]

        adds = np.flatnonzero(shared < ordered.lengths)
        return cls(index, given[is_own], Ragged(index[given], ordered.offsets).take(adds), shared[adds])

    def __len__(self) -> int:
        return len(self.firsts)

    @property
    def branch_lengths(self) -> Array:
        return self.paths.lengths - self.shared


def _sorted_order(values: Array, starts: Array, lengths: Array) -> Array:
    """Sort the rows, so that those that begin alike are neighbours and a row comes before its own prefixes."""
    data, size = values.astype(">i8").tobytes(), 8
    rows = [data[start:stop] for start, stop in zip(starts * size, (starts + lengths) * size, strict=True)]
    return np.array(sorted(range(len(rows)), key=rows.__getitem__, reverse=True))


def _shared_with_previous(rows: Ragged, sharing: Sharing) -> Array:
    overlaps = np.minimum(rows.lengths[1:], rows.lengths[:-1])
    differs = rows.values[ranges(rows.starts[1:], overlaps)] != rows.values[ranges(rows.starts[:-1], overlaps)]
    stops = np.where(differs, ranges(0, overlaps), overlaps.repeat(overlaps))
    shared = Ragged.from_lengths(stops, overlaps).reduce(np.minimum)
    if sharing == "rows":
        shared[shared < np.maximum(rows.lengths[1:], rows.lengths[:-1])] = 0
    return np.concatenate([[0], shared])

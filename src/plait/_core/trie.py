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

        values = rows.flat
        order = _sorted_order(values, starts, lengths)
        starts, lengths = starts[order], lengths[order]
        shared = _shared_with_previous(values, starts, lengths, sharing)
        firsts = ranges(starts + shared, lengths - shared)
        index = np.empty(len(values), np.int64)
        index[firsts] = np.arange(len(firsts))
        # Rows that share are long, so a copy for each row is far less work than arithmetic on all their tokens.
        for row in np.flatnonzero(shared).tolist():
            start, above, count = starts[row], starts[row - 1], shared[row]
            index[start : start + count] = index[above : above + count]

        adds = np.flatnonzero(shared < lengths)
        paths = Ragged.from_lengths(index[ranges(starts[adds], lengths[adds])], lengths[adds])
        return cls(index, firsts, paths, shared[adds])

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


def _shared_with_previous(values: Array, starts: Array, lengths: Array, sharing: Sharing) -> Array:
    """Return how many tokens each of the sorted rows shares with the row before it."""
    may_share = values[starts[1:]] == values[starts[:-1]]
    if sharing == "rows":
        may_share &= lengths[1:] == lengths[:-1]
    shared = np.zeros_like(lengths)
    for row in (np.flatnonzero(may_share) + 1).tolist():
        start, above, overlap = starts[row], starts[row - 1], min(lengths[row], lengths[row - 1])
        differs = values[start : start + overlap] != values[above : above + overlap]
        first = differs.argmax()
        if not differs[first]:
            shared[row] = overlap
        elif sharing == "prefixes":
            shared[row] = first
    return shared

"""How much room rows take in a batch, which is all that the planner knows of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from plait._core.prefixes import Sequences, common_prefixes, trie_order
from plait._core.ragged import Array, ranges


@dataclass(frozen=True)
class Footprint:
    """What each row of a plan adds to one stream of a batch. The arrays have an entry for each such row.

    A padded stream costs the sum of `rows` times the largest `longest`. A packed one costs the sum of `tokens`.

    Attributes:
        rows: The number of sequences. It is 1, except for a group's members or a context's chunks.
        longest, tokens: The length of the longest of those sequences, and their total length.
        multiple: The batch's width is rounded up to a multiple of this.
        width: A fixed width. A packed stream then holds at most so many tokens in each of its `packed_rows`.
        max_rows: The most sequences that a packed stream holds.
        packed_rows: The rows of a packed stream in a batch. They are filled in order, as `row_starts` does.
    """

    rows: Array
    longest: Array
    tokens: Array
    packed: bool = False
    multiple: int | None = None
    width: int | None = None
    max_rows: int | None = None
    packed_rows: int = 1

    def take(self, records: Array | slice) -> Footprint:
        longest = self.longest[records]
        tokens = longest if self.tokens is self.longest else self.tokens[records]
        return replace(self, rows=self.rows[records], longest=longest, tokens=tokens)


@dataclass(frozen=True)
class DistinctFootprint:
    """What each row of a plan costs where padding is free and shared prefixes count once.

    Attributes:
        alone: Its distinct tokens in all streams, in a batch of its own.
        leads: For each stream that shares prefixes, the row's longest sequence. Only these are compared between
            rows, so a batch's cost is an upper bound.
    """

    alone: Array
    leads: Sequence[Sequences]

    def take(self, rows: Array | slice) -> DistinctFootprint:
        return DistinctFootprint(self.alone[rows], [lead.take(rows) for lead in self.leads])

    def sorted_within(self, runs: Array) -> tuple[Array, Array]:
        """Sort each run of rows by the stream with the most tokens. Return the order, and what each row shares.

        A row shares tokens with the one before it in that order, and the first of a run shares none.
        """
        if not self.leads:
            return np.arange(len(self.alone)), np.zeros_like(self.alone)
        largest, *others = sorted(self.leads, key=lambda lead: -int(lead.lengths.sum()))
        order, shared = trie_order(largest, runs)
        followers = ranges(runs[:-1] + 1, np.maximum(np.diff(runs) - 1, 0))
        for lead in others:
            shared[followers] += common_prefixes(lead.take(order[followers - 1]), lead.take(order[followers]))
        return order, shared

    def as_packed(self) -> dict[str, Footprint]:
        """Return the costs as those of one packed stream, which any part of the planner takes."""
        return {"": Footprint(np.ones_like(self.alone), self.alone, self.alone, packed=True)}

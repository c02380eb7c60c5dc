"""How much room rows take in a batch, which is all that the planner knows of them."""

from __future__ import annotations

from dataclasses import dataclass, replace

from plait._core.ragged import Array


@dataclass(frozen=True)
class Footprint:
    """What each row of a plan adds to one stream of a batch. The arrays have an entry for each such row.

    A padded stream costs the sum of `rows` times the largest `longest`. A packed one costs the sum of `tokens`.

    Attributes:
        rows: The number of sequences. It is 1, except for a group's members or a context's chunks.
        longest, tokens: The length of the longest of those sequences, and their total length.
        multiple: The batch's width is rounded up to a multiple of this.
        width: A fixed width. A packed stream then holds at most so many tokens.
        max_rows: The most sequences that a packed stream holds.
    """

    rows: Array
    longest: Array
    tokens: Array
    packed: bool = False
    multiple: int | None = None
    width: int | None = None
    max_rows: int | None = None

    def take(self, records: Array | slice) -> Footprint:
        longest = self.longest[records]
        tokens = longest if self.tokens is self.longest else self.tokens[records]
        return replace(self, rows=self.rows[records], longest=longest, tokens=tokens)

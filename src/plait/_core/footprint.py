"""All that the planner knows of a stream."""

from __future__ import annotations

from dataclasses import dataclass, replace

from plait._core.ragged import Array


@dataclass(frozen=True)
class Footprint:
    """What each record adds to one stream of a batch, as arrays with one entry a record.

    A padded stream costs the sum of `rows` times the largest `longest`, and a packed one the sum of `tokens`.
    That width, or that sum, is rounded up to `multiple`, or replaced by `width`. A packed stream holds at most
    `width` tokens in `max_rows` sequences, where those are set.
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

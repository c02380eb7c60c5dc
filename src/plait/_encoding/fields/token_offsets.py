"""A stream's `offsets` and `word_ids`, which lead from its tokens back to the record's text."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from plait._core.arrays import Arrays
from plait._core.ragged import Array
from plait._encoding.fields.stream_columns import StreamColumns
from plait._encoding.fields.token_rows import joined_windows
from plait._encoding.layouts import Layout
from plait._encoding.text.token_row import TokenRow
from plait._encoding.text.words import slot_tokens

NO_WORD = -1


@dataclass(frozen=True)
class TokenOffsets:
    """A token of one of the `slots` has its characters and its word there. The others have (0, 0) and -1."""

    slots: Collection[str]
    names: StreamColumns

    def encode(self, token_rows: Sequence[TokenRow | None]) -> dict[str, Array]:
        tables = [None if token_row is None else self._table(token_row) for token_row in token_rows]
        fills = {self.names.starts: 0, self.names.ends: 0, self.names.words: NO_WORD}
        return {
            name: joined_windows(token_rows, [None if own is None else own[part] for own in tables], fill, np.int32)
            for part, (name, fill) in enumerate(fills.items())
        }

    def _table(self, token_row: TokenRow) -> Array:
        table = np.zeros((3, len(token_row.ids)), np.int32)
        table[2] = NO_WORD
        for span in token_row.source.rendered.spans:
            if span.name in self.slots:
                tokens = slot_tokens(token_row, span)
                table[:, tokens.places] = tokens.starts, tokens.ends, tokens.words
        return table

    def lay_out(self, columns: Arrays, starts: Array, canvas: Layout) -> dict[str, Array]:
        bounds = [canvas.fill(columns[name], starts, 0) for name in (self.names.starts, self.names.ends)]
        return {"offsets": np.stack(bounds, -1), "word_ids": canvas.fill(columns[self.names.words], starts, NO_WORD)}

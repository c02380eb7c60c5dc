"""A stream's `token_type_ids`, stored in the cheapest form that its tokenizer allows."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, auto

import numpy as np

from plait._core.arrays import Arrays
from plait._core.ragged import Array
from plait._encoding.fields.stream_columns import StreamColumns
from plait._encoding.fields.token_rows import for_each, joined
from plait._encoding.layouts import Layout
from plait._encoding.text.token_row import TokenRow
from plait._encoding.text.tokenizer import Frame


class TypeIds(Enum):
    ZEROS = auto()  # one segment: nothing is stored
    SPLIT = auto()  # zeros, then ones: the place where they change is stored
    EACH_TOKEN = auto()

    @classmethod
    def for_frames(cls, frames: Sequence[Frame]) -> TypeIds:
        if not all(frame.has_plain_types for frame in frames):
            return cls.EACH_TOKEN
        if any(len(frame.ids) > 2 for frame in frames):
            return cls.SPLIT
        return cls.ZEROS

    def encode(self, token_rows: Sequence[TokenRow | None], names: StreamColumns) -> dict[str, Array]:
        if self is TypeIds.EACH_TOKEN:
            return {names.types: joined(token_rows, TokenRow.edited_types, np.uint8)}
        if self is TypeIds.SPLIT:
            return {names.split: for_each(token_rows, _start_of_second_segment)}
        return {}

    def lay_out(self, columns: Arrays, names: StreamColumns, stored: Array, starts: Array, canvas: Layout) -> Array:
        if self is TypeIds.EACH_TOKEN:
            return canvas.fill(columns[names.types], starts, 0)
        if self is TypeIds.SPLIT:  # a shifted row is laid out a token shorter than it is stored
            return canvas.ones_from(np.minimum(columns[names.split].take(stored), canvas.lengths))
        return canvas.ones_from(None)


def _start_of_second_segment(token_row: TokenRow) -> int:
    return token_row.moved(token_row.bases[1]) if len(token_row.bases) > 1 else len(token_row)

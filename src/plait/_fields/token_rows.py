"""Rows of tokens as columns, and as a sibling field sees them. A faulty row is None, and is stored empty."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from plait._core.hashing import row_keys
from plait._core.ragged import Array, Ragged
from plait._fields.node import Sibling, ragged_columns
from plait._fields.stream_columns import StreamColumns, cuts_table
from plait._text.token_row import NO_IDS, TokenRow


def token_columns(token_rows: Sequence[TokenRow | None], names: StreamColumns, dtype: Any) -> dict[str, Array]:
    """The ids, their keys and their cuts."""
    ids = Ragged.from_lengths(joined(token_rows, TokenRow.edited_ids, np.uint32), for_each(token_rows, len))
    cuts = [
        (token_row.moved(at), count, lost)
        for token_row in token_rows
        if token_row is not None
        for at, count, lost in sorted(token_row.cuts, key=lambda cut: cut[0])
    ]
    cut_counts = for_each(token_rows, lambda token_row: len(token_row.cuts))
    return {
        names.key: row_keys(ids),
        **ragged_columns(names.ids, Ragged(ids.values.astype(dtype), ids.offsets)),
        **ragged_columns(names.cuts, Ragged.from_lengths(cuts_table(cuts), cut_counts)),
    }


def for_each(token_rows: Sequence[TokenRow | None], measure: Callable[[TokenRow], int]) -> Array:
    return np.array([0 if token_row is None else measure(token_row) for token_row in token_rows], np.int32)


def joined(token_rows: Sequence[TokenRow | None], values: Callable[[TokenRow], Array], dtype: Any) -> Array:
    return np.concatenate([np.zeros(0, dtype), *(values(each) for each in token_rows if each is not None)])


def as_sibling(token_rows: list[TokenRow | None], shift: int) -> Sibling:
    def ids(row: int) -> Array:
        token_row = token_rows[row]
        return NO_IDS if token_row is None else token_row.edited_ids()

    def locate(row: int, slot: str | None, start: int, end: int) -> tuple[int, int] | None:
        token_row = token_rows[row]
        span = (
            None
            if token_row is None
            else next((span for span in token_row.source.rendered.spans if span.name == slot), None)
        )
        if token_row is None or span is None:
            return None
        if not 0 <= start < end <= span.end - span.start:
            raise IndexError(f"the {span.end - span.start} characters of {slot!r}")
        first, stop = token_row.touching(span.segment, span.start + start, span.start + end)
        if first >= stop:
            raise IndexError(f"any token of {slot!r}")
        moved = token_row.moved(first), token_row.moved(first) + stop - first
        return moved if token_row.survives(first, stop) and moved[1] <= len(token_row) - shift else None

    return Sibling(ids, locate)

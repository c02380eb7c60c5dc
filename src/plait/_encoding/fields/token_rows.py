"""Rows of tokens as columns, and as a sibling field sees them. A faulty row is None, and is stored empty."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from plait._core.arrays import ragged_arrays
from plait._core.hashing import row_keys
from plait._core.ragged import Array, Ragged
from plait._encoding.fields.node import Sibling
from plait._encoding.fields.stream_columns import StreamColumns, cuts_table
from plait._encoding.text.rendered import Span
from plait._encoding.text.token_row import NO_IDS, TokenRow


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
        **ragged_arrays(names.ids, Ragged(ids.values.astype(dtype), ids.offsets)),
        **ragged_arrays(names.cuts, Ragged.from_lengths(cuts_table(cuts), cut_counts)),
    }


def for_each(token_rows: Sequence[TokenRow | None], measure: Callable[[TokenRow], int]) -> Array:
    return np.array([0 if token_row is None else measure(token_row) for token_row in token_rows], np.int32)


def joined(token_rows: Sequence[TokenRow | None], values: Callable[[TokenRow], Array], dtype: Any) -> Array:
    return np.concatenate([np.zeros(0, dtype), *(values(each) for each in token_rows if each is not None)])


def windows_of(token_row: TokenRow | None) -> Sequence[TokenRow | None]:
    """The rows that are stored for it."""
    return token_row.windows if token_row is not None and token_row.windows else [token_row]


def joined_windows(
    token_rows: Sequence[TokenRow | None], values: Sequence[Array | None], fill: int, dtype: Any, *, once: bool = False
) -> Array:
    """From a value for each token of the whole rows, those of the stored rows. With `once`, one window has each."""
    pieces = [np.zeros(0, dtype)]
    for token_row, own in zip(token_rows, values, strict=True):
        for window in windows_of(token_row):
            if window is not None and own is not None:
                pieces.append(window.edited(own, fill))
                for places in window.not_owned() if once else ():
                    pieces[-1][places] = fill
    return np.concatenate(pieces)


def span_of(token_row: TokenRow | None, slot: str | None) -> Span | None:
    spans = () if token_row is None else token_row.source.rendered.spans
    return next((span for span in spans if span.name == slot), None)


def as_sibling(token_rows: list[TokenRow | None], shift: int) -> Sibling:
    def ids(row: int) -> Array:
        token_row = token_rows[row]
        return NO_IDS if token_row is None else token_row.edited_ids()

    def locate(row: int, slot: str | None, start: int, end: int) -> list[tuple[int, int, int]]:
        token_row, span = token_rows[row], span_of(token_rows[row], slot)
        if token_row is None or span is None:
            return []
        if not 0 <= start < end <= span.end - span.start:
            raise IndexError(f"the {span.end - span.start} characters of {slot!r}")
        text = token_row.source.rendered.segments[span.segment][span.start + start : span.start + end]
        if not text.isspace():  # white space at an edge may belong to a neighbour's token
            start, end = end - len(text.lstrip()), start + len(text.rstrip())
        first, stop = token_row.touching(span.segment, span.start + start, span.start + end)
        if first >= stop:
            raise IndexError(f"any token of {slot!r}")
        windows = token_row.windows or [token_row]
        numbers = _near(windows, first) if span.slot.cut == "window" else range(len(windows))
        found = [(n, windows[n].moved(first)) for n in numbers if windows[n].survives(first, stop)]
        return [(n, at, at + stop - first) for n, at in found if at + stop - first <= len(windows[n]) - shift]

    return Sibling(ids, locate, [len(windows_of(token_row)) for token_row in token_rows], token_rows)


def _near(windows: Sequence[TokenRow], position: int) -> range:
    """The windows that hold a position, which are neighbours of the one that owns it."""
    start = bisect_right(windows, position, key=lambda window: window.owned[0] if window.owned else 0) - 1
    stop = start + 1
    while start and windows[start - 1].survives(position, position + 1):
        start -= 1
    while stop < len(windows) and windows[stop].survives(position, position + 1):
        stop += 1
    return range(start, stop)

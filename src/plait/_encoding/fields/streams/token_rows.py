"""From rows of tokens to stored arrays, and to what another field sees of them. A faulty row is None: it is empty."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from plait._core.arrays import ragged_arrays
from plait._core.hashing import row_keys
from plait._core.ragged import Array, Ragged
from plait._encoding.fields.node import EncodedStream
from plait._encoding.fields.streams.names import StreamArrayNames, cuts_table
from plait._encoding.text.rendered import Span
from plait._encoding.text.token_row import NO_IDS, TokenRow


def token_arrays(token_rows: Sequence[TokenRow | None], names: StreamArrayNames, dtype: Any) -> dict[str, Array]:
    """Return the arrays that every stream stores: the ids, a hash of each row, and the cuts."""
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
    """Return the rows that are stored for a row: its windows, or else itself."""
    return token_row.windows if token_row is not None and token_row.windows else [token_row]


def all_windows(token_rows: Sequence[TokenRow | None]) -> list[TokenRow | None]:
    return [window for token_row in token_rows for window in windows_of(token_row)]


def joined_windows(
    token_rows: Sequence[TokenRow | None], values: Sequence[Array | None], fill: int, dtype: Any, *, once: bool = False
) -> Array:
    """Cut a value for each token of the uncut rows as their ids are cut, and join the results.

    With `once`, a token that several windows hold has its value in only one of them, and `fill` in the others.
    """
    pieces = [np.zeros(0, dtype)]
    for token_row, own in zip(token_rows, values, strict=True):
        for window in windows_of(token_row):
            if window is None or own is None:
                continue
            pieces.append(window.edited(own, fill))
            if once:
                for positions in window.not_owned():
                    pieces[-1][positions] = fill
    return np.concatenate(pieces)


def span_of(token_row: TokenRow | None, slot: str | None) -> Span | None:
    spans = () if token_row is None else token_row.tokenized.rendered.spans
    return next((span for span in spans if span.name == slot), None)


def as_encoded_stream(token_rows: list[TokenRow | None], shift: int) -> EncodedStream:
    def ids(item: int) -> Array:
        token_row = token_rows[item]
        return NO_IDS if token_row is None else token_row.edited_ids()

    def locate(item: int, slot: str | None, start: int, end: int) -> list[tuple[int, int, int]]:
        token_row, span = token_rows[item], span_of(token_rows[item], slot)
        if token_row is None or span is None:
            return []
        if not 0 <= start < end <= span.end - span.start:
            raise IndexError(f"the {span.end - span.start} characters of {slot!r}")
        text = token_row.tokenized.rendered.segments[span.segment][span.start + start : span.start + end]
        if not text.isspace():  # white space at an edge may belong to a neighbour's token
            start, end = end - len(text.lstrip()), start + len(text.rstrip())
        first, stop = token_row.touching(span.segment, span.start + start, span.start + end)
        if first >= stop:
            raise IndexError(f"any token of {slot!r}")
        windows = token_row.windows or [token_row]
        numbers = _windows_holding(windows, first) if span.slot.cut == "window" else range(len(windows))
        found = [(n, windows[n].moved(first)) for n in numbers if windows[n].survives(first, stop)]
        return [(n, at, at + stop - first) for n, at in found if at + stop - first <= len(windows[n]) - shift]

    return EncodedStream(ids, locate, [len(windows_of(token_row)) for token_row in token_rows], token_rows)


def _windows_holding(windows: Sequence[TokenRow], position: int) -> range:
    """Return the numbers of the windows that hold a position. They are neighbours of the one that owns it."""
    start = bisect_right(windows, position, key=lambda window: window.owned[0] if window.owned else 0) - 1
    stop = start + 1
    while start and windows[start - 1].survives(position, position + 1):
        start -= 1
    while stop < len(windows) and windows[stop].survives(position, position + 1):
        stop += 1
    return range(start, stop)

"""Finished lines as columns, and as a sibling field sees them. A faulty row has no line, and is stored empty."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from plait._core.hashing import row_keys
from plait._core.ragged import Array, Ragged, offsets_of
from plait._fields.node import Sibling
from plait._fields.stream import cuts_column
from plait._text.line import NO_IDS, Line


def line_columns(lines: list[Line | None], dtype: Any, *, kinds: bool, types: str | None) -> dict[str, Array]:
    """`types` is "tokens" to store a type id for each token, or "split" for just the place where they turn to 1."""
    present = [line for line in lines if line is not None]

    def each(measure: Callable[[Line], int]) -> Array:
        return np.array([0 if line is None else measure(line) for line in lines], np.int32)

    def joined(values: Callable[[Line], Array], dtype: Any) -> Array:
        return np.concatenate([np.zeros(0, dtype), *map(values, present)])

    ids = Ragged.from_lengths(joined(Line.edited_ids, np.uint32), each(len))
    cuts = [(line.moved(at), *rest) for line in present for at, *rest in sorted(line.cuts, key=lambda cut: cut[0])]
    columns = {
        "key": row_keys(ids),
        "ids": ids.values.astype(dtype),
        "ids.offsets": ids.offsets,
        "cuts": cuts_column(cuts),
        "cuts.offsets": offsets_of(each(lambda line: len(line.cuts))),
    }
    if kinds:
        columns["kinds"] = joined(Line.edited_kinds, np.uint8)
    if types == "tokens":
        columns["types"] = joined(Line.edited_types, np.uint8)
    elif types == "split":
        columns["split"] = each(lambda line: line.moved(line.bases[1]) if len(line.bases) > 1 else len(line))
    return columns


def as_sibling(lines: list[Line | None], shift: int) -> Sibling:
    def ids(row: int) -> Array:
        line = lines[row]
        return NO_IDS if line is None else line.edited_ids()

    def locate(row: int, slot: str | None, start: int, end: int) -> tuple[int, int] | None:
        line = lines[row]
        span = None if line is None else next((span for span in line.source.draft.spans if span.name == slot), None)
        if line is None or span is None:
            return None
        if not 0 <= start < end <= span.end - span.start:
            raise IndexError(f"the {span.end - span.start} characters of {slot!r}")
        first, stop = line.touching(span.segment, span.start + start, span.start + end)
        if first >= stop:
            raise IndexError(f"any token of {slot!r}")
        moved = line.moved(first), line.moved(first) + stop - first
        return moved if line.survives(first, stop) and moved[1] <= len(line) - shift else None

    return Sibling(ids, locate)

"""A stream from the user's own token ids."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from itertools import chain
from typing import Any, Literal

import numpy as np

from plait._core.arguments import require_count, require_one_of, suggests_options
from plait._core.arrays import Arrays, ragged_arrays
from plait._core.errors import Fault, SpecError, TooLong, show
from plait._core.hashing import row_keys
from plait._core.padding import IGNORED
from plait._core.ragged import Array, Ragged, offsets_of, ranges
from plait._core.trie import Sharing
from plait._encoding.fields.node import BatchContext, EncodeState, FieldColumns, FieldPath, RowKeys, Sibling
from plait._encoding.fields.numbers import converter, exact_array
from plait._encoding.fields.rows import Rows
from plait._encoding.fields.stream import Stream, StreamNode
from plait._encoding.fields.stream_columns import cuts_table
from plait._encoding.fields.value import Value
from plait._encoding.layouts import Layout
from plait._encoding.text.cutting import lost_range

_LABELS = ("labels", "shift_labels")


@suggests_options
@dataclass(frozen=True)
class Tokens(Stream):
    """The list of ids in `column`. If `input_ids` come with an `attention_mask`, they lose their padding.

    Args:
        pad_id: The id that fills a short row.
        cut: Where a row over `max_length` loses tokens.
        aligned: More keys of the stream, each from a column with one entry a token: an int64 column's name, or a
            `Value` for another dtype. They follow the cut and are padded with 0, or with -100 if named "labels".
    """

    column: str = "input_ids"
    _: KW_ONLY
    pad_id: int = 0
    cut: Literal["end", "start", "middle", "never"] = "end"
    aligned: Mapping[str, str | Value] = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "aligned", dict(self.aligned))
        require_count("pad_id", self.pad_id, least=0)
        require_one_of("cut", self.cut, ("end", "start", "middle", "never"))

    def _compile(self, where: FieldPath) -> TokensNode:
        return TokensNode(self, where)

    def _as_stored(self) -> Stream:
        stored = super()._as_stored()
        vars(stored).update(pad_id=0)
        return stored


class TokensNode(StreamNode):
    def __init__(self, field: Tokens, where: FieldPath) -> None:
        super().__init__(where)
        self.field, self.layout, self.limit, self.pad_id = field, field._layout(), field._limit(), field.pad_id
        self.aligned = {key: Value(v, "int64") if isinstance(v, str) else v for key, v in field.aligned.items()}
        if taken := self.aligned.keys() & self._structure_keys():
            raise SpecError(f"{self.name!r} makes {show(sorted(taken))} itself. Leave that out of aligned=.")
        self.inputs = (*self._structure_keys(), *self.aligned)
        self.reads = {field.column: False} | {v.column: v.optional or where.inference for v in self.aligned.values()}
        mask = field.column.replace("input_ids", "attention_mask")
        self.also_reads = () if mask in self.reads else (mask,)
        self.token_columns = (self.names.ids, *map(self.names.aligned, range(len(self.aligned))))
        labels = (self.names.aligned(number) for number, key in enumerate(self.aligned) if key in _LABELS)
        self._labels_column = next(labels, None)

    def stored_rows(self, columns: Arrays, rows: Array) -> Array:
        return rows

    def encode(self, rows: Rows, state: EncodeState) -> FieldColumns:
        whole = given = _read_ids(rows, self.field.column)
        padding, lengths = _real_tokens(rows, given.lengths, *self.also_reads)
        real: Array | slice = slice(None)
        if lengths.sum() < len(given.values):
            real = ranges(given.starts + padding, lengths)
            whole = Ragged.from_lengths(given.values[real], lengths)
        over = lengths > self.limit if self.limit else np.zeros(len(rows), np.bool_)
        lost = {row: self._lost(rows, row, int(lengths[row])) for row in over.nonzero()[0].tolist()}
        ids, kept = whole, slice(None)
        if lost:
            starts, stops = np.array(list(lost.values())).T
            kept = np.delete(np.arange(len(whole.values)), ranges(whole.starts[over] + starts, stops - starts))  # type: ignore[assignment]
            ids = Ragged.from_lengths(whole.values[kept], np.minimum(lengths, self.limit or 0))
        cuts = cuts_table([(start, stop - start, whole[row][start:stop]) for row, (start, stop) in lost.items()])
        columns = {
            self.names.key: row_keys(ids),
            **ragged_arrays(self.names.ids, ids),
            **ragged_arrays(self.names.cuts, Ragged(cuts, offsets_of(over))),
        }
        for number, (key, value) in enumerate(self.aligned.items()):
            entries = self._read_aligned(rows, key, value, given.lengths.tolist())[real]
            columns[self.names.aligned(number)] = entries[kept]
            if lost and key in _LABELS and not self.where.inference:
                _require_a_label(rows, value.column, Ragged(entries, whole.offsets), Ragged(entries[kept], ids.offsets))

        def locate(row: int, slot: str | None, start: int, end: int) -> list[tuple[int, int, int]]:
            start, end = start - int(padding[row]), end - int(padding[row])
            if not 0 <= start < end <= lengths[row]:
                raise IndexError(f"its {lengths[row]} tokens")
            first, stop = lost.get(row, (0, 0))
            if start < stop and first < end:
                return []
            moved = 0 if end <= first else stop - first
            return [(0, start - moved, end - moved)]

        state.siblings[self.path] = Sibling(ids.__getitem__, locate, [1] * len(rows))
        return FieldColumns(columns, RowKeys(columns[self.names.key], over))

    def _lost(self, rows: Rows, row: int, length: int) -> tuple[int, int]:
        if self.field.too_long == "skip":
            rows.fail(row, TooLong.of(self.field.column, self.limit or length))
        elif self.field.cut == "never":
            problem = f"it has {length} tokens, and the limit is {self.limit}"
            rows.fail(row, Fault("too long", self.field.column, problem, "Raise max_length, or allow a cut"))
        return lost_range(length, self.limit or length, self.field.cut)

    def _read_aligned(self, rows: Rows, key: str, value: Value, lengths: list[int]) -> Array:
        lists, fill = rows.column(value.column), _padding_of(key)

        def refuse(row: int, reason: str, problem: str) -> list[int]:
            rows.fail(row, Fault(reason, value.column, problem, "Give it one number for each token"))
            return [fill] * lengths[row]

        for row, (entries, length) in enumerate(zip(lists, lengths, strict=True)):
            entries = lists[row] = entries.tolist() if hasattr(entries, "tolist") else entries
            if entries is None:
                if not self.reads[value.column]:
                    rows.fail_missing(row, value.column)
                lists[row] = [fill] * length
            elif not isinstance(entries, list | tuple) or len(entries) != length:
                lists[row] = refuse(row, "unequal lists", f"{show(entries)} does not line up with the {length} tokens")
        flat = exact_array(list(chain.from_iterable(lists)), value.dtype)
        if flat is not None and flat.ndim == 1:
            return flat
        convert = converter(value.dtype)
        for row, entries in enumerate(lists):
            try:
                lists[row] = list(map(convert, entries))
            except ValueError as error:
                lists[row] = refuse(row, "wrong number", f"each entry must be {error}, unlike one in {show(entries)}")
        return np.array(list(chain.from_iterable(lists)), value.dtype)

    def _lay_out_rest(
        self, stored: Array, starts: Array, canvas: Layout, batch: BatchContext, out: dict[str, Any]
    ) -> None:
        for number, (key, value) in enumerate(self.aligned.items()):
            values = canvas.fill(batch.columns[self.names.aligned(number)], starts, _padding_of(key), value.dtype)
            out[self.name][key] = self._as_labels(values, canvas, batch) if key == "labels" else values

    @property
    def sharing(self) -> Sharing:
        return "prefixes" if self._labels_column else "rows"

    def label_finder(self, columns: Arrays) -> Callable[[Array], Array] | None:
        name = self._labels_column
        return (lambda places: columns[name].take(places) != IGNORED) if name else None

    def are_blank(self, columns: Arrays, stored: Array) -> Array:
        return self.spans(columns, stored)[1] == 0


def _padding_of(key: str) -> int:
    return IGNORED if key in _LABELS else 0


def _real_tokens(rows: Rows, lengths: Array, mask_column: str | None = None) -> tuple[Array, Array]:
    """For each row, how much padding stands before its real tokens, and how many those are."""
    padding, counts = np.zeros_like(lengths), lengths.copy()
    for row, mask in enumerate(rows.column(mask_column, inherit=False) if mask_column else ()):
        mask = mask.tolist() if hasattr(mask, "tolist") else mask
        if not isinstance(mask, list | tuple) or (ones := mask.count(1)) == len(mask) == lengths[row]:
            continue
        first = mask.index(1) if ones else 0
        if ones + mask.count(0) == len(mask) == lengths[row] and 0 not in mask[first : first + ones]:
            padding[row], counts[row] = first, ones
        else:
            problem = f"it must mark one run of the {lengths[row]} tokens with 1 and the rest with 0: {show(mask)}"
            cure = "Split or mend the row with map=, or leave the mask out with Source(drop=)"
            rows.fail(row, Fault("wrong mask", mask_column, problem, cure))
    return padding, counts


def _require_a_label(rows: Rows, column: str, whole: Ragged, cut: Ragged) -> None:
    had, has = (Ragged(labels.values != IGNORED, labels.offsets).reduce(np.logical_or) for labels in (whole, cut))
    for row in (had & ~has).nonzero()[0].tolist():
        cure = "Raise max_length, cut elsewhere with cut=, or pass too_long='skip'"
        rows.fail(row, Fault("too long", column, "the cut takes all its labels", cure))


def _read_ids(rows: Rows, column: str) -> Ragged:
    lists = rows.column(column)
    try:
        return Ragged.from_lists(lists)
    except (TypeError, OverflowError):
        pass  # arrays, tuples or a fault: go row by row
    for row, ids in enumerate(lists):
        lists[row] = ids.tolist() if hasattr(ids, "tolist") else list(ids) if isinstance(ids, tuple) else ids
        try:
            Ragged.from_lists([lists[row]])
        except (TypeError, OverflowError):
            lists[row] = []
            if ids is None:
                rows.fail_missing(row, column)
            else:
                problem = f"it must be a list of token ids, not {show(ids)}"
                rows.fail(
                    row, Fault("wrong type", column, problem, "Give whole numbers from 0 up, or use Text for text")
                )
    return Ragged.from_lists(lists)

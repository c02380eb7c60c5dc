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
from plait._encoding.fields.items import Items
from plait._encoding.fields.labels.value import Value
from plait._encoding.fields.node import (
    BatchContext,
    ContentKeys,
    EncodedStream,
    EncodeState,
    FieldArrays,
    Placement,
    as_stored,
    compile_field,
)
from plait._encoding.fields.reading import as_python, converter, exact_array
from plait._encoding.fields.streams.names import cuts_table
from plait._encoding.fields.streams.stream import (
    Stream,
    StreamNode,
    ignore_false_targets,
    layout_settings_of,
    without_layout,
)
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


@as_stored.register
def _as_stored(field: Tokens) -> Stream:
    stored = without_layout(field)
    vars(stored).update(pad_id=0)
    return stored


@compile_field.register(Tokens)
class TokensNode(StreamNode):
    """Stores each item's ids as a row of its own, without looking for repeats."""

    field: Tokens

    def __init__(self, field: Tokens, where: Placement) -> None:
        super().__init__(field, where)
        self.layout, self.pad_id = layout_settings_of(field), field.pad_id
        self.aligned = {key: Value(v, "int64") if isinstance(v, str) else v for key, v in field.aligned.items()}
        if taken := self.aligned.keys() & self.layout_keys():
            raise SpecError(f"{self.name!r} makes {show(sorted(taken))} itself. Leave that out of aligned=.")
        self.inputs = (*self.layout_keys(), *self.aligned)
        self.reads = {field.column: False} | {v.column: v.optional or where.inference for v in self.aligned.values()}
        mask = field.column.replace("input_ids", "attention_mask")
        self.also_reads = () if mask in self.reads else (mask,)
        self.token_arrays = (self.names.ids, *map(self.names.aligned, range(len(self.aligned))))
        labels = (self.names.aligned(number) for number, key in enumerate(self.aligned) if key in _LABELS)
        self._labels_array = next(labels, None)

    def stored_rows(self, arrays: Arrays, rows: Array) -> Array:
        return rows

    def encode(self, items: Items, state: EncodeState) -> FieldArrays:
        whole = given = _read_ids(items, self.field.column)  # `given` may have padding, and `whole` has none
        padding, lengths = _real_tokens(items, given.lengths, *self.also_reads)
        real: Array | slice = slice(None)
        if lengths.sum() < len(given.values):
            real = ranges(given.starts + padding, lengths)
            whole = Ragged.from_lengths(given.values[real], lengths)
        over = lengths > self.limit if self.limit else np.zeros(len(items), np.bool_)
        lost = {item: self._lost(items, item, int(lengths[item])) for item in over.nonzero()[0].tolist()}
        ids, kept = whole, slice(None)
        if lost:
            starts, stops = np.array(list(lost.values())).T
            kept = np.delete(np.arange(len(whole.values)), ranges(whole.starts[over] + starts, stops - starts))  # type: ignore[assignment]
            ids = Ragged.from_lengths(whole.values[kept], np.minimum(lengths, self.limit or 0))
        cuts = cuts_table([(start, stop - start, whole[item][start:stop]) for item, (start, stop) in lost.items()])
        arrays = {
            self.names.key: row_keys(ids),
            **ragged_arrays(self.names.ids, ids),
            **ragged_arrays(self.names.cuts, Ragged(cuts, offsets_of(over))),
        }
        for number, (key, value) in enumerate(self.aligned.items()):
            entries = self._read_aligned(items, key, value, given.lengths.tolist())[real]
            arrays[self.names.aligned(number)] = entries[kept]
            if lost and key in _LABELS and not self.where.inference:
                _require_a_label(
                    items, value.column, Ragged(entries, whole.offsets), Ragged(entries[kept], ids.offsets)
                )

        def locate(item: int, slot: str | None, start: int, end: int) -> list[tuple[int, int, int]]:
            start, end = start - int(padding[item]), end - int(padding[item])
            if not 0 <= start < end <= lengths[item]:
                raise IndexError(f"its {lengths[item]} tokens")
            first, stop = lost.get(item, (0, 0))
            if start < stop and first < end:
                return []
            moved = 0 if end <= first else stop - first
            return [(0, start - moved, end - moved)]

        state.streams[self.path] = EncodedStream(ids.__getitem__, locate, [1] * len(items))
        return FieldArrays(arrays, ContentKeys(arrays[self.names.key], over))

    def _lost(self, items: Items, item: int, length: int) -> tuple[int, int]:
        """Return the range of tokens that an over-long item loses, and report it if it may lose none."""
        if self.field.too_long == "skip":
            items.fail(item, TooLong.of(self.field.column, self.limit or length))
        elif self.field.cut == "never":
            problem = f"it has {length} tokens, and the limit is {self.limit}"
            items.fail(item, Fault("too long", self.field.column, problem, "Raise max_length, or allow a cut"))
        return lost_range(length, self.limit or length, self.field.cut)

    def _read_aligned(self, items: Items, key: str, value: Value, lengths: list[int]) -> Array:
        lists, fill = items.column(value.column), _padding_of(key)

        def refuse(item: int, reason: str, problem: str) -> list[int]:
            items.fail(item, Fault(reason, value.column, problem, "Give it one number for each token"))
            return [fill] * lengths[item]

        for item, (entries, length) in enumerate(zip(lists, lengths, strict=True)):
            entries = lists[item] = as_python(entries)
            if entries is None:
                if not self.reads[value.column]:
                    items.fail_missing(item, value.column)
                lists[item] = [fill] * length
            elif not isinstance(entries, list | tuple) or len(entries) != length:
                lists[item] = refuse(
                    item, "unequal lists", f"{show(entries)} does not line up with the {length} tokens"
                )
        flat = exact_array(list(chain.from_iterable(lists)), value.dtype)
        if flat is not None and flat.ndim == 1:
            return flat
        convert = converter(value.dtype)
        for item, entries in enumerate(lists):
            try:
                lists[item] = list(map(convert, entries))
            except ValueError as error:
                lists[item] = refuse(item, "wrong number", f"each entry must be {error}, unlike one in {show(entries)}")
        return np.array(list(chain.from_iterable(lists)), value.dtype)

    def lay_out(self, rows: Array, batch: BatchContext, out: dict[str, Any]) -> None:
        _, starts, layout = self.lay_out_ids(rows, batch, out)
        for number, (key, value) in enumerate(self.aligned.items()):
            values = layout.fill(batch.arrays[self.names.aligned(number)], starts, _padding_of(key), value.dtype)
            if key in _LABELS:
                ignore_false_targets(values, layout, filler=batch.filler, shifted=key == "shift_labels")
            out[self.name][key] = values

    @property
    def sharing(self) -> Sharing:
        return "prefixes" if self._labels_array else "rows"

    def label_finder(self, arrays: Arrays) -> Callable[[Array], Array] | None:
        name = self._labels_array
        return (lambda indices: arrays[name].take(indices) != IGNORED) if name else None

    def are_blank(self, arrays: Arrays, stored: Array) -> Array:
        return self.starts_and_lengths(arrays, stored)[1] == 0


def _padding_of(key: str) -> int:
    return IGNORED if key in _LABELS else 0


def _real_tokens(items: Items, lengths: Array, mask_column: str | None = None) -> tuple[Array, Array]:
    """Return how much padding stands before each item's real tokens, and how many those are."""
    padding, counts = np.zeros_like(lengths), lengths.copy()
    for item, mask in enumerate(items.column(mask_column, inherit=False) if mask_column else ()):
        mask = as_python(mask)
        if not isinstance(mask, list | tuple) or (ones := mask.count(1)) == len(mask) == lengths[item]:
            continue
        first = mask.index(1) if ones else 0
        if ones + mask.count(0) == len(mask) == lengths[item] and 0 not in mask[first : first + ones]:
            padding[item], counts[item] = first, ones
        else:
            problem = f"it must mark one run of the {lengths[item]} tokens with 1 and the rest with 0: {show(mask)}"
            cure = "Split or mend the row with map=, or leave the mask out with Source(drop=)"
            items.fail(item, Fault("wrong mask", mask_column, problem, cure))
    return padding, counts


def _require_a_label(items: Items, column: str, whole: Ragged, cut: Ragged) -> None:
    had, has = (Ragged(labels.values != IGNORED, labels.offsets).reduce(np.logical_or) for labels in (whole, cut))
    for item in (had & ~has).nonzero()[0].tolist():
        cure = "Raise max_length, cut elsewhere with cut=, or pass too_long='skip'"
        items.fail(item, Fault("too long", column, "the cut takes all its labels", cure))


def _read_ids(items: Items, column: str) -> Ragged:
    lists = items.column(column)
    try:
        return Ragged.from_lists(lists)
    except (TypeError, OverflowError):
        pass  # arrays, tuples or a fault: go row by row
    for item, ids in enumerate(lists):
        lists[item] = list(ids) if isinstance(ids, tuple) else as_python(ids)
        try:
            Ragged.from_lists([lists[item]])
        except (TypeError, OverflowError):
            lists[item] = []
            if ids is None:
                items.fail_missing(item, column)
            else:
                problem = f"it must be a list of token ids, not {show(ids)}"
                items.fail(
                    item, Fault("wrong type", column, problem, "Give whole numbers from 0 up, or use Text for text")
                )
    return Ragged.from_lists(lists)

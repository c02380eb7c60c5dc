"""A stream from the user's own token ids. `token_columns` reads its columns."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from plait._core.arguments import require_count, require_one_of, suggests_options
from plait._core.arrays import Arrays, ragged_arrays, ragged_in
from plait._core.errors import Fault, SpecError, TooLong, show
from plait._core.hashing import row_keys
from plait._core.padding import IGNORED
from plait._core.ragged import Array, Ragged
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
from plait._encoding.fields.streams.features import Labels
from plait._encoding.fields.streams.stream import (
    Stream,
    StreamNode,
    ignore_false_targets,
    layout_settings_of,
    without_layout,
)
from plait._encoding.fields.streams.token_columns import (
    read_aligned,
    read_ids,
    read_loss_mask,
    read_values,
    real_tokens,
)
from plait._encoding.fields.streams.token_selection import TokenSelection
from plait._encoding.text.cutting import lost_range
from plait._encoding.text.rendered import Kind

_LABELS = ("labels", "shift_labels")


@suggests_options
@dataclass(frozen=True)
class Tokens(Stream):
    """The list of ids in `column`. If `input_ids` come with an `attention_mask`, they lose their padding.

    Args:
        pad_id: The id that fills a short row.
        cut: Where a row over `max_length` loses tokens.
        aligned: More inputs of the model, each from a column with one entry a token: an int64 column's name, or a
            `Value` for another dtype or, with `size`, for vectors. They follow the cut and are padded with 0, or with
            -100 if named "labels".
        supervise: A column with 1 for each token to learn and 0 for the others, from which the stream makes `labels`.
            In inference a row ends before the last run of those tokens.
        values: What a loss needs beside those labels, in their shape: each a float32 column's name, or a `Value`. The
            column has one number for the record, or an entry for each token, or for each token to learn.
    """

    column: str = "input_ids"
    _: KW_ONLY
    pad_id: int = 0
    cut: Literal["end", "start", "middle", "never"] = "end"
    aligned: Mapping[str, str | Value] = field(default_factory=dict)
    supervise: str | None = None
    values: Mapping[str, str | Value] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "aligned", _checked_columns("aligned", self.aligned))
        object.__setattr__(self, "values", _checked_columns("values", self.values or {}) or None)
        require_count("pad_id", self.pad_id, least=0)
        require_one_of("cut", self.cut, ("end", "start", "middle", "never"))
        if not isinstance(self.supervise, str | None):
            raise SpecError(f"supervise names the column with the mask, as in 'loss_mask', not {show(self.supervise)}.")
        if self.values and not self.supervise:
            raise SpecError("values lie beside the labels that supervise= makes. Pass that too, or use aligned=.")


def _checked_columns(option: str, columns: Mapping[str, str | Value]) -> dict[str, str | Value]:
    if isinstance(columns, str) or not all(isinstance(value, str | Value) for value in dict(columns).values()):
        raise SpecError(f"{option} must map names to columns or to Values, not {show(columns)}.")
    for key, value in dict(columns).items():
        if isinstance(value, Value) and (value.classes or value.find_classes):
            raise SpecError(
                f"{option}= takes numbers, so {key!r} can have no classes, multi_label or find_classes. Number the "
                "classes with map=, or tag the words of a Text with Tags."
            )
    return dict(columns)


@as_stored.register
def _as_stored(field: Tokens) -> Stream:
    stored = without_layout(field)
    vars(stored).update(pad_id=0)
    return stored


@compile_field.register(Tokens)
class TokensNode(StreamNode):
    """Stores each item's ids as a row of its own, without looking for repeats.

    Each of `aligned` and `values` is stored with an entry for each token, and `supervise` as the tokens' kinds.
    """

    field: Tokens

    def __init__(self, field: Tokens, where: Placement) -> None:
        super().__init__(field, where)
        self.is_prompt = bool(field.supervise) and where.inference and not where.in_group
        self.layout, self.pad_id = layout_settings_of(_for_prompts(field) if self.is_prompt else field), field.pad_id
        self._aligned = _as_values(field.aligned, "int64", where)
        self._values = _as_values(field.values or {}, "float32", where)
        made = [*self.layout_keys(), *(_LABELS if field.supervise else ())]
        if taken := self._aligned.keys() & made:
            raise SpecError(f"{self.name!r} makes {show(sorted(taken))} itself. Leave that out of aligned=.")
        if taken := self._values.keys() & {*made, *self._aligned, "attention_mask"}:
            raise SpecError(f"{self.name!r} has {show(sorted(taken))} already. Give it another name in values=.")

        self.reads = {field.column: False} | {value.column: value.optional for value in self._aligned.values()}
        mask = field.column.replace("input_ids", "attention_mask")
        self.also_reads = () if mask in self.reads else (mask,)
        self._labels = None
        if field.supervise:
            optional = {value.column: value.optional for value in self._values.values()}
            self.reads = optional | {field.supervise: where.inference} | dict(self.reads)
            self._labels = Labels(self.names, shift=0, learns_all=False, has_kinds=True)
        if self.is_prompt:
            self._labels, self._values = None, {}

        self.inputs = (*self.layout_keys(), *self._aligned, *(self._labels.inputs if self._labels else ()))
        self.extras = tuple(self._values)
        self._arrays = {key: self.names.aligned(number) for number, key in enumerate([*self._aligned, *self._values])}
        self.token_arrays = (self.names.ids, self.names.kinds, *self._arrays.values())
        self._aligned_labels = next((self._arrays[key] for key in self._aligned if key in _LABELS), None)

    def stored_rows(self, arrays: Arrays, rows: Array) -> Array:
        return rows

    def encode(self, items: Items, state: EncodeState) -> FieldArrays:
        given = read_ids(items, self.field.column)
        real = TokenSelection.uncut(given, *real_tokens(items, given.lengths, *self.also_reads))
        marked = self._read_marks(items, real)
        if self.is_prompt:
            real = real.before_last_answer(marked)
        rows = self._cut(items, real)
        ids = rows.kept_rows(given.values)
        arrays = ragged_arrays(self.names.ids, ids) | ragged_arrays(self.names.cuts, rows.cuts())

        for key, value in self._aligned.items():
            entries = read_aligned(items, value, given, fill=_padding_of(key))
            arrays[self._arrays[key]] = rows.kept(entries)
            if key in _LABELS and rows.is_cut.any():
                labels = _are_labels(entries)
                self._require_a_label(items, value.column, real.kept_rows(labels), rows.kept_rows(labels))
        if self._labels:
            labels = rows.labels_among(marked)
            arrays[self.names.kinds] = rows.kept(labels) * np.uint8(Kind.SUPERVISED)
            if rows.is_cut.any():
                uncut = real.kept_rows(real.labels_among(marked))
                self._require_a_label(items, str(self.field.supervise), uncut, rows.kept_rows(labels))
            for key, value in self._values.items():
                arrays[self._arrays[key]] = rows.kept(read_values(items, value, given, marked, labels))

        state.streams[self.path] = EncodedStream(ids.__getitem__, rows.locate, [1] * len(items))
        if self.where.main and not state.needs_keys:  # a group or a user's field reads its streams' keys even then
            return FieldArrays(arrays)
        keys = row_keys(ids)
        return FieldArrays({self.names.key: keys, **arrays}, ContentKeys(keys, rows.is_cut))

    def _read_marks(self, items: Items, real: TokenSelection) -> Array:
        """Say for each given token whether `supervise` marks it. Padding is never marked."""
        if not self.field.supervise:
            return np.zeros(0, np.bool_)
        for item in (real.lengths == 0).nonzero()[0].tolist():
            items.fail(item, Fault("no tokens", self.field.column, "it has no tokens", "Leave the record out"))
        marked = read_loss_mask(items, self.field.supervise, real.given, optional=self.where.inference)
        return marked if real.lengths.sum() == len(marked) else marked & real.is_kept

    def _cut(self, items: Items, real: TokenSelection) -> TokenSelection:
        """Cut the rows that are over the limit, and report those that may lose no token."""
        if not self.limit:
            return real
        field, limit = self.field, self.limit
        if self.is_prompt:
            limit = max(limit - (self.where.new_tokens or 0), 0)
        may_cut = limit > 0 and field.cut != "never" and not (self.is_prompt and field.cut == "end")
        starts, counts = np.zeros_like(real.lengths), np.maximum(real.lengths - limit, 0)
        for item in counts.nonzero()[0].tolist():
            length = int(real.lengths[item])
            starts[item], _ = lost_range(length, limit, field.cut)
            if field.too_long == "skip":
                items.fail(item, TooLong.of(field.column, limit))
            elif not may_cut:
                problem = f"it has {length} tokens, and the limit is {limit}"
                cure = "Raise max_length, or " + (
                    "lower max_new_tokens" if self.is_prompt else "allow a cut, as with cut='end'"
                )
                items.fail(item, Fault("too long", field.column, problem, cure))
        return replace(real, cut_starts=starts, cut_counts=counts)

    def _require_a_label(self, items: Items, column: str, uncut: Ragged, cut: Ragged) -> None:
        """Report the rows that had labels before their cut and have none after it."""
        if self.where.inference:
            return
        for item in (uncut.reduce(np.logical_or) & ~cut.reduce(np.logical_or)).nonzero()[0].tolist():
            cure = "Raise max_length, cut elsewhere with cut=, or pass too_long='skip'"
            items.fail(item, Fault("too long", column, "the cut takes all its labels", cure))

    def content_keys(self, arrays: Arrays, rows: Array) -> Array:
        if self.names.key not in arrays:  # `encode` did not expect them to be asked for
            return row_keys(ragged_in(arrays, self.names.ids).take(rows))
        return super().content_keys(arrays, rows)

    def lay_out(self, rows: Array, batch: BatchContext, out: dict[str, Any]) -> None:
        laid_out = self.lay_out_ids(rows, batch, out)
        stream, (_, starts, layout) = out[self.name], laid_out
        for key, value in self._aligned.items():
            stream[key] = layout.fill(batch.arrays[self._arrays[key]], starts, _padding_of(key), value.dtype)
            if key in _LABELS:
                ignore_false_targets(stream[key], layout, filler=batch.filler, shifted=key == "shift_labels")
        if self._labels:
            self._labels.lay_out(laid_out, batch, stream)
        for key, value in self._values.items():
            stream[key] = layout.fill(batch.arrays[self._arrays[key]], starts, 0, value.dtype)
            if batch.filler:
                stream[key][:] = 0

    @property
    def sharing(self) -> Sharing:
        return "prefixes" if self._aligned_labels or self.field.supervise else "rows"

    def label_finder(self, arrays: Arrays) -> Callable[[Array | slice], Array] | None:
        if self._labels:
            return partial(self._labels.are_labels, arrays)
        name = self._aligned_labels
        return (lambda indices: _are_labels(arrays[name][indices])) if name else None

    def are_blank(self, arrays: Arrays, stored: Array) -> Array:
        return self.starts_and_lengths(arrays, stored)[1] == 0


def _as_values(columns: Mapping[str, str | Value], dtype: str, where: Placement) -> dict[str, Value]:
    """Declare each bare column as a `Value` of this dtype. In inference all are optional."""
    values = {key: Value(each, dtype) if isinstance(each, str) else each for key, each in columns.items()}
    return {
        key: Value(value.column, value.dtype, size=value.size, optional=value.optional or where.inference)
        for key, value in values.items()
    }


def _for_prompts(field: Tokens) -> Tokens:
    """Pad on the left, so that every row ends where its answer starts. `generate` makes its own position ids."""
    prompts = copy.copy(field)  # `replace` would call the `__init__` of a user's subclass
    width = field.width if field.layout == "padded" else None
    vars(prompts).update(layout="padded", padding_side="left", position_ids=bool(field.position_ids), width=width)
    return prompts


def _padding_of(key: str) -> int:
    return IGNORED if key in _LABELS else 0


def _are_labels(entries: Array) -> Array:
    """Say for each token whether its entry in `labels`, a number or a vector, is to be learnt."""
    return np.asarray((entries != IGNORED).any(axis=1) if entries.ndim > 1 else entries != IGNORED)

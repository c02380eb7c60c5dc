"""A class for each word of a stream."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from plait._core.arguments import suggests_options
from plait._core.arrays import Arrays, ragged_arrays
from plait._core.errors import Fault, SpecError, show
from plait._core.padding import IGNORED
from plait._core.ragged import Array, Ragged, ranges, starts_and_lengths
from plait._encoding.fields.field import BuiltInField
from plait._encoding.fields.items import Items
from plait._encoding.fields.labels.annotation import Annotation
from plait._encoding.fields.labels.classes import (
    Classes,
    ClassNode,
    LabelCounts,
    checked_classes,
    class_name,
    count_classes,
)
from plait._encoding.fields.node import (
    BatchContext,
    EncodeState,
    FieldArrays,
    Placement,
    Request,
    compile_field,
    requests_of,
)
from plait._encoding.fields.streams.token_rows import all_windows, for_each, joined_windows, span_of
from plait._encoding.fields.streams.word_lists import as_words
from plait._encoding.text.token_row import TokenRow
from plait._encoding.text.words import slot_tokens


@suggests_options
@dataclass(frozen=True)
class Tags(BuiltInField):
    """The tags in `column`, one for each word of a `slot` of the `stream` beside it, shaped like its `input_ids`.

    The slot's column is a list of words, which are joined by spaces. A word's tag stands at its first token, in one
    window, and all else is -100. In inference there are no tags, and the stream has `offsets`.

    Args:
        classes: The tags' names. Without them, tags are numbers.
        find_classes: Let `prepare` fill those in from the data, if it has only names. `data.spec` holds them.
    """

    column: str
    stream: str
    _: KW_ONLY
    slot: str | None = None
    classes: Sequence[str | int] | None = None
    find_classes: bool = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "classes", checked_classes(self.classes))


@requests_of.register
def _requests(field: Tags, where: Placement) -> list[Request]:
    return [Request(where.name, field.stream, "words", field.slot, needs_offsets=True)]


@compile_field.register(Tags)
class TagsNode(Annotation, ClassNode):
    def __init__(self, field: Tags, where: Placement) -> None:
        super().__init__(where, *_requests(field, where))
        self.field, self.reads = field, {field.column: where.inference}
        self.keys = () if where.inference else (self.name,)
        self.finds_classes = field.find_classes and not field.classes and not (where.inference or where.in_group)
        self._classes = Classes(field.classes) if field.classes else None
        self.also_reads = (f"{field.column}_name",)
        self._array = f"{self.path}.tags"
        self.token_arrays = (self._array,)

    def count_labels(self, items: Items, counts: LabelCounts) -> None:
        for tags, names in zip(*map(items.column, (self.field.column, *self.also_reads)), strict=True):
            with suppress(Fault):  # `encode` reports it
                counts.add(as_words(tags, self.field.column), names)

    def field_with(self, classes: Sequence[Any] | None, multi_label: bool) -> Tags:
        return replace(self.field, classes=classes, find_classes=False)

    def encode(self, items: Items, state: EncodeState) -> FieldArrays:
        lists, token_rows = items.column(self.field.column), state.streams[self.stream.path].token_rows
        names = items.column(*self.also_reads)
        if self.where.inference:
            return FieldArrays({})
        if len(token_rows) != len(items):
            raise SpecError(f"{self.name!r} needs a Text stream. For ready tokens, use Tokens(aligned=...).")
        values: list[Array | None] = []
        for item, (tags, token_row) in enumerate(zip(lists, token_rows, strict=True)):
            values.append(None if token_row is None else np.full(len(token_row.ids), IGNORED, np.int32))
            if tags is None:
                items.fail_missing(item, self.field.column)
            elif token_row is not None:
                try:
                    self._put_tags(self._by_name(as_words(tags, self.field.column), names[item]), token_row, values[-1])
                except Fault as fault:
                    items.fail(item, fault)
        lengths = for_each(all_windows(token_rows), len)
        joined = joined_windows(token_rows, values, IGNORED, np.int32, once=True)
        return FieldArrays(ragged_arrays(self._array, Ragged.from_lengths(joined, lengths)))

    def _by_name(self, tags: list[Any], names: Any) -> list[Any]:
        """Take the name beside each number, since copies of a dataset number their classes differently."""
        if not (self._classes and isinstance(names, list) and len(names) == len(tags)):
            return tags
        return [name if name and isinstance(tag, int) else tag for tag, name in zip(tags, names, strict=True)]

    def _put_tags(self, tags: list[Any], token_row: TokenRow, values: Any) -> None:
        """Write each word's tag into `values`, at the word's first token."""
        span, column = span_of(token_row, self.slot), self.field.column
        count = len((token_row.tokenized.rendered.word_starts or {}).get(str(self.slot), ()))
        if span is None or len(tags) != count:
            problem = f"it has {len(tags)} tags for the {count} words of {self.slot!r}"
            raise Fault("unequal lists", column, problem, "Give one tag for each word")
        tokens = slot_tokens(token_row, span)
        firsts = np.flatnonzero(np.diff(tokens.words, prepend=-1))
        if len(firsts) != count:
            word = int(np.setdiff1d(np.arange(count), tokens.words)[0])
            problem = f"word {word} has no token of its own to bear its tag"
            raise Fault("word without token", self.slot, problem, "Remove it and its tag with map=")
        values[tokens.positions.start + firsts] = [self._number_of(tag) for tag in tags]

    def _number_of(self, tag: object) -> int:
        name = class_name(tag)
        if name == str(IGNORED):
            return IGNORED
        if self._classes:
            return self._classes.number_of(tag, self.field.column)
        if not (name.isdecimal() and len(name) < 10):
            problem = f"the tag {show(tag)} is no class's number, as others are"
            raise Fault("unknown class", self.field.column, problem, "Name the classes with classes=")
        return int(name)

    def lay_out(self, rows: Array, batch: BatchContext, out: dict[str, Any]) -> None:
        if not self.where.inference:
            starts = batch.arrays[f"{self._array}.offsets"].take(rows)
            tags = out[self.name] = batch.layouts[self.stream.path].fill(batch.arrays[self._array], starts, IGNORED)
            if batch.filler:
                tags[:] = IGNORED

    def class_counts(self, arrays: Arrays, rows: Array) -> dict[str, int]:
        if self.where.inference or not self.field.classes:
            return {}
        indices = ranges(*starts_and_lengths(arrays[f"{self._array}.offsets"], rows))
        return count_classes(self.field.classes, arrays[self._array].take(indices))

    def marked_tokens(self, arrays: Arrays, row: int) -> Mapping[int, str]:
        if self.where.inference:
            return {}
        tags = arrays[self._array].take(np.arange(*arrays[f"{self._array}.offsets"][row : row + 2]))
        names = self.field.classes
        return {at: f"/{names[tag] if names else tag}" for at, tag in enumerate(tags.tolist()) if tag != IGNORED}

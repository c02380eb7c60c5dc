"""A class for each word of a stream."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from plait._core.arguments import suggests_options
from plait._core.arrays import Arrays, ragged_arrays
from plait._core.errors import Fault, SpecError, show
from plait._core.padding import IGNORED
from plait._core.ragged import Array, Ragged, ranges, starts_and_lengths
from plait._encoding.fields.annotation import Annotation
from plait._encoding.fields.classes import Classes, checked_classes, class_name, count_classes
from plait._encoding.fields.node import BatchContext, EncodeState, Field, FieldColumns, FieldPath
from plait._encoding.fields.rows import Rows
from plait._encoding.fields.survey import LabelCounts
from plait._encoding.fields.token_rows import for_each, joined_windows, span_of, windows_of
from plait._encoding.fields.word_lists import as_words
from plait._encoding.text.token_row import TokenRow
from plait._encoding.text.words import slot_tokens


@suggests_options
@dataclass(frozen=True)
class Tags(Field):
    """The tags in `column`, one for each word of a `slot` of the sibling `stream`, in the shape of its `input_ids`.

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

    def _with_classes(self, classes: Sequence[Any] | None, several: bool) -> Tags:
        return replace(self, classes=classes, find_classes=False)

    def _compile(self, where: FieldPath) -> TagsNode:
        return TagsNode(self, where)


class TagsNode(Annotation):
    reads_words = leads_back = True

    def __init__(self, field: Tags, where: FieldPath) -> None:
        super().__init__(where, field.stream, field.slot)
        self.field, self.reads = field, {field.column: where.inference}
        self.keys = () if where.inference else (self.name,)
        self.finds_classes = field.find_classes and not field.classes and not (where.inference or where.in_group)
        self._classes = Classes(field.classes) if field.classes else None
        self.also_reads = (f"{field.column}_name",)
        self._column = f"{self.path}.tags"
        self.token_columns = (self._column,)

    def survey(self, rows: Rows, survey: LabelCounts) -> None:
        for tags, names in zip(*map(rows.column, (self.field.column, *self.also_reads)), strict=True):
            with suppress(Fault):  # `encode` reports it
                survey.add(as_words(tags, self.field.column), names)

    def encode(self, rows: Rows, state: EncodeState) -> FieldColumns:
        lists, token_rows = rows.column(self.field.column), state.siblings[self.stream_path].token_rows
        names = rows.column(*self.also_reads)
        if self.where.inference:
            return FieldColumns({})
        if len(token_rows) != len(rows):
            raise SpecError(f"{self.name!r} needs a Text stream. For ready tokens, use Tokens(aligned=...).")
        values: list[Array | None] = []
        for row, (tags, token_row) in enumerate(zip(lists, token_rows, strict=True)):
            values.append(None if token_row is None else np.full(len(token_row.ids), IGNORED, np.int32))
            if tags is None:
                rows.fail_missing(row, self.field.column)
            elif token_row is not None:
                try:
                    self._place(self._by_name(as_words(tags, self.field.column), names[row]), token_row, values[-1])
                except Fault as fault:
                    rows.fail(row, fault)
        lengths = for_each([window for token_row in token_rows for window in windows_of(token_row)], len)
        joined = joined_windows(token_rows, values, IGNORED, np.int32, once=True)
        return FieldColumns(ragged_arrays(self._column, Ragged.from_lengths(joined, lengths)))

    def _by_name(self, tags: list[Any], names: Any) -> list[Any]:
        """A name beside a number comes first, since copies of a dataset number their classes differently."""
        if not (self._classes and isinstance(names, list) and len(names) == len(tags)):
            return tags
        return [name if name and isinstance(tag, int) else tag for tag, name in zip(tags, names, strict=True)]

    def _place(self, tags: list[Any], token_row: TokenRow, values: Any) -> None:
        span, column = span_of(token_row, self.slot), self.field.column
        count = len((token_row.source.rendered.word_starts or {}).get(str(self.slot), ()))
        if span is None or len(tags) != count:
            problem = f"it has {len(tags)} tags for the {count} words of {self.slot!r}"
            raise Fault("unequal lists", column, problem, "Give one tag for each word")
        tokens = slot_tokens(token_row, span)
        firsts = np.flatnonzero(np.diff(tokens.words, prepend=-1))
        if len(firsts) != count:
            word = int(np.setdiff1d(np.arange(count), tokens.words)[0])
            problem = f"word {word} has no token of its own to bear its tag"
            raise Fault("word without token", self.slot, problem, "Remove it and its tag with map=")
        values[tokens.places.start + firsts] = [self._number_of(tag) for tag in tags]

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
            starts = batch.columns[f"{self._column}.offsets"].take(rows)
            tags = out[self.name] = batch.canvases[self.stream_path].fill(batch.columns[self._column], starts, IGNORED)
            if batch.filler:
                tags[:] = IGNORED

    def class_counts(self, columns: Arrays, rows: Array) -> dict[str, int]:
        if self.where.inference or not self.field.classes:
            return {}
        places = ranges(*starts_and_lengths(columns[f"{self._column}.offsets"], rows))
        return count_classes(self.field.classes, columns[self._column].take(places))

    def marked_tokens(self, columns: Arrays, row: int) -> Iterator[tuple[str, Mapping[int, str]]]:
        if not self.where.inference:
            tags = columns[self._column].take(np.arange(*columns[f"{self._column}.offsets"][row : row + 2]))
            names, found = self.field.classes, enumerate(tags.tolist())
            yield self.field.stream, {at: f"/{names[tag] if names else tag}" for at, tag in found if tag != IGNORED}

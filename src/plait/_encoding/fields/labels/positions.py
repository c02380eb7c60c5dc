"""Spans and single tokens of a stream, which follow its cuts and its layout: `Positions`, and `Answer`."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np

from plait._core.arguments import require_one_of, suggests_options
from plait._core.arrays import Arrays, ragged_arrays, ragged_in
from plait._core.errors import Fault, SpecError, show
from plait._core.ragged import Array, Ragged, offsets_of, owners, ranges
from plait._encoding.fields.field import BuiltInField
from plait._encoding.fields.items import Items
from plait._encoding.fields.labels.annotation import Annotation
from plait._encoding.fields.node import (
    BatchContext,
    EncodedStream,
    EncodeState,
    FieldArrays,
    Placement,
    Request,
    compile_field,
    requests_of,
)
from plait._encoding.fields.reading import as_python
from plait._encoding.layouts.layout import PaddedLayout

Located = tuple[int, int, int, int]
"""A span in one window: the window's number, the span's first token and its last, and its index in the column."""


@suggests_options
@dataclass(frozen=True)
class Positions(BuiltInField):
    """Positions in the `stream` beside it, as `row` and `col` into its batch, and `sizes`, the count for each row.

    For `Tokens`, `column` holds token indices. For `Text` it holds character spans in the text of `slot`, each
    [start, end], {"start", "end"} or SQuAD's {"answer_start", "text"}. A span's `col` is its first token and `last`
    its last. `index` is each one's number in the column, since a position that is `cut` away is dropped, or
    with "error" makes a bad record. A span that no window holds as a whole always does.
    """

    column: str
    stream: str
    _: KW_ONLY
    slot: str | None = None
    cut: Literal["drop", "error"] = "drop"
    optional: bool = False

    def __post_init__(self) -> None:
        require_one_of("cut", self.cut, ("drop", "error"))


@suggests_options
@dataclass(frozen=True)
class Answer(BuiltInField):
    """`start_positions` and `end_positions`: the first and the last token of a span in the `stream` beside it.

    `column` holds character spans in the text of `slot`, as for `Positions`, and a row learns the first that it
    holds as a whole. Both positions are 0 in a row with none, and a record whose answers no row holds is a bad one.
    In inference there are no positions, and the stream has `offsets`.
    """

    column: str
    stream: str
    _: KW_ONLY
    slot: str | None = None


@requests_of.register
def _requests(field: Positions | Answer, where: Placement) -> list[Request]:
    return [Request(where.name, field.stream, "positions", field.slot, needs_offsets=isinstance(field, Answer))]


@compile_field.register(Positions)
class PositionsNode(Annotation):
    """A span follows into every window that holds all of it. A single token is a span of length 1."""

    def __init__(self, field: Positions | Answer, where: Placement) -> None:
        super().__init__(where, *requests_of(field, where))
        self.column = field.column
        self._may_be_cut = isinstance(field, Answer) or field.cut == "drop"
        self.reads = {field.column: where.inference or (isinstance(field, Positions) and field.optional)}
        self._array = f"{self.path}.places"  # for each span: its first token, its last, and its index

    def encode(self, items: Items, state: EncodeState) -> FieldArrays:
        column, stream = self.column, state.streams[self.stream.path]
        texts = items.column(self.slot) if self.slot else [None] * len(items)
        first_windows = offsets_of(stream.windows).tolist()
        found: list[list[list[int]]] = [[] for _ in range(first_windows[-1])]
        for item, value in enumerate(items.column(column)):
            if value is None and not self.reads[column]:
                items.fail_missing(item, column)
            if value is None or items.owner(item) in items.faults:
                continue
            try:
                for window, *span in self._locate_all(stream, item, value, texts[item]):
                    found[first_windows[item] + window].append(span)
            except IndexError as error:
                items.fail(item, Fault("bad position", column, f"{show(value)} is not within {error}", "Correct it"))
            except Fault as fault:
                items.fail(item, fault)
        spans = np.array([span for own in found for span in own], np.int32).reshape(-1, 3)
        return FieldArrays(ragged_arrays(self._array, Ragged.from_lengths(spans, [len(own) for own in found])))

    def _locate_all(self, stream: EncodedStream, item: int, value: Any, text: Any) -> list[Located]:
        found = []
        for index, span in enumerate(self._listed(value)):
            located = self._locate(stream, item, span, index, text)
            if not located and (stream.windows[item] > 1 or not self._may_be_cut):
                raise self._lost(f"place {index}", has_windows=stream.windows[item] > 1)
            found += located
        return found

    def _locate(self, stream: EncodedStream, item: int, span: Any, index: int, text: Any) -> list[Located]:
        located = stream.locate(item, self.slot, *self._bounds(span, text))
        return [(window, first, stop - 1, index) for window, first, stop in located]

    def _lost(self, what: str, *, has_windows: bool) -> Fault:
        problem = f"no window holds all of {what}" if has_windows else f"the cut takes {what}"
        cure = "Raise overlap to its length in tokens" if has_windows else "Raise max_length, or use cut='window'"
        return Fault("position cut away", self.column, problem, f"{cure}, or skip it with on_error='skip'")

    def _listed(self, value: Any) -> list[Any]:
        """Return a record's spans as a list, whether it has one, a list, or an object of parallel lists."""
        value = as_python(value)
        if isinstance(value, Mapping) and all(isinstance(inner, list) for inner in value.values()):
            if len({len(inner) for inner in value.values()}) > 1:
                raise self._malformed(value)
            value = [dict(zip(value, member, strict=True)) for member in zip(*value.values(), strict=True)]
        is_one = not isinstance(value, list | tuple) or (self.slot and value and isinstance(value[0], int))
        return [value] if is_one else list(value)

    def _bounds(self, span: Any, text: Any) -> tuple[int, int]:
        """Return a span's start and end: in characters for a stream of text, and else in tokens."""
        match span:
            case int(index) if not self.slot:
                return index, index + 1
            case {"start": int(start), "end": int(end), "text": str(own)} if self.slot and str(text)[start:end] != own:
                problem = f"{show(own)} does not stand from character {start} to {end} of {self.slot!r}"
                raise Fault("bad position", self.column, problem, "Correct them: the end is the first one after it")
            case [int(start), int(end)] | {"start": int(start), "end": int(end)} if self.slot:
                return start, end
            case {"answer_start": int(start), "text": str(answer)} if self.slot:
                if not str(text).startswith(answer, start):
                    problem = f"{show(answer)} does not stand at character {start} of {self.slot!r}"
                    raise Fault("bad position", self.column, problem, "Correct answer_start")
                return start, start + len(answer)
        raise self._malformed(span)

    def _malformed(self, value: object) -> Fault:
        expected = "a character span such as [4, 9]" if self.slot else "a token's index"
        return Fault("wrong type", self.column, f"a place is {expected}, not {show(value)}", "Convert it with map=")

    def lay_out(self, rows: Array, batch: BatchContext, out: dict[str, Any]) -> None:
        spans, layout = ragged_in(batch.arrays, self._array).take(rows), batch.layouts[self.stream.path]
        first, last, index = spans.values.T.astype(np.int64, order="C")
        row, col = layout.locate(owners(spans.lengths), first)
        out[self.name] = {"row": row, "col": col, "sizes": spans.lengths, "index": index}
        if self.slot:
            out[self.name]["last"] = col + last - first

    def marked_tokens(self, arrays: Arrays, row: int) -> Mapping[int, str]:
        first, last, _ = ragged_in(arrays, self._array)[row].T
        return dict.fromkeys(ranges(first, last + 1 - first).tolist(), "")


@compile_field.register(Answer)
class AnswerNode(PositionsNode):
    def __init__(self, field: Answer, where: Placement) -> None:
        super().__init__(field, where)
        self.keys = self.model_keys = () if where.inference else ("start_positions", "end_positions")

    def _locate_all(self, stream: EncodedStream, item: int, value: Any, text: Any) -> list[Located]:
        """Find the first answer that each window holds. Only the first answer with a start must be correct."""
        answers = [] if self.where.inference else self._listed(value)
        if not answers:
            return []
        first = next((index for index, answer in enumerate(answers) if not _has_no_start(answer)), 0)
        found = self._locate(stream, item, answers[first], first, text)
        for index in range(first + 1, len(answers)):
            with suppress(Fault, IndexError):
                found += self._locate(stream, item, answers[index], index, text)
        if not found:  # the rows would teach that there is none
            raise self._lost("the answer", has_windows=stream.windows[item] > 1)
        return list({located[0]: located for located in reversed(found)}.values())

    def lay_out(self, rows: Array, batch: BatchContext, out: dict[str, Any]) -> None:
        layout = batch.layouts[self.stream.path]
        if not isinstance(layout, PaddedLayout) or layout.follows_other_tokens:
            raise SpecError(
                f"{self.name!r} points at a row's first token where there is no answer, so its stream must be padded "
                "on the right. Pass padding_side='right', and no layout."
            )
        spans = ragged_in(batch.arrays, self._array).take(rows)
        width = out[self.stream.name]["input_ids"].shape[1]
        for part, key in enumerate(self.keys):
            out[key] = np.zeros(len(rows), np.int64)
            out[key][owners(spans.lengths)] = spans.values[:, part]
            if batch.filler:
                out[key][:] = width  # which the heads ignore


def _has_no_start(answer: Any) -> bool:
    """Data sets give the start -1 to an answer that is worded otherwise than its context."""
    return isinstance(answer, Mapping) and answer.get("answer_start") == -1

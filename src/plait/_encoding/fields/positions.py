"""Places in a stream that follow its cuts and its layout."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

import numpy as np

from plait._core.arguments import require_one_of, suggests_options
from plait._core.arrays import Arrays, ragged_arrays, ragged_in
from plait._core.errors import Fault, show
from plait._core.ragged import Array, Ragged, offsets_of, owners, ranges
from plait._encoding.fields.annotation import Annotation
from plait._encoding.fields.node import BatchContext, EncodeState, Field, FieldColumns, FieldPath, Sibling
from plait._encoding.fields.rows import Rows

Located = tuple[int, int, int, int]
"""A place in one window: that window, the place's first token and its last, and its index in the column."""


@suggests_options
@dataclass(frozen=True)
class Positions(Field):
    """Places in the sibling `stream`, as `row` and `col` into its batch, and `sizes`, the count for each row.

    For `Tokens`, `column` holds token indices. For `Text` it holds character spans in the text of `slot`, each
    [start, end], {"start", "end"} or SQuAD's {"answer_start", "text"}. A span's `col` is its first token and `last`
    its last. `index` is each place's number in the column, since a place that is `cut` away is dropped, unless
    that is to be an "error". A span that no window holds as a whole is always one.
    """

    column: str
    stream: str
    _: KW_ONLY
    slot: str | None = None
    cut: Literal["drop", "error"] = "drop"
    optional: bool = False

    def __post_init__(self) -> None:
        require_one_of("cut", self.cut, ("drop", "error"))

    def _compile(self, where: FieldPath) -> PositionsNode:
        return PositionsNode(self, where)


class PositionsNode(Annotation):
    """A place follows into every window that holds all of it."""

    def __init__(self, field: Positions, where: FieldPath) -> None:
        super().__init__(where, field.stream, field.slot)
        self.field = field
        self.reads = {field.column: field.optional or where.inference}
        self._column = f"{self.path}.places"  # for each: its first token, its last, and its index

    def encode(self, rows: Rows, state: EncodeState) -> FieldColumns:
        column, stream = self.field.column, state.siblings[self.stream_path]
        texts = rows.column(self.slot) if self.slot else [None] * len(rows)
        first_windows = offsets_of(stream.windows).tolist()
        found: list[list[list[int]]] = [[] for _ in range(first_windows[-1])]
        for row, value in enumerate(rows.column(column)):
            if value is None and not self.reads[column]:
                rows.fail_missing(row, column)
            if value is None or rows.owner(row) in rows.faults:
                continue
            try:
                for window, *place in self._locate_all(stream, row, value, texts[row]):
                    found[first_windows[row] + window].append(place)
            except IndexError as error:
                rows.fail(row, Fault("bad position", column, f"{show(value)} is not within {error}", "Correct it"))
            except Fault as fault:
                rows.fail(row, fault)
        places = np.array([place for own in found for place in own], np.int32).reshape(-1, 3)
        return FieldColumns(ragged_arrays(self._column, Ragged.from_lengths(places, [len(own) for own in found])))

    def _locate_all(self, stream: Sibling, row: int, value: Any, text: Any) -> list[Located]:
        found = []
        for index, place in enumerate(self._listed(value)):
            located = self._locate(stream, row, place, index, text)
            if not located and (stream.windows[row] > 1 or self.field.cut == "error"):
                raise self._lost(f"place {index}", has_windows=stream.windows[row] > 1)
            found += located
        return found

    def _locate(self, stream: Sibling, row: int, place: Any, index: int, text: Any) -> list[Located]:
        located = stream.locate(row, self.slot, *self._place(place, text))
        return [(window, first, stop - 1, index) for window, first, stop in located]

    def _lost(self, what: str, *, has_windows: bool) -> Fault:
        problem = f"no window holds all of {what}" if has_windows else f"the cut takes {what}"
        cure = "Raise overlap to its length in tokens" if has_windows else "Raise max_length, or use cut='window'"
        return Fault("position cut away", self.field.column, problem, f"{cure}, or skip it with on_error='skip'")

    def _listed(self, value: Any) -> list[Any]:
        value = value.tolist() if hasattr(value, "tolist") else value
        if isinstance(value, Mapping) and all(isinstance(inner, list) for inner in value.values()):
            if len({len(inner) for inner in value.values()}) > 1:
                raise self._malformed(value)
            value = [dict(zip(value, member, strict=True)) for member in zip(*value.values(), strict=True)]
        is_one = not isinstance(value, list | tuple) or (self.slot and value and isinstance(value[0], int))
        return [value] if is_one else list(value)

    def _place(self, place: Any, text: Any) -> tuple[int, int]:
        match place:
            case int(index) if not self.slot:
                return index, index + 1
            case {"start": int(start), "end": int(end), "text": str(own)} if self.slot and str(text)[start:end] != own:
                problem = f"{show(own)} does not stand from character {start} to {end} of {self.slot!r}"
                raise Fault(
                    "bad position", self.field.column, problem, "Correct them: the end is the first one after it"
                )
            case [int(start), int(end)] | {"start": int(start), "end": int(end)} if self.slot:
                return start, end
            case {"answer_start": int(start), "text": str(answer)} if self.slot:
                if not str(text).startswith(answer, start):
                    problem = f"{show(answer)} does not stand at character {start} of {self.slot!r}"
                    raise Fault("bad position", self.field.column, problem, "Correct answer_start")
                return start, start + len(answer)
        raise self._malformed(place)

    def _malformed(self, value: object) -> Fault:
        expected = "a character span such as [4, 9]" if self.slot else "a token's index"
        return Fault(
            "wrong type", self.field.column, f"a place is {expected}, not {show(value)}", "Convert it with map="
        )

    def lay_out(self, rows: Array, batch: BatchContext, out: dict[str, Any]) -> None:
        places, canvas = ragged_in(batch.columns, self._column).take(rows), batch.canvases[self.stream_path]
        first, last, index = places.values.T.astype(np.int64, order="C")
        row, col = canvas.locate(owners(places.lengths), first)
        out[self.name] = {"row": row, "col": col, "sizes": places.lengths, "index": index}
        if self.slot:
            out[self.name]["last"] = col + last - first

    def marked_tokens(self, columns: Arrays, row: int) -> Iterator[tuple[str, Mapping[int, str]]]:
        first, last, _ = ragged_in(columns, self._column)[row].T
        yield self.field.stream, dict.fromkeys(ranges(first, last + 1 - first).tolist(), "")

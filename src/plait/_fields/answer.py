"""The span that answers a question, as the heads for extractive question answering take it."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from plait._core.errors import SpecError
from plait._core.notes import Note
from plait._core.options import suggests_options
from plait._core.ragged import Array, owners
from plait._fields.node import BatchContext, Field, FieldPath, get_ragged
from plait._fields.positions import Positions, PositionsNode
from plait._fields.rows import Rows
from plait._layouts.padded import PaddedCanvas

_TAUGHT_AS_NONE = "so the record teaches that there is none"
_IN_NO_WINDOW = Note(f"no window holds all of the answer, {_TAUGHT_AS_NONE}", "Raise overlap")
_CUT_AWAY = Note(f"the cut takes the answer, {_TAUGHT_AS_NONE}", "Give its slot cut='window', or raise max_length")


@suggests_options
@dataclass(frozen=True)
class Answer(Field):
    """`start_positions` and `end_positions`: the first and the last token of a span in the sibling `stream`.

    `column` holds character spans in the text of `slot`, as for `Positions`, and the first is the one to learn. Both
    positions are 0 in a row that does not hold all of it. In inference there are none, and the stream has `offsets`.
    """

    column: str
    stream: str
    _: KW_ONLY
    slot: str | None = None

    def _compile(self, where: FieldPath) -> AnswerNode:
        return AnswerNode(Positions(self.column, self.stream, slot=self.slot), where)


class AnswerNode(PositionsNode):
    leads_back = True

    def __init__(self, field: Positions, where: FieldPath) -> None:
        super().__init__(field, where)
        self.keys = self.model_keys = () if where.inference else ("start_positions", "end_positions")

    def _places(self, value: Any, text: Any) -> list[tuple[int, int]]:
        return [] if self.where.inference else super()._places(value, text)[:1]

    def _lose(self, rows: Rows, row: int, index: int, *, has_windows: bool) -> None:
        rows.note(row, _IN_NO_WINDOW if has_windows else _CUT_AWAY)

    def lay_out(self, rows: Array, batch: BatchContext, out: dict[str, Any]) -> None:
        canvas = batch.canvases[self.stream_path]
        if not isinstance(canvas, PaddedCanvas) or canvas.follows_other_tokens:
            raise SpecError(
                f"{self.name!r} points at a row's first token where there is no answer, so its stream must be padded "
                "on the right. Pass padding_side='right', and no layout."
            )
        places = get_ragged(batch.columns, self._column).take(rows)
        width = out[self.field.stream]["input_ids"].shape[1]
        for part, key in enumerate(self.keys):
            out[key] = np.zeros(len(rows), np.int64)
            out[key][owners(places.lengths)] = places.values[:, part]
            if batch.filler:
                out[key][:] = width  # which the heads ignore

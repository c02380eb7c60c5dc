"""The span that answers a question, as the heads for extractive question answering take it."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from plait._core.arguments import suggests_options
from plait._core.arrays import ragged_in
from plait._core.errors import Fault, SpecError
from plait._core.ragged import Array, owners
from plait._encoding.fields.node import BatchContext, Field, FieldPath, Sibling
from plait._encoding.fields.positions import Located, Positions, PositionsNode
from plait._encoding.layouts.padded import PaddedLayout


@suggests_options
@dataclass(frozen=True)
class Answer(Field):
    """`start_positions` and `end_positions`: the first and the last token of a span in the sibling `stream`.

    `column` holds character spans in the text of `slot`, as for `Positions`, and a row learns the first that it
    holds as a whole. Both positions are 0 in a row with none, and a record whose answers no row holds is a bad one.
    In inference there are no positions, and the stream has `offsets`.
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

    def _locate_all(self, stream: Sibling, row: int, value: Any, text: Any) -> list[Located]:
        """For each window, the first answer that it holds. Only the first answer with a place must have a right one."""
        answers = [] if self.where.inference else self._listed(value)
        if not answers:
            return []
        first = next((index for index, answer in enumerate(answers) if not _has_no_place(answer)), 0)
        found = self._locate(stream, row, answers[first], first, text)
        for index in range(first + 1, len(answers)):
            with suppress(Fault, IndexError):
                found += self._locate(stream, row, answers[index], index, text)
        if not found:  # the rows would teach that there is none
            raise self._lost("the answer", has_windows=stream.windows[row] > 1)
        return list({located[0]: located for located in reversed(found)}.values())

    def lay_out(self, rows: Array, batch: BatchContext, out: dict[str, Any]) -> None:
        canvas = batch.canvases[self.stream_path]
        if not isinstance(canvas, PaddedLayout) or canvas.follows_other_tokens:
            raise SpecError(
                f"{self.name!r} points at a row's first token where there is no answer, so its stream must be padded "
                "on the right. Pass padding_side='right', and no layout."
            )
        places = ragged_in(batch.columns, self._column).take(rows)
        width = out[self.field.stream]["input_ids"].shape[1]
        for part, key in enumerate(self.keys):
            out[key] = np.zeros(len(rows), np.int64)
            out[key][owners(places.lengths)] = places.values[:, part]
            if batch.filler:
                out[key][:] = width  # which the heads ignore


def _has_no_place(answer: Any) -> bool:
    """As a data set marks an answer that is worded otherwise than its context."""
    return isinstance(answer, Mapping) and answer.get("answer_start") == -1

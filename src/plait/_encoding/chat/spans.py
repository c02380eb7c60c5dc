"""Which of a chat's texts a cut may shorten."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from plait._encoding.chat.rendering import Passage, Rendering
from plait._encoding.text.backend import backend_of
from plait._encoding.text.rendered import Span
from plait._encoding.text.slot import Slot
from plait._encoding.text.tokenizer import Tokenizer
from plait._input.messages.messages import INLINE_CALL, Message

_ROLE_LINE = re.compile(r"\w*\n+|")


class Focus(NamedTuple):
    """The exchange that a row is about: its first message, the first answer to learn, and the last."""

    start: int
    first_answer: int
    answer: int


@dataclass(frozen=True)
class ChatSlots:
    """`user` and `answer` rule the exchange in focus, and `columns` the texts that are put into a user's turn."""

    tokenizer: Tokenizer
    user: Slot
    answer: Slot
    columns: Mapping[str, Slot]

    def spans(
        self, name: str, messages: Sequence[Message], rendering: Rendering, focus: Focus, shortens_ending: bool
    ) -> list[Span]:
        """The ending is what follows the last answer."""
        spans: list[Span] = []
        previous = None
        for start, end, passage in rendering.shown:
            slot = self._slot_of(passage, messages[passage.message], focus, shortens_ending)
            if slot and passage == previous and not self.controls.search(rendering.text, spans[-1].end, start):
                spans[-1] = spans[-1]._replace(end=end)  # only a keyword stands between two pieces of one text
            elif slot:
                spans.append(Span(0, start, end, passage.column or f"{name}[{passage.message}]", slot))
            previous = passage
        return list(self.around_controls(spans, rendering.text))

    def around_controls(self, spans: Sequence[Span], text: str) -> Iterator[Span]:
        """Text that is already templated keeps its control tokens through a cut, each with a role's name after it."""
        for span in spans:
            start = span.start
            if not span.slot.escape and span.slot.cut != "never":
                for control in self.controls.finditer(text, span.start, span.end):
                    if start < control.start():
                        yield span._replace(start=start, end=control.start())
                    line = _ROLE_LINE.match(text, control.end(), span.end)
                    start = line.end() if line else control.end()
            if start == span.start:
                yield span
            elif start < span.end:
                yield span._replace(start=start)

    @cached_property
    def controls(self) -> re.Pattern[str]:
        return backend_of(self.tokenizer).control_pattern

    def _slot_of(self, passage: Passage, message: Message, focus: Focus, shortens_ending: bool) -> Slot | None:
        """None for what is not the record's own text: a separator, or the hole that placeholders will fill."""
        if passage.column is not None:
            slot = self.columns.get(passage.column)
            return None if slot is None or slot.chunks else slot
        number, is_assistant = passage.message, message.role == "assistant"
        fixed = self._fixed[is_assistant]
        if number < focus.start or message.is_instruction or passage.kind in ("argument", "result"):
            return fixed
        if number > focus.answer:
            return replace(fixed, cut="end") if shortens_ending else fixed
        if number == focus.answer and passage.kind == "text" and INLINE_CALL in message.text:
            return replace(self.answer, cut="never")
        if is_assistant:
            return self.answer if number == focus.answer or passage.kind == "reasoning" else fixed
        if number > focus.first_answer:
            return fixed
        return self.user if message.role == "user" else self._result

    @cached_property
    def _fixed(self) -> tuple[Slot, Slot]:
        return Slot(cut="never", escape=self.user.escape), Slot(cut="never", escape=self.answer.escape)

    @cached_property
    def _result(self) -> Slot:
        return self.user if self.user.cut == "never" else replace(self.user, cut="end")

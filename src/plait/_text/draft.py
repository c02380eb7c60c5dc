"""A record rendered as text, with the places where its own words stand."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

from plait._core.notes import Note
from plait._core.ragged import Array
from plait._text.slot import Slot
from plait._text.tokenizer import Frame

STAND_IN_ANSWER = "yes"

Place = tuple[int, int]
"""The characters from a start up to an end."""


class Kind(IntEnum):
    """What made a token. Stores hold these numbers."""

    TEMPLATE = 0
    CONTENT = 1
    SUPERVISED = 2
    PLACEHOLDER = 3


class Span(NamedTuple):
    """The characters of a segment that the column `name` filled."""

    segment: int
    start: int
    end: int
    name: str
    slot: Slot


class Context(NamedTuple):
    """The text of a slot with chunks."""

    text: str
    name: str
    slot: Slot


@dataclass(slots=True)
class Draft:
    """Each `HOLE` outside the spans stands for the next of `holes`: ready ids, or a context's placeholders.

    `turns` are a chat's supervised characters. Each of its `exchanges` is some places that may be dropped together,
    in that order. Its `ending` follows the last answer, and is dropped before all else.
    A prompt for inference has a `stop`: it ends before the first token that reaches past that character.
    `notes` go to the record, and so do `notes_if_cut` if the row is over its limit.
    """

    segments: list[str]
    spans: list[Span]
    frame: Frame
    holes: Sequence[Array | Context] = ()
    turns: Sequence[Place] = ()
    exchanges: Sequence[Sequence[Place]] = ()
    ending: Sequence[Place] = ()
    stop: int | None = None
    notes: Sequence[Note] = ()
    notes_if_cut: Sequence[Note] = ()

    @property
    def is_bare(self) -> bool:
        """Whether each segment is one whole slot, so that no offsets are needed to find it."""
        return (
            len(self.spans) == len(self.segments)
            and not (self.turns or self.stop is not None)
            and all(span.end - span.start == len(self.segments[span.segment]) for span in self.spans)
        )

    def stop_before_answer(self) -> None:
        """End here. Trailing white space may belong to the answer's first token, which a stand-in word reveals."""
        self.stop = len(self.segments[-1])
        if self.segments[-1][-1:].isspace():
            self.segments[-1] += STAND_IN_ANSWER

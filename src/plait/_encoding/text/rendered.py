"""A record rendered as text, with the places where its own words stand."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from plait._core.notes import Note
from plait._core.ragged import Array
from plait._encoding.text.slot import Slot
from plait._encoding.text.tokenizer import Frame, Tokenizer

STAND_IN_ANSWER = "yes"

Place = tuple[int, int]
"""The characters from a start up to an end."""


class Kind(IntEnum):
    """What made a token. Stores hold these numbers."""

    TEMPLATE = 0
    CONTENT = 1
    SUPERVISED = 2
    PLACEHOLDER = 3


REPEATED = 8
"""Added to the kind of a token that is a target in another window of its record, and so is none in this one."""


def plain_kinds(tokenizer: Tokenizer, ids: Array) -> Array:
    """For tokens whose kinds are not stored: only templates emit control tokens."""
    return np.where(np.isin(ids, list(tokenizer.traits.controls.values())), Kind.TEMPLATE, Kind.CONTENT)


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
class RenderedText:
    """One row's text, just before it is tokenized.

    The template "Q: {q}" and the record {"q": "Why?"} give the `segments` ["Q: Why?"], and one span from 3 to 7.

    Attributes:
        segments: One text, or the two of a pair.
        spans: The characters that the record's columns filled.
        frame: The special tokens that go around the segments.
        holes: What stands for each `HOLE` outside the spans, in order: ready ids, or a context's placeholders.
        turns: A chat's supervised characters.
        exchanges: What a chat's cut may drop, oldest first. Each is some places that go together.
        ending: What follows a chat's last answer, and is dropped before all else.
        stop: A prompt for inference ends before the first token that reaches past this character.
        word_starts: For a slot that holds a list of words, by its name: the character of its text where each starts.
        unescaped: The name of a control token that is that token in any slot, as the mask that a model is to fill in.
        notes: For the record.
    """

    segments: list[str]
    spans: list[Span]
    frame: Frame
    holes: Sequence[Array | Context] = ()
    turns: Sequence[Place] = ()
    exchanges: Sequence[Sequence[Place]] = ()
    ending: Sequence[Place] = ()
    stop: int | None = None
    word_starts: Mapping[str, Array] | None = None
    notes: Sequence[Note] = ()
    unescaped: str | None = None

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

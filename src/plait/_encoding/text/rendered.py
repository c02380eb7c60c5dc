"""A record as text that is ready for the tokenizer. Templates and chats make it, and `encode_texts` takes it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from plait._core.notes import Note
from plait._core.ragged import Array
from plait._encoding.text.slot import Slot
from plait._encoding.text.tokenizer import SpecialTokens, Tokenizer
from plait._input.images import StoredImage

DUMMY_ANSWER = "yes"

CharRange = tuple[int, int]
"""The start and the end of some characters, as in `text[start:end]`."""


class Kind(IntEnum):
    """What made a token. Stores hold these numbers.

    `TEMPLATE` is the template's own text or a special token. `CONTENT` is the record's text, and `SUPERVISED` is an
    answer to learn. A `PLACEHOLDER` stands for an image, or for text that a second encoder reads.
    """

    TEMPLATE = 0
    CONTENT = 1
    SUPERVISED = 2
    PLACEHOLDER = 3


REPEATED = 8
"""Added to a token's kind in each window that only repeats the token, so that it is a target in one window alone."""


def infer_kinds(tokenizer: Tokenizer, ids: Array) -> Array:
    """Infer the kinds of tokens that were stored without any, from the rule that only templates emit control tokens."""
    return np.where(np.isin(ids, list(tokenizer.traits.controls.values())), Kind.TEMPLATE, Kind.CONTENT)


class Span(NamedTuple):
    """The characters of a segment that the column `name` filled.

    Attributes:
        is_part: Whether a cut takes it and the other parts of that name as one text. Images may lie between them.
    """

    segment: int
    start: int
    end: int
    name: str
    slot: Slot
    is_part: bool = False


class Context(NamedTuple):
    """The text of a slot with chunks. It goes to a second encoder, and the row gets placeholders for it."""

    text: str
    name: str
    slot: Slot


class PlacedImage(NamedTuple):
    """The characters of a chat that the processor wrote for an image."""

    start: int
    end: int
    image: StoredImage


@dataclass(slots=True)
class RenderedText:
    """One row's text just before it is tokenized, and which of its characters came from the record.

    The template "Q: {q}{#2}" and the record {"q": "Why?"} give

        segments  ["Q: Why?" + SENTINEL]
        spans     [Span(segment=0, start=3, end=7, name="q", slot=Slot())]
        inserts   [array([2])]

    Attributes:
        segments: One text, or the two texts of a pair.
        spans: The characters that the record's columns filled.
        special_tokens: The special tokens that go around the segments.
        inserts: What replaces each `SENTINEL` outside the spans, in order: ready ids, or a context's placeholders.
        turns: In a chat, the characters of each turn to learn. If there are none, the spans of answers are learnt.
        exchanges: In a chat, the earlier exchanges that a cut may drop, oldest first. Each is dropped whole.
        after_answer: In a chat, what follows the last answer. A cut drops this first.
        prompt_end: In inference, the row ends before the first token that reaches past this character.
        word_starts: For each column that is a list of words, where each word starts in the column's text.
        notes: The notes to count for the record.
        unescaped: A control token that columns may name although they are escaped, such as a "[MASK]" to fill in.
        images: In a chat, its images. They lie in no span, so only a whole exchange's cut can take one.
    """

    segments: list[str]
    spans: list[Span]
    special_tokens: SpecialTokens
    inserts: Sequence[Array | Context] = ()
    turns: Sequence[CharRange] = ()
    exchanges: Sequence[Sequence[CharRange]] = ()
    after_answer: Sequence[CharRange] = ()
    prompt_end: int | None = None
    word_starts: Mapping[str, Array] | None = None
    notes: Sequence[Note] = ()
    unescaped: str | None = None
    images: Sequence[PlacedImage] = ()

    @property
    def is_only_columns(self) -> bool:
        """Whether each segment is one column's text and nothing else, so that its tokens are found without offsets."""
        return (
            len(self.spans) == len(self.segments)
            and not self.turns
            and self.prompt_end is None
            and all(span.end - span.start == len(self.segments[span.segment]) for span in self.spans)
        )

    def text_of(self, span: Span) -> str:
        return self.segments[span.segment][span.start : span.end]

    def end_as_prompt(self) -> None:
        """Make the text so far a prompt for inference.

        In training, the space that ends "A: " is in the answer's first token, so the prompt must not have it. A dummy
        answer shows whether the tokenizer joins the two.
        """
        self.prompt_end = len(self.segments[-1])
        if self.segments[-1][-1:].isspace():
            self.segments[-1] += DUMMY_ANSWER

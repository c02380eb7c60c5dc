"""What `Text` and `Chat` share: their options, and the interface by which each renders a record as text."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from plait._core.errors import SpecError, show
from plait._core.ragged import Array
from plait._encoding.fields.items import Items
from plait._encoding.fields.node import EncodeState, Placement, Request
from plait._encoding.fields.streams.masking import Masking
from plait._encoding.fields.streams.stream import Stream, layout_settings_of
from plait._encoding.layouts.layout import LayoutSettings
from plait._encoding.text.rendered import RenderedText
from plait._encoding.text.slot import Slot
from plait._encoding.text.tokenizer import SpecialTokens, Tokenizer
from plait._encoding.vision.running import Processor


@dataclass(frozen=True, kw_only=True)
class RenderedStream(Stream):
    """More options of `Text` and `Chat`.

    Args:
        slots: The rules for each column that needs any.
        shift: Leave the last token out of the inputs, and give `shift_labels`, which line up with the logits.
        share_cut: In a group, cut the prompts of a record's members alike, as its longest member needs.
    """

    slots: Mapping[str, Slot] = field(default_factory=dict)
    shift: bool = False
    share_cut: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "slots", dict(self.slots or {}))
        for name, slot in self.slots.items():
            if not isinstance(slot, Slot):
                raise SpecError(f"slots[{name!r}] must be a Slot, not {show(slot)}.")


def ends_before_answer(field: RenderedStream, where: Placement) -> bool:
    """Say whether a stream that has an answer is only the prompt for it, as it is in inference.

    A member of a group keeps its answer, which is what gets scored, unless the answer is one of some choices.
    """
    has_choices = any(slot.choices for slot in field.slots.values())
    return where.inference and (has_choices or not where.in_group)


class Unrendered(NamedTuple):
    """The rows of a chunk, whose columns are read but not yet rendered.

    Attributes:
        identities: A text for each row. Rows with equal identities render alike, so only the first is rendered.
        render: Renders the row with that index. It may raise a `Fault`.
        answers: Each row's answer, if the stream has choices.
        sizes: If an item is read as several rows, how many each item has.
    """

    identities: list[str]
    render: Callable[[int], RenderedText]
    answers: Sequence[str] = ()
    sizes: Sequence[int] | None = None


class AllowedAnswers(NamedTuple):
    """The only `answers` that `column` may hold. `render_sample` renders a whole, made-up row with one of them."""

    column: str
    answers: Sequence[str]
    render_sample: Callable[[str], RenderedText]


class Renderer(ABC):
    """Reads the columns of records and renders them as text. Its attributes tell the stream what that text is like.

    Attributes:
        reads, also_reads: As for a `Node`.
        slots: The rules for each column that is read as text.
        special_tokens: The special tokens that may stand around a row's segments.
        has_answer: Whether some of the text is an answer, whose tokens are the labels.
        learns_all: Whether every token is a label.
        is_prompt: Whether the rendered text ends before its answer.
        may_be_empty: Whether a row may have no tokens. Otherwise that is a fault.
        has_windows, splits_turns: Whether a record becomes a row for each window, or for each turn that is learnt.
        spares_question: Whether a cut shortens the last question only when nothing else is left to cut.
        offset_slots: The columns for whose tokens the stream has `offsets`. None if it has none.
        borrows: The streams whose tokens the text holds.
        opening: The template's own words before its first column.
        processor: What turns the text's images into tokens and pixels. None if it may have no images.
        reads_today: Whether the text depends on the day on which it is rendered.
    """

    tokenizer: Tokenizer
    reads: Mapping[str, bool]
    also_reads: tuple[str, ...] = ()
    slots: Mapping[str, Slot]
    special_tokens: Sequence[SpecialTokens]
    has_answer: bool
    learns_all = False
    is_prompt: bool
    may_be_empty = False
    has_windows = False
    splits_turns = False
    spares_question = False
    allowed_answers: AllowedAnswers | None = None
    masking: Masking | None = None
    offset_slots: Collection[str] | None = None
    borrows: tuple[str, ...] = ()
    opening = ""
    processor: Processor | None = None

    @property
    def reads_today(self) -> bool:
        return False

    @abstractmethod
    def read(self, items: Items, state: EncodeState) -> Unrendered: ...

    def slot_of(self, request: Request) -> str | None:
        """Return the column that another field's spans or words are in."""
        return request.slot

    def are_template_tokens(self, texts: Sequence[str]) -> Array:
        """Say which of a row's decoded tokens come from the template, for a stream whose store does not."""
        return np.zeros(len(texts), np.bool_)

    def blank_rows(self) -> list[RenderedText]:
        """Render the rows that records without any text give, for a stream whose store does not mark them."""
        return []


def layout_for(field: RenderedStream, renderer: Renderer) -> LayoutSettings:
    """Pad a prompt on the left, so that every row ends where its answer starts. A decoder's own stream is not moved."""
    if renderer.processor and field.position_ids is None:
        field = replace(field, position_ids=False)  # a model may count an image's positions in its own way
    if renderer.is_prompt and field.shift:
        field = replace(field, layout="padded")
    elif renderer.is_prompt:
        # `generate` makes its own position ids, and older versions never advance those that they are given. So only a
        # stream with chunks or choices has them, which is meant for a plain forward pass.
        has_positions = any(slot.chunks or slot.choices for slot in field.slots.values())
        field = replace(
            field,
            layout="padded",
            padding_side="left",
            position_ids=has_positions if field.position_ids is None else field.position_ids,
            width=field.width if field.layout == "padded" else None,
        )
    traits = renderer.tokenizer.traits
    return layout_settings_of(field, "right" if field.shift else traits.padding_side, traits.first_position)

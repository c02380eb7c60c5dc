"""What all streams of tokens share: their layout options, and the way from stored ids to a model's inputs."""

from __future__ import annotations

import copy
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from plait._core.arguments import require_count, require_one_of
from plait._core.arrays import Arrays, ragged_in
from plait._core.errors import SpecError
from plait._core.footprint import Footprint
from plait._core.padding import IGNORED, padded_width
from plait._core.prefixes import Sequences
from plait._core.ragged import Array, Ragged, starts_and_lengths
from plait._core.randomness import Epoch
from plait._core.trie import Sharing
from plait._encoding.fields.field import BuiltInField
from plait._encoding.fields.node import BatchContext, Node, Placement, Request, as_stored
from plait._encoding.fields.streams.names import StreamArrayNames
from plait._encoding.layouts import Layout, LayoutSettings, Packed
from plait._encoding.text.rendered import Kind
from plait._encoding.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from plait._encoding.fields.streams.choices import Choices
    from plait._encoding.fields.streams.chunks import ChunkedContext

LAYOUT_OPTIONS = ("padding_side", "pad_to_multiple_of", "width", "position_ids", "first_position")


@dataclass(frozen=True, kw_only=True)
class Stream(BuiltInField):
    """The options of every stream.

    Args:
        max_length: The most tokens that a row may have, special tokens included. By default the tokenizer's limit.
        too_long: Whether a row over that limit is "cut", or its record left out with a counted "skip".
        layout: "padded", "packed", or `Packed(...)` with options.
        padding_side: By default the tokenizer's.
        pad_to_multiple_of: Round the batch's width up to a multiple of this.
        width: Give every batch this width. For a padded stream it is also the default `max_length`.
        position_ids: Whether a padded stream has them. By default it does when it is padded on the left.
        first_position: A row's first position id. By default 0, or what the RoBERTa family counts from.
    """

    max_length: int | None = None
    layout: Literal["padded", "packed"] | Packed = "padded"
    padding_side: Literal["left", "right"] | None = None
    pad_to_multiple_of: int | None = None
    width: int | None = None
    position_ids: bool | None = None
    first_position: int | None = None
    too_long: Literal["cut", "skip"] = "cut"

    def __post_init__(self) -> None:
        for name in ("max_length", "pad_to_multiple_of", "width"):
            require_count(name, getattr(self, name), optional=True)
        require_count("first_position", self.first_position, least=0, optional=True)
        require_one_of("padding_side", self.padding_side, (None, "left", "right"))
        require_one_of("too_long", self.too_long, ("cut", "skip"))
        if not isinstance(self.layout, Packed):
            require_one_of("layout", self.layout, ("padded", "packed"))
        elif self.layout.rows and not (self.width or self.max_length):
            raise SpecError(f"Packed(rows={self.layout.rows}) needs the rows' width. Pass width= or max_length=.")
        if self.width and self.width % (self.pad_to_multiple_of or 1):
            raise SpecError(f"width={self.width} is no multiple of pad_to_multiple_of={self.pad_to_multiple_of}.")
        if self.width and (self.max_length or 0) > self.width:
            raise SpecError(f"max_length={self.max_length} does not fit width={self.width}. Lower it, or leave it out.")


@as_stored.register
def without_layout(field: Stream) -> Stream:
    stored = copy.copy(field)  # `replace` would call the `__init__` of a user's subclass
    vars(stored).update(dict.fromkeys(LAYOUT_OPTIONS), max_length=limit_of(field), layout="padded")
    return stored


def limit_of(field: Stream) -> int | None:
    """Return the most tokens that a row may have: `max_length`, or else the width or the tokenizer's limit."""
    tokenizer = getattr(field, "tokenizer", None)
    defaults = [field.width, tokenizer.max_length if tokenizer else None]
    return field.max_length or min(filter(None, defaults), default=None)


def layout_settings_of(field: Stream, default_side: str = "right", default_first_position: int = 0) -> LayoutSettings:
    packed = Packed() if field.layout == "packed" else field.layout
    left = (field.padding_side or default_side) == "left"
    first_position = default_first_position if field.first_position is None else field.first_position
    if isinstance(packed, Packed):
        width = field.width
        if packed.rows and not width:
            width = padded_width(np.array([field.max_length]), field.pad_to_multiple_of)
        return LayoutSettings(left, field.pad_to_multiple_of, width, first_position, packed)
    has_positions = left if field.position_ids is None else field.position_ids
    return LayoutSettings(left, field.pad_to_multiple_of, field.width, first_position if has_positions else None)


class StreamRows(NamedTuple):
    """One stream's rows in a batch: their stored rows, where their tokens start in the store, and their layout."""

    stored: Array
    starts: Array
    layout: Layout


class StreamNode(Node):
    """A field whose rows are tokens. It stores them end to end, and lays them out padded or packed.

    Attributes:
        inputs, extras: The keys of its dict in the batch that are for the model, and those that are not.
        shift: 1 if the last stored token of a row is only a label, and else 0.
        is_prompt: Whether this is inference, and the rows end before their answer.
        is_masked: Whether its labels are tokens that it hides.
        borrows: The streams beside it whose tokens its template holds.
        tokenizer, context, choices: None for a stream with no text, no slot with chunks, or no slot with choices.
    """

    field: Stream
    layout: LayoutSettings
    pad_id: int
    inputs: tuple[str, ...]
    extras: tuple[str, ...] = ()
    shift = 0
    is_prompt = False
    is_masked = False
    borrows: tuple[str, ...] = ()
    tokenizer: Tokenizer | None = None
    context: ChunkedContext | None = None
    choices: Choices | None = None

    def __init__(self, field: Stream, where: Placement) -> None:
        super().__init__(where)
        self.field, self.limit, self.names = field, limit_of(field), StreamArrayNames(self.path)

    @property
    def prompt(self) -> list[int]:
        """The ids of the words that open every row, tokenized by themselves, with what the tokenizer puts in front."""
        return []

    @property
    def tells_equal_tokens_apart(self) -> bool:
        """Whether it has type ids or positions of its own, by which rows with equal `sequences` may still differ."""
        return not {"token_type_ids", "position_ids"}.isdisjoint(set(self.inputs) - set(self.layout_keys()))

    @property
    def has_labels(self) -> bool:
        return "labels" in self.inputs or "shift_labels" in self.inputs

    def slot_of(self, request: Request) -> str | None:
        """Return the column that another field's spans or words are in. None for a stream of ready tokens."""
        return request.slot

    def stored_rows(self, arrays: Arrays, rows: Array) -> Array:
        return arrays[self.names.ref].take(rows).astype(np.int64)

    def as_drawn(self, arrays: Arrays, rows: Array, epoch: Epoch, seed: int) -> tuple[Arrays, Array]:
        """Return arrays that hold the rows as that epoch crops them, and their stored rows in those."""
        return arrays, self.stored_rows(arrays, rows)

    def starts_and_lengths(self, arrays: Arrays, stored: Array) -> tuple[Array, Array]:
        """Return where each stored row's inputs start among the ids, and how many they are."""
        starts, lengths = starts_and_lengths(arrays[self.names.offsets], stored)
        return starts, lengths - 1 if self.shift else lengths

    def sequences(self, arrays: Arrays, stored: Array) -> Sequences:
        """Return the stored rows as numbers that are equal just where a model's inputs are."""
        return Sequences(arrays[self.names.ids], *self.starts_and_lengths(arrays, stored))

    def has_tokens(self, arrays: Arrays) -> bool:
        return True

    def content_keys(self, arrays: Arrays, rows: Array) -> Array:
        if self.row_bounds:
            return arrays[self.names.record_key].take(rows)
        return arrays[self.names.key].take(self.stored_rows(arrays, rows))

    def footprints(self, arrays: Arrays, rows: Array, epoch: Epoch | None, seed: int) -> dict[str, Footprint]:
        stored = self.stored_rows(arrays, rows)
        _, lengths = self.starts_and_lengths(arrays, stored)
        footprints = {self.path: self.layout.footprint(np.ones_like(lengths), lengths, lengths)}
        if self.context:
            footprints[self.context.path] = self.context.footprint(arrays, stored)
        return footprints

    def lay_out_ids(self, rows: Array, batch: BatchContext, out: dict[str, Any]) -> StreamRows:
        """Add the stream's dict to `out`, with `input_ids` and what tells a model where the rows are."""
        stored = self.stored_rows(batch.arrays, rows)
        starts, lengths = self.starts_and_lengths(batch.arrays, stored)
        layout = batch.layouts[self.path] = self.layout.for_lengths(lengths)
        input_ids = layout.fill(batch.arrays[self.names.ids], starts, self.pad_id)
        out[self.name] = {"input_ids": input_ids, **layout.structure()}
        return StreamRows(stored, starts, layout)

    def layout_keys(self) -> tuple[str, ...]:
        """List the keys that `lay_out_ids` adds."""
        return ("input_ids", *self.layout.for_lengths(np.zeros(0, np.int64)).structure())

    # What `inspect` asks.

    @property
    def sharing(self) -> Sharing:
        """Which tokens its likely model could compute once for several rows."""
        return "rows"

    def label_finder(self, arrays: Arrays) -> Callable[[Array | slice], Array] | None:
        """Return a function that says which of some indices into the ids are labels. None if there are no labels."""
        return None

    def token_kinds(self, arrays: Arrays, indices: Array, texts: Sequence[str]) -> Array:
        """Return what made each token of one row, labels aside. `texts` are those tokens, decoded."""
        return np.full(len(indices), Kind.CONTENT)

    @abstractmethod
    def are_blank(self, arrays: Arrays, stored: Array) -> Array:
        """Say for each row whether it has no text of its record, an answer aside."""

    def cuts(self, arrays: Arrays, stored: Array) -> Ragged:
        return ragged_in(arrays, self.names.cuts).take(stored)

    def lost_tokens(self, arrays: Arrays, stored: Array) -> Array:
        cuts = self.cuts(arrays, stored)
        lost = self.context.lost_placeholders(arrays, stored, cuts) if self.context else cuts.values[:, 1]
        return Ragged(lost, cuts.offsets).reduce(np.add, np.int64)

    def right_choices(self, arrays: Arrays, stored: Array) -> Array:
        """For a stream with `choices`, return each row's number among them, or -1."""
        return arrays[self.names.gold][stored, 0]


def ignore_false_targets(labels: Array, layout: Layout, *, filler: bool, shifted: bool) -> Array:
    """Set to -100 all labels of a filler, and a row's first label if padding or another record would predict it."""
    if filler:
        labels[:] = IGNORED
    elif layout.follows_other_tokens and not shifted:
        sequences = layout.lengths.nonzero()[0]
        labels[layout.locate(sequences, np.zeros_like(sequences))] = IGNORED
    return labels

"""What all streams of tokens share: their layout options, and the way from stored ids to a model's inputs."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from plait._core.arguments import require_count, require_one_of
from plait._core.arrays import Arrays, ragged_in
from plait._core.errors import SpecError
from plait._core.footprint import Footprint
from plait._core.padding import IGNORED
from plait._core.ragged import Array, Ragged, starts_and_lengths
from plait._core.randomness import Epoch
from plait._core.trie import Sharing
from plait._encoding.fields.node import BatchContext, Field, FieldPath, Node
from plait._encoding.fields.stream_columns import StreamColumns
from plait._encoding.layouts import Layout, LayoutSettings, Packed
from plait._encoding.text.rendered import Kind
from plait._encoding.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from plait._encoding.fields.choices import Choices
    from plait._encoding.fields.chunks import ChunkedContext

_OF_THE_LAYOUT = ("padding_side", "pad_to_multiple_of", "width", "position_ids", "first_position")


@dataclass(frozen=True, kw_only=True)
class Stream(Field):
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
        if self.width and self.width % (self.pad_to_multiple_of or 1):
            raise SpecError(f"width={self.width} is no multiple of pad_to_multiple_of={self.pad_to_multiple_of}.")
        if self.width and (self.max_length or 0) > self.width:
            raise SpecError(f"max_length={self.max_length} does not fit width={self.width}. Lower it, or leave it out.")

    def _as_stored(self) -> Stream:
        stored = copy.copy(self)  # `replace` would call the `__init__` of a user's subclass
        vars(stored).update(dict.fromkeys(_OF_THE_LAYOUT), max_length=self._limit(), layout="padded")
        return stored

    def _limit(self) -> int | None:
        return self.max_length or self.width

    def _layout(self, side: str = "right", first_position: int = 0) -> LayoutSettings:
        packed = self.layout if isinstance(self.layout, Packed) else Packed() if self.layout == "packed" else None
        left = (self.padding_side or side) == "left"
        first = first_position if self.first_position is None else self.first_position
        numbered = packed or (left if self.position_ids is None else self.position_ids)
        return LayoutSettings(left, self.pad_to_multiple_of, self.width, first if numbered else None, packed)


class StreamNode(Node):
    """A field whose rows are tokens. It stores them end to end, and lays them out padded or packed.

    Attributes:
        inputs, extras: The keys of its dict in the batch that are for the model, and those that are not.
        shift: 1 if the last stored token is only a label.
        is_prompt: Whether this is inference, and the rows end before their answer.
        served: Whether a sibling field stands on this one.
        tokenizer, context, choices: None for a stream with no text, no slot with chunks, or none with choices.
    """

    layout: LayoutSettings
    limit: int | None
    pad_id: int
    inputs: tuple[str, ...]
    extras: tuple[str, ...] = ()
    shift = 0
    served = False
    is_prompt = False
    tokenizer: Tokenizer | None = None
    context: ChunkedContext | None = None
    choices: Choices | None = None

    def __init__(self, where: FieldPath) -> None:
        super().__init__(where)
        self.names = StreamColumns(self.path)

    @property
    def prompt(self) -> list[int]:
        """The ids of the words that open every row, tokenized by themselves, with what the tokenizer puts in front."""
        return []

    def serve(self, sibling: Node) -> None:
        if self.row_bounds and isinstance(sibling, StreamNode):
            raise SpecError(f"{sibling.name!r} cannot borrow the tokens of {self.name!r}, which has several rows.")
        self.served = True

    def stored_rows(self, columns: Arrays, rows: Array) -> Array:
        return columns[self.names.ref].take(rows).astype(np.int64)

    def spans(self, columns: Arrays, stored: Array) -> tuple[Array, Array]:
        """Where each stored row's inputs start among the ids, and how many they are."""
        starts, lengths = starts_and_lengths(columns[self.names.offsets], stored)
        return starts, lengths - 1 if self.shift else lengths

    def content_keys(self, columns: Arrays, rows: Array) -> Array:
        if self.row_bounds:
            return columns[self.names.record_key].take(rows)
        return columns[self.names.key].take(self.stored_rows(columns, rows))

    def footprints(self, columns: Arrays, rows: Array, epoch: Epoch | None, seed: int) -> dict[str, Footprint]:
        stored = self.stored_rows(columns, rows)
        _, lengths = self.spans(columns, stored)
        footprints = {self.path: self.layout.footprint(np.ones_like(lengths), lengths, lengths)}
        return footprints | ({self.context.path: self.context.footprint(columns, stored)} if self.context else {})

    def lay_out(self, rows: Array, batch: BatchContext, out: dict[str, Any]) -> None:
        stored = self.stored_rows(batch.columns, rows)
        starts, lengths = self.spans(batch.columns, stored)
        canvas = batch.canvases[self.path] = self.layout.canvas(lengths)
        stream = out[self.name] = {"input_ids": canvas.fill(batch.columns[self.names.ids], starts, self.pad_id)}
        stream.update(canvas.structure())
        self._lay_out_rest(stored, starts, canvas, batch, out)

    def _lay_out_rest(
        self, stored: Array, starts: Array, canvas: Layout, batch: BatchContext, out: dict[str, Any]
    ) -> None:
        """Add what the stream has besides its ids."""

    def _structure_keys(self) -> tuple[str, ...]:
        return ("input_ids", *self.layout.canvas(np.zeros(0, np.int64)).structure())

    def _as_labels(self, labels: Array, canvas: Layout, batch: BatchContext) -> Array:
        if batch.filler:
            labels[:] = IGNORED
        elif canvas.follows_other_tokens and not self.shift:  # padding or another record must predict no first token
            sequences = canvas.lengths.nonzero()[0]
            labels[canvas.locate(sequences, np.zeros_like(sequences))] = IGNORED
        return labels

    # What `inspect` asks.

    @property
    def sharing(self) -> Sharing:
        """Which tokens its likely model could compute once for several rows."""
        return "rows"

    def label_finder(self, columns: Arrays) -> Callable[[Array], Array] | None:
        """A function that says which of some places among the ids are labels. None if the stream has no labels."""
        return None

    def token_kinds(self, columns: Arrays, places: Array, texts: Sequence[str]) -> Array:
        """What made one row's tokens, labels aside. `texts` spell them."""
        return np.full(len(places), Kind.CONTENT)

    def are_blank(self, columns: Arrays, stored: Array) -> Array:
        """Whether each row has no text of its record, an answer aside."""
        return np.zeros(len(stored), np.bool_)

    def cuts(self, columns: Arrays, stored: Array) -> Ragged:
        return ragged_in(columns, self.names.cuts).take(stored)

    def lost_tokens(self, columns: Arrays, stored: Array) -> Array:
        cuts = self.cuts(columns, stored)
        lost = self.context.in_placeholders(columns, stored, cuts) if self.context else cuts.values[:, 1]
        return Ragged(lost, cuts.offsets).reduce(np.add, np.int64)

    def right_choices(self, columns: Arrays, stored: Array) -> Array:
        """For a stream with `choices`, each row's number among them, or -1."""
        return columns[self.names.gold][stored, 0]

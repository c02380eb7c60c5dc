"""What all streams of tokens share: their layout options, and the way from stored ids to a model's inputs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from plait._core.columns import Columns
from plait._core.errors import SpecError, require_count, require_one_of
from plait._core.padding import IGNORED
from plait._core.ragged import Array, extents
from plait._fields.node import Extent, Field, Node, Scene, Site
from plait._layouts import Canvas, Layout, Packed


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

    def _limit(self, default: int | None) -> int | None:
        return self.max_length or min(filter(None, (default, self.width)), default=None)

    def _layout(self, side: str = "right", first_position: int = 0) -> Layout:
        packed = self.layout if isinstance(self.layout, Packed) else Packed() if self.layout == "packed" else None
        left = (self.padding_side or side) == "left"
        first = first_position if self.first_position is None else self.first_position
        numbered = packed or (left if self.position_ids is None else self.position_ids)
        return Layout(left, self.pad_to_multiple_of, self.width, first if numbered else None, packed)


class StreamNode(Node):
    """Stores `ids` and a `key` for each distinct row, and `cuts`: place, tokens lost and the first lost ids.

    Attributes:
        inputs: The keys of its dict in the batch.
        shift: 1 if the last stored token is only a label.
        served: Whether a sibling field stands on this one.
    """

    layout: Layout
    limit: int | None
    pad_id: int
    inputs: tuple[str, ...]
    shift = 0
    served = False

    def __init__(self, site: Site) -> None:
        super().__init__(site)
        self._ids, self._offsets, self._ref = f"{self.path}.ids", f"{self.path}.ids.offsets", f"{self.path}.ref"

    def serve(self, sibling: Node) -> None:
        self.served = True

    def stored_rows(self, columns: Columns, rows: Array) -> Array:
        return columns[self._ref].take(rows).astype(np.int64)

    def content_keys(self, columns: Columns, rows: Array) -> Array:
        return columns[f"{self.path}.key"].take(self.stored_rows(columns, rows))

    def extents(self, columns: Columns, rows: Array) -> Iterator[tuple[str, Extent]]:
        lengths = extents(columns[self._offsets], self.stored_rows(columns, rows))[1] - self.shift
        yield self.path, Extent(self.layout, np.ones_like(lengths), lengths, lengths)

    def lay_out(self, rows: Array, scene: Scene, out: dict[str, Any]) -> None:
        stored = self.stored_rows(scene.columns, rows)
        starts, lengths = extents(scene.columns[self._offsets], stored)
        canvas = scene.canvases[self.path] = self.layout.canvas(lengths - 1 if self.shift else lengths)
        stream = out[self.name] = {"input_ids": canvas.fill(scene.columns[self._ids], starts, self.pad_id)}
        stream.update(canvas.structure())
        self._lay_out_rest(stored, starts, canvas, scene, out)

    def _lay_out_rest(self, stored: Array, starts: Array, canvas: Canvas, scene: Scene, out: dict[str, Any]) -> None:
        """Add what the stream has besides its ids."""

    def _structure_keys(self) -> tuple[str, ...]:
        return ("input_ids", *self.layout.canvas(np.zeros(0, np.int64)).structure())

    def _as_labels(self, labels: Array, canvas: Canvas, scene: Scene) -> Array:
        if scene.filler:
            labels[:] = IGNORED
        elif canvas.follows_other_tokens and not self.shift:  # padding or another record must predict no first token
            sequences = canvas.lengths.nonzero()[0]
            labels[canvas.locate(sequences, np.zeros_like(sequences))] = IGNORED
        return labels


CUT_PREVIEW = 6


def cuts_column(cuts: list[Any]) -> Array:
    """A row for each (place, tokens lost, their ids)."""
    table = np.full((len(cuts), 2 + CUT_PREVIEW), -1, np.int32)
    for row, (place, count, ids) in zip(table, cuts, strict=True):
        preview = ids[:CUT_PREVIEW]
        row[0], row[1], row[2 : 2 + len(preview)] = place, count, preview
    return table

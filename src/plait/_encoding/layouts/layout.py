"""A stream's layout options, and the canvas that they give for one batch."""

from __future__ import annotations

from dataclasses import dataclass

from plait._core.footprint import Footprint
from plait._core.ragged import Array
from plait._encoding.layouts.packed import Packed, PackedLayout
from plait._encoding.layouts.padded import PaddedLayout

__all__ = ["Layout", "LayoutSettings", "Packed"]

Layout = PaddedLayout | PackedLayout


@dataclass(frozen=True)
class LayoutSettings:
    """`first_position` is None for a padded stream without position ids."""

    left: bool = False
    multiple: int | None = None
    width: int | None = None
    first_position: int | None = None
    packed: Packed | None = None

    def for_lengths(self, lengths: Array) -> Layout:
        if self.packed:
            return PackedLayout(lengths, self.packed, self.multiple, self.width, self.first_position or 0)
        return PaddedLayout(lengths, self.left, self.multiple, self.width, self.first_position)

    def footprint(self, rows: Array, longest: Array, tokens: Array) -> Footprint:
        max_rows = self.packed.max_rows if self.packed else None
        return Footprint(rows, longest, tokens, self.packed is not None, self.multiple, self.width, max_rows)

"""The options that every recipe hands on to its streams."""

from __future__ import annotations

from typing import Literal, TypedDict

from plait._core.errors import SpecError
from plait._layouts import Packed

Layout = Literal["padded", "packed"] | Packed


class PaddingOptions(TypedDict, total=False):
    padding_side: Literal["left", "right"]
    pad_to_multiple_of: int
    width: int
    position_ids: bool
    first_position: int


class LayoutOptions(PaddingOptions, total=False):
    layout: Layout


def refuse_packing(options: LayoutOptions) -> None:
    if options.get("layout", "padded") != "padded":
        raise SpecError("An encoder-decoder cannot keep packed records apart. Leave it padded, and use ops.apply.")


def literal(text: str) -> str:
    """Text for a template, with its braces escaped."""
    return text.replace("{", "{{").replace("}", "}}")

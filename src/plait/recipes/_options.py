"""The options that every recipe hands on to its streams."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, TypedDict

from plait._core.errors import SpecError
from plait._encoding.layouts import Packed
from plait._encoding.text.tokenizer import Tokenizer

Layout = Literal["padded", "packed"] | Packed


class PaddingOptions(TypedDict, total=False):
    padding_side: Literal["left", "right"]
    pad_to_multiple_of: int
    width: int
    position_ids: bool
    first_position: int
    too_long: Literal["cut", "skip"]


class LayoutOptions(PaddingOptions, total=False):
    layout: Layout


class ChatOptions(LayoutOptions, total=False):
    template_kwargs: Mapping[str, Any] | None
    date: str | None


def refuse_packing(options: LayoutOptions) -> None:
    if options.get("layout", "padded") != "padded":
        raise SpecError("An encoder-decoder cannot keep packed records apart. Leave it padded, and use plait.compact.")


def literal(text: str) -> str:
    """Text for a template, with its braces escaped."""
    return text.replace("{", "{{").replace("}", "}}")


def is_causal(tok: Tokenizer) -> bool:
    """An encoder's tokenizer ends each text with a special token."""
    return not tok.frames["single"].ids[-1]


def before_answer(prompt: str) -> str:
    """The template of a prompt, with a space at its end unless it has one."""
    return prompt if prompt[-1:].isspace() else f"{prompt} "

"""The types of the options that recipes share, and their help. Recipes import this module only for the type checker."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, TypedDict

from plait._encoding.fields import Value
from plait._encoding.layouts import Packed
from plait._encoding.text.slot import Escape
from plait._encoding.text.tokenizer import TokenizerLike

__all__ = ["HELP", "ChatOptions", "Escape", "Layout", "LayoutOptions", "PaddingOptions", "TokenizerLike", "Value"]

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


HELP = {
    "tok": "A hub name, a folder or a fast transformers tokenizer.",
    "keep": "Columns to hand on as they are, in `batch.info.raw`.",
    "escape": 'Whether a control token\'s name in a text stays text. "always" also accepts text that looks templated.',
    "chat_template": "A Jinja template to use in place of the tokenizer's, or the name of one of the tokenizer's.",
    "template_kwargs": "Variables for the chat template.",
    "date": 'The day for a chat template that prints today\'s, such as "2026-01-31".',
    "allow_dropped": 'What the chat template may leave out: "reasoning", "system", "text" or "schema".',
    "layout": '"padded", or "packed" to put several records in one row. `Packed(rows=8)` gives eight such rows.',
    "padding_side": 'Pad on the "left" or on the "right".',
    "pad_to_multiple_of": "Round the batch's width up to a multiple of this.",
    "width": "Give every batch this width.",
    "position_ids": "Whether a padded stream has position ids. By default it does when it is padded on the left.",
    "first_position": "A row's first position id. By default 0, or what the RoBERTa family counts from.",
    "too_long": 'Whether a row over its limit is "cut", or its record is left out with a counted "skip".',
}
"""What is added to the `Args:` section of each recipe that takes one of these options."""

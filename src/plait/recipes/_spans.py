"""Recipes that find things in a text of any length: its words' tags, or a question's answer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Unpack

import plait

if TYPE_CHECKING:
    from plait._encoding.text.slot import Escape
    from plait._encoding.text.tokenizer import TokenizerLike
    from plait.recipes._options import LayoutOptions


def tagging(
    tok: TokenizerLike,
    *,
    words: str = "tokens",
    tags: str = "tags",
    classes: Sequence[str] | None = None,
    max_length: int | None = None,
    overlap: int = 0,
    offsets: bool = False,
    keep: Sequence[str] = (),
    escape: Escape = True,
    **options: Unpack[LayoutOptions],
) -> plait.Spec:
    """Tag words, from lists or a CoNLL file. A batch has the model's inputs, and `labels` on each word's first token.

    Args:
        words: The column with the list of words.
        tags: The column with a tag for each word.
        classes: The tags' names, in the order of their numbers. By default `prepare` finds and sorts them; prepare the
            other splits with that dataset's `spec`.
        max_length: The most tokens in a row, by default the tokenizer's limit. A longer text becomes several rows.
        overlap: The number of tokens that a row repeats from the row before it.
        offsets: Add the `offsets` and `word_ids` that `ops.entities` takes. Inference always has them.
    """
    slots = {words: plait.Slot(cut="window", overlap=overlap)}
    text = plait.Text(
        f"{{{words}}}", tok, max_length=max_length, slots=slots, offsets=offsets, escape=escape, **options
    )
    fields = {"text": text, "labels": plait.Tags(tags, "text", classes=classes)}
    return plait.Spec(fields, main="text", keep=keep, adapter=plait.adapters.tagging(words=words, tags=tags))


def extraction(
    tok: TokenizerLike,
    *,
    max_length: int = 384,
    overlap: int = 128,
    offsets: bool = False,
    keep: Sequence[str] = (),
    escape: Escape = True,
    **options: Unpack[LayoutOptions],
) -> plait.Spec:
    """Find a question's answer in its context. A batch has the model's inputs, `start_positions` and `end_positions`.

    It reads `question`, `context` and `answers`, or SQuAD's files. Each row is the question and a window of the
    context. Both positions are 0 in a window without the answer.

    Args:
        max_length: The most tokens in a row.
        overlap: The number of tokens that a window repeats from the window before it.
        offsets: Add the `offsets` that `ops.best_span` takes. Inference always has them.
    """
    slots = {"question": plait.Slot(cut="never"), "context": plait.Slot(cut="window", overlap=overlap)}
    options.setdefault("padding_side", "right")
    text = plait.Text(
        "{question}",
        tok,
        pair="{context}",
        max_length=max_length,
        slots=slots,
        offsets=offsets,
        escape=escape,
        **options,
    )
    fields = {"text": text, "answer": plait.Answer("answers", "text", slot="context")}
    return plait.Spec(fields, main="text", keep=keep, adapter=plait.adapters.extraction())

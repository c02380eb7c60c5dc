"""Finding things in a text of any length: its words' tags, or a question's answer."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

from plait._core.arguments import suggests_options
from plait._encoding.fields import Answer, Tags, Text
from plait._encoding.spec import Spec
from plait._encoding.text.slot import Escape, Slot
from plait._encoding.text.tokenizer import TokenizerLike
from plait._input.adapters import Adapter
from plait.recipes._options import LayoutOptions


@suggests_options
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
) -> Spec:
    """The main stream with `labels` on each word's first token, from lists of words and tags, or a CoNLL file.

    Without `classes`, `prepare` finds the tags' names and sorts them. Prepare the other splits with that dataset's
    `spec`. In inference, or with `offsets`, the batch has the `offsets` and `word_ids` that `ops.entities` takes.
    """
    slots = {words: Slot(cut="window", overlap=overlap)}
    fields = {
        "text": Text(
            f"{{{words}}}", tok, max_length=max_length, slots=slots, offsets=offsets, escape=escape, **options
        ),
        "labels": Tags(tags, "text", classes=classes),
    }
    return Spec(fields, main="text", keep=keep, adapter=Adapter("tagging", {"words": words, "tags": tags}))


@suggests_options
def extraction(
    tok: TokenizerLike,
    *,
    max_length: int = 384,
    overlap: int = 128,
    offsets: bool = False,
    keep: Sequence[str] = (),
    escape: Escape = True,
    **options: Unpack[LayoutOptions],
) -> Spec:
    """The main stream with `start_positions` and `end_positions`, from `question`, `context` and `answers`, or SQuAD.

    Each row is the question and a window of the context. The positions are 0 in a window without the answer. In
    inference, or with `offsets`, the batch has the `offsets` that `ops.best_span` takes.
    """
    slots = {"question": Slot(cut="never"), "context": Slot(cut="window", overlap=overlap)}
    options.setdefault("padding_side", "right")
    fields = {
        "text": Text(
            "{question}",
            tok,
            pair="{context}",
            max_length=max_length,
            slots=slots,
            offsets=offsets,
            escape=escape,
            **options,
        ),
        "answer": Answer("answers", "text", slot="context"),
    }
    return Spec(fields, main="text", keep=keep, adapter=Adapter("extraction"))

"""Recipes for plain text: to embed or classify, to learn a language from, or to turn into another text."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Unpack

import plait

if TYPE_CHECKING:
    from plait._encoding.text.slot import Escape
    from plait._encoding.text.tokenizer import TokenizerLike
    from plait.recipes._options import LayoutOptions


def text(
    tok: TokenizerLike,
    *,
    template: str = "{text}",
    pair: str | None = None,
    max_length: int | None = None,
    label: str | None = None,
    label_dtype: str = "int64",
    keep: Sequence[str] = (),
    classes: Sequence[str] | None = None,
    escape: Escape = True,
    **options: Unpack[LayoutOptions],
) -> plait.Spec:
    """Embed or classify texts. A batch has the model's inputs, and `labels` if `label` names a column.

    Args:
        template: The text, as a template over the record's columns.
        pair: A template for the second segment of a pair.
        max_length: The most tokens in a row. By default the tokenizer's limit.
        label: The column of labels: numbers, class names, or lists of names, which give vectors of zeros and ones.
        label_dtype: The labels' type, such as "float32" for regression.
        classes: The class names, in the order of their numbers. By default `prepare` finds and sorts them, or takes
            a ClassLabel's, and the dataset's `spec` holds them.
    """
    if classes is not None and label is None:
        raise plait.SpecError("classes are those of a label. Name its column with label=.")
    stream = plait.Text(template, tok, pair=pair, max_length=max_length, escape=escape, **options)
    fields: dict[str, Any] = {"text": stream}
    if label is not None:
        fields["labels"] = plait.Value(label, label_dtype, classes=classes, find_classes=True)
    return plait.Spec(fields, main="text", keep=keep)


def pretraining(
    tok: TokenizerLike,
    *,
    max_length: int,
    overlap: int = 0,
    add_eos: bool = True,
    escape: Escape = True,
    keep: Sequence[str] = (),
    **options: Unpack[LayoutOptions],
) -> plait.Spec:
    """Train a causal language model on `text`, on a text file's lines, or on files of token ids.

    A batch has the model's inputs and `labels`. Every token after a document's first is a target once.
    `layout="packed"` saves the padding, on a model that keeps a pack's documents apart.

    Args:
        max_length: The most tokens in a row. A longer document becomes several rows, called windows.
        overlap: The number of tokens that a window repeats from the window before it, as context.
        add_eos: Put the end token after each document, and learn it.
    """
    slots = {"text": plait.Slot(cut="window", overlap=overlap, escape=escape)}
    stream = plait.Text("{text}", tok, max_length=max_length, slots=slots, supervise=True, add_eos=add_eos, **options)
    return plait.Spec({"text": stream}, keep=keep, adapter=plait.adapters.documents())


def masked_lm(
    tok: TokenizerLike,
    *,
    rate: float = 0.15,
    whole_word: bool = False,
    max_length: int | None = None,
    overlap: int = 0,
    escape: Escape = True,
    keep: Sequence[str] = (),
    **options: Unpack[LayoutOptions],
) -> plait.Spec:
    """Train a masked language model on `text`, or on a text file's lines. A batch has the model's inputs and `labels`.

    The masks are drawn afresh each epoch. In inference a "[MASK]" in the text is that token, for the model to fill in.

    Args:
        rate: The share of tokens to predict.
        whole_word: Mask all the tokens of a word together.
        max_length: The most tokens in a row, by default the tokenizer's limit. A longer document becomes several rows.
        overlap: The number of tokens that a row repeats from the row before it.
    """
    slots = {"text": plait.Slot(cut="window", overlap=overlap, escape=escape)}
    masking = plait.Masking(rate, whole_word=whole_word)
    stream = plait.Text("{text}", tok, max_length=max_length, slots=slots, masking=masking, **options)
    return plait.Spec({"text": stream}, keep=keep, adapter=plait.adapters.documents())


def seq2seq(
    tok: TokenizerLike,
    *,
    source: str = "source",
    target: str = "target",
    source_max_length: int | None = None,
    target_max_length: int | None = None,
    prefix: str = "",
    keep: Sequence[str] = (),
    escape: Escape = True,
    **options: Unpack[LayoutOptions],
) -> plait.Spec:
    """Train an encoder-decoder. A batch has `input_ids` and `attention_mask` for the source, and `labels`.

    Args:
        source: The column with the encoder's text.
        target: The column with the text to write.
        source_max_length: The most tokens in a source. By default the tokenizer's limit.
        target_max_length: The most tokens in a target. By default the tokenizer's limit.
        prefix: Text to put before each source, such as "summarize: ".
    """
    if options.get("layout", "padded") != "padded":
        raise plait.SpecError(
            "An encoder-decoder cannot keep packed records apart. Leave it padded, and use plait.compact."
        )
    template = prefix.replace("{", "{{").replace("}", "}}") + f"{{{source}}}"
    inputs = plait.Text(template, tok, max_length=source_max_length, escape=escape, **options)
    labels = plait.Text(
        f"{{{target}}}",
        inputs.tokenizer,
        max_length=target_max_length,
        special_tokens="target",
        add_eos=True,
        supervise=True,
        escape=escape,
        **options | {"padding_side": "right"},
    )
    outputs = {"input_ids": "input_ids", "attention_mask": "attention_mask", "labels": "target.labels"}
    return plait.Spec({"source": inputs, "target": labels}, main="source", outputs=outputs, keep=keep)

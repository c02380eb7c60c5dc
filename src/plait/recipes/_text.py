"""One text a record."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

from plait._core.arguments import suggests_options
from plait._core.errors import SpecError
from plait._encoding.fields import Text, Value
from plait._encoding.fields.field import Field
from plait._encoding.spec import Spec
from plait._encoding.text.slot import Escape
from plait._encoding.text.tokenizer import TokenizerLike
from plait.recipes._options import LayoutOptions


@suggests_options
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
) -> Spec:
    """For embedding a corpus, or classifying: the main stream, and `labels` from the column `label` if one is named.

    A label is a number, a class's name, or a list of names, which gives a vector of zeros and ones. Without `classes`,
    `prepare` finds the names and sorts them, or takes a ClassLabel's. The dataset's `spec` holds them.
    """
    if classes is not None and label is None:
        raise SpecError("classes are those of a label. Name its column with label=.")
    fields: dict[str, Field] = {"text": Text(template, tok, pair=pair, max_length=max_length, escape=escape, **options)}
    if label is not None:
        fields["labels"] = Value(label, label_dtype, classes=classes, find_classes=True)
    return Spec(fields, main="text", keep=keep)

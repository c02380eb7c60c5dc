"""One text a record."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

from plait._core.options import suggests_options
from plait._fields import Text, Value
from plait._fields.node import Field
from plait._spec import Spec
from plait._text.tokenizer import TokenizerLike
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
    **options: Unpack[LayoutOptions],
) -> Spec:
    """For embedding a corpus, or classifying: the main stream, and `labels` from the column `label` if one is named."""
    fields: dict[str, Field] = {"text": Text(template, tok, pair=pair, max_length=max_length, **options)}
    if label is not None:
        fields["labels"] = Value(label, label_dtype)
    return Spec(fields, main="text", keep=keep)

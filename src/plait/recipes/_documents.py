"""Documents of any length, to learn a language from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

from plait._core.arguments import suggests_options
from plait._encoding.fields import Masking, Text
from plait._encoding.spec import Spec
from plait._encoding.text.slot import Escape, Slot
from plait._encoding.text.tokenizer import TokenizerLike
from plait._input.adapters import Adapter
from plait.recipes._options import LayoutOptions


@suggests_options
def pretraining(
    tok: TokenizerLike,
    *,
    max_length: int,
    overlap: int = 0,
    add_eos: bool = True,
    escape: Escape = True,
    keep: Sequence[str] = (),
    **options: Unpack[LayoutOptions],
) -> Spec:
    """The main stream with `labels`, from `text` or a text file's lines, in windows of `max_length`.

    Every token after a document's first is a target once, and so is the end token that `add_eos` puts after it.
    `layout="packed"` saves the padding, on a model that keeps a pack's documents apart.
    """
    slots = {"text": Slot(cut="window", overlap=overlap, escape=escape)}
    stream = Text("{text}", tok, max_length=max_length, slots=slots, supervise=True, add_eos=add_eos, **options)
    return Spec({"text": stream}, keep=keep, adapter=Adapter("documents"))


@suggests_options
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
) -> Spec:
    """The main stream with `labels`, from `text` or a text file's lines, in windows. It is masked afresh each epoch.

    In inference a "[MASK]" in the text is that token, which the model is to fill in.
    """
    slots, masking = {"text": Slot(cut="window", overlap=overlap, escape=escape)}, Masking(rate, whole_word=whole_word)
    stream = Text("{text}", tok, max_length=max_length, slots=slots, masking=masking, **options)
    return Spec({"text": stream}, keep=keep, adapter=Adapter("documents"))

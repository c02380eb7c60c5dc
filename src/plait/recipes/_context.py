"""A question about a context that a second encoder reads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Unpack

from plait._core.arguments import suggests_options
from plait._encoding.fields import Chat, Group, Take, Text
from plait._encoding.spec import Spec
from plait._encoding.text.slot import Chunks, Escape, Slot
from plait._encoding.text.tokenizer import Tokenizer, TokenizerLike
from plait._input.adapters import Adapter
from plait.recipes._generation import turn_slots
from plait.recipes._options import ChatOptions

_QUESTION = "Question: {question}\nAnswer: {answer}"


@suggests_options
def compression(
    tok: TokenizerLike,
    *,
    context_tokenizer: TokenizerLike | None = None,
    ratio: int | Sequence[int] = 8,
    chunk_length: int = 512,
    max_length: int | None = None,
    template: str = "{context}\n\n" + _QUESTION,
    chat_template: str | None = None,
    keep: Sequence[str] = (),
    escape: Escape = True,
    allow_dropped: Sequence[str] = (),
    **options: Unpack[ChatOptions],
) -> Spec:
    """The main stream with `labels`, `placeholders`, and the group `chunks` with `text` and `selected`.

    A record has a `context` and either a chat or the columns of `template`. The context becomes one placeholder for
    every `ratio` tokens; if those do not fit, it keeps its head and its tail. The main stream is padded on the left.
    """
    tok = Tokenizer.of(tok)
    chunks = Chunks(tok if context_tokenizer is None else context_tokenizer, size=chunk_length, ratio=ratio)
    options.setdefault("padding_side", "left")
    slots = turn_slots(escape) | {
        "context": Slot(cut="middle", chunks=chunks, escape=escape),
        "user": Slot(cut="start", order=1, escape=escape),
    }
    stream = Chat(
        "messages",
        tok,
        max_length=max_length,
        plain=template,
        chat_template=chat_template,
        slots=slots,
        allow_dropped=allow_dropped,
        **options,
    )
    return Spec({"lm": stream}, keep=keep, adapter=Adapter("context"))


@suggests_options
def context(
    tok: TokenizerLike,
    *,
    context_tokenizer: TokenizerLike,
    max_length: int | None = None,
    context_max_length: int | None = None,
    template: str = _QUESTION,
    chat_template: str | None = None,
    keep: Sequence[str] = (),
    escape: Escape = True,
    allow_dropped: Sequence[str] = (),
    **options: Unpack[ChatOptions],
) -> Spec:
    """The main stream with `labels`, and `context`, a group of zero or one with `text` in its own tokenizer's ids.

    A record has either a chat or the columns of `template`, and may have a `context`.
    """
    stream = Chat(
        "messages",
        tok,
        max_length=max_length,
        plain=template,
        chat_template=chat_template,
        slots=turn_slots(escape),
        allow_dropped=allow_dropped,
        **options,
    )
    multiple, too_long = options.get("pad_to_multiple_of"), options.get("too_long", "cut")
    text = Text(
        "{text}",
        context_tokenizer,
        max_length=context_max_length,
        pad_to_multiple_of=multiple,
        too_long=too_long,
        escape=escape,
    )
    fields = {"lm": stream, "context": Group(Take("context", 1, optional=True), {"text": text})}
    return Spec(fields, main="lm", keep=keep, adapter=Adapter("context", {"apart": True}))

"""A prompt and the text that a model should write."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, Unpack

from plait._adapters import Adapter
from plait._core.options import suggests_options
from plait._fields import Chat, Group, Take, Text
from plait._spec import Spec
from plait._text.slot import Slot
from plait._text.tokenizer import Tokenizer, TokenizerLike
from plait.recipes._options import Layout, LayoutOptions, PaddingOptions, literal, refuse_packing

_PLAIN = "{prompt}{completion}"


@suggests_options
def chat(
    tok: TokenizerLike,
    *,
    max_length: int | None = None,
    layout: Layout = "padded",
    supervise: Literal["assistant", "last", "all"] = "assistant",
    cut_answer: bool = False,
    chat_template: str | None = None,
    keep: Sequence[str] = (),
    **options: Unpack[PaddingOptions],
) -> Spec:
    """The main stream with `labels`, from `messages`, `conversations`, or `prompt` and `completion`.

    Messages go through the chat template. Plain strings are joined as they are, and followed by the end token.
    With `cut_answer`, a last answer that cannot fit loses its end, where it would otherwise be an error.
    """
    stream = Chat(
        "messages",
        tok,
        max_length=max_length,
        layout=layout,
        supervise=supervise,
        plain=_PLAIN,
        chat_template=chat_template,
        slots={"assistant": Slot(supervise=True, cut="end" if cut_answer else "never")},
        **options,
    )
    return Spec({"chat": stream}, keep=keep, adapter=Adapter("chat"))


@suggests_options
def preference(
    tok: TokenizerLike,
    *,
    max_length: int | None = None,
    cut_answer: bool = False,
    chat_template: str | None = None,
    keep: Sequence[str] = (),
    **options: Unpack[LayoutOptions],
) -> Spec:
    """The group `pair` with `text`, labels included: `chosen`, then `rejected`, after one shared cut of `prompt`."""
    stream = Chat(
        "messages",
        tok,
        max_length=max_length,
        plain=_PLAIN,
        chat_template=chat_template,
        share_cut=True,
        slots={"assistant": Slot(supervise=True, cut="end" if cut_answer else "never")},
        **options,
    )
    takes = [Take("chosen", 1, short="error"), Take("rejected", 1, short="error")]
    return Spec({"pair": Group(takes, {"text": stream})}, keep=keep, adapter=Adapter("preference"))


@suggests_options
def seq2seq(
    tok: TokenizerLike,
    *,
    source: str = "source",
    target: str = "target",
    source_max_length: int | None = None,
    target_max_length: int | None = None,
    prefix: str = "",
    keep: Sequence[str] = (),
    **options: Unpack[LayoutOptions],
) -> Spec:
    """`input_ids` and `attention_mask` from `prefix` and the column `source`, and `labels` from `target`."""
    refuse_packing(options)
    tok = Tokenizer.of(tok)
    fields = {
        "source": Text(f"{literal(prefix)}{{{source}}}", tok, max_length=source_max_length, **options),
        "target": Text(
            f"{{{target}}}",
            tok,
            max_length=target_max_length,
            special_tokens="target",
            add_eos=True,
            supervise=True,
            **options | {"padding_side": "right"},
        ),
    }
    outputs = {"input_ids": "input_ids", "attention_mask": "attention_mask", "labels": "target.labels"}
    return Spec(fields, main="source", outputs=outputs, keep=keep)

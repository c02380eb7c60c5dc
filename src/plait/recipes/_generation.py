"""A prompt and the text that a model should write."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Unpack

from plait._core.arguments import suggests_options
from plait._encoding.fields import Chat, Group, Take, Text, Value
from plait._encoding.spec import Spec
from plait._encoding.text.slot import Escape, Slot
from plait._encoding.text.tokenizer import Tokenizer, TokenizerLike
from plait._input.adapters import Adapter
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
    template_kwargs: Mapping[str, Any] | None = None,
    date: str | None = None,
    escape: Escape = True,
    turns: Literal["whole", "split"] = "whole",
    allow_dropped: Sequence[str] = (),
    **options: Unpack[PaddingOptions],
) -> Spec:
    """The main stream with `labels`, from `messages`, `conversations`, `prompt` and `completion`, or Alpaca's columns.

    Messages go through the chat template. Plain strings are joined as they are, and followed by the end token.
    With `cut_answer`, a last answer that cannot fit loses its end, where it would otherwise be an error.
    `escape=False` is for text that is already templated: the names of control tokens in it are those tokens.
    `turns="split"` gives each assistant turn a row, with the history as the model saw it then.
    `allow_dropped` names what the template may leave out: "reasoning", "system", "text" or "schema".
    """
    stream = Chat(
        "messages",
        tok,
        max_length=max_length,
        layout=layout,
        supervise=supervise,
        turns=turns,
        plain=_PLAIN,
        chat_template=chat_template,
        template_kwargs=template_kwargs,
        date=date,
        allow_dropped=allow_dropped,
        slots=_slots(cut_answer, escape),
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
    template_kwargs: Mapping[str, Any] | None = None,
    date: str | None = None,
    escape: Escape = True,
    paired: bool = True,
    allow_dropped: Sequence[str] = (),
    **options: Unpack[LayoutOptions],
) -> Spec:
    """The group `pair` with `text`, labels included: `chosen`, then `rejected`, after one shared cut of `prompt`.

    Without `paired`, as for KTO, a record is one answer with a `label`, which is true for a good one. The batch is then
    the main stream with `labels`, and `label`.
    """
    stream = Chat(
        "messages",
        tok,
        max_length=max_length,
        plain=_PLAIN,
        chat_template=chat_template,
        template_kwargs=template_kwargs,
        date=date,
        allow_dropped=allow_dropped,
        share_cut=paired,
        slots=_slots(cut_answer, escape),
        **options,
    )
    if not paired:
        fields = {"chat": stream, "label": Value("label", "bool")}
        return Spec(fields, main="chat", keep=keep, adapter=Adapter("unpaired"))
    takes = [Take("chosen", 1, short="error"), Take("rejected", 1, short="error")]
    return Spec({"pair": Group(takes, {"text": stream})}, keep=keep, adapter=Adapter("preference"))


def _slots(cut_answer: bool, escape: Escape) -> dict[str, Slot]:
    return turn_slots(escape) | {"assistant": Slot(supervise=True, cut="end" if cut_answer else "never", escape=escape)}


def turn_slots(escape: Escape) -> dict[str, Slot]:
    """A chat's own slots, where `escape` makes them differ from the defaults."""
    if escape is True:
        return {}
    return {"assistant": Slot(supervise=True, escape=escape), "user": Slot(cut="start", escape=escape)}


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
    escape: Escape = True,
    **options: Unpack[LayoutOptions],
) -> Spec:
    """`input_ids` and `attention_mask` from `prefix` and the column `source`, and `labels` from `target`."""
    refuse_packing(options)
    tok = Tokenizer.of(tok)
    fields = {
        "source": Text(f"{literal(prefix)}{{{source}}}", tok, max_length=source_max_length, escape=escape, **options),
        "target": Text(
            f"{{{target}}}",
            tok,
            max_length=target_max_length,
            special_tokens="target",
            add_eos=True,
            supervise=True,
            escape=escape,
            **options | {"padding_side": "right"},
        ),
    }
    outputs = {"input_ids": "input_ids", "attention_mask": "attention_mask", "labels": "target.labels"}
    return Spec(fields, main="source", outputs=outputs, keep=keep)

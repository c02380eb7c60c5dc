"""Recipes for a conversation or a prompt, and the answer that a model should write."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Unpack

import plait

if TYPE_CHECKING:
    from plait._encoding.text.slot import Escape
    from plait._encoding.text.tokenizer import TokenizerLike
    from plait.recipes._options import ChatOptions, Layout, LayoutOptions, PaddingOptions

_PLAIN = "{prompt}{completion}"
_QUESTION = "Question: {question}\nAnswer: {answer}"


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
) -> plait.Spec:
    """Fine-tune on conversations. A batch has the model's inputs and `labels`.

    It reads `messages`, `conversations`, `prompt` and `completion`, or Alpaca's columns. Messages go through the chat
    template. Plain strings are joined as they are, and followed by the end token. Pass `escape=False` for text that is
    templated already, so that the names of control tokens in it become those tokens.

    With a model's processor as `tok`, chats may have images, and a batch has all that the processor gives.

    Args:
        max_length: The most tokens in a row, by default the tokenizer's limit. The oldest exchanges are cut first.
        supervise: Learn every "assistant" turn, only the "last" one, or "all" tokens.
        cut_answer: Cut the end of a last answer that cannot fit. Otherwise that is an error.
        turns: The "whole" conversation is one row. "split" gives each assistant turn a row, with the history as the
            model saw it then.
    """
    stream = plait.Chat(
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
        slots=_turn_slots(escape) | {"assistant": _answer_slot(cut_answer, escape)},
        **options,
    )
    return plait.Spec({"chat": stream}, keep=keep, adapter=plait.adapters.chat())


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
) -> plait.Spec:
    """Train on a `chosen` and a `rejected` answer to a `prompt`. A batch has the group `pair` with `text`.

    Each record gives two rows with `labels`, the chosen one first. Their prompts are cut alike. With a model's
    processor as `tok`, the prompts may have images.

    Args:
        max_length: The most tokens in a row. By default the tokenizer's limit.
        cut_answer: Cut the end of an answer that cannot fit. Otherwise that is an error.
        paired: If False, as for KTO, a record is one answer with a `label`, which is true for a good answer. A batch
            then has the model's inputs, `labels` and `label`.
    """
    stream = plait.Chat(
        "messages",
        tok,
        max_length=max_length,
        plain=_PLAIN,
        chat_template=chat_template,
        template_kwargs=template_kwargs,
        date=date,
        allow_dropped=allow_dropped,
        share_cut=paired,
        slots=_turn_slots(escape) | {"assistant": _answer_slot(cut_answer, escape)},
        **options,
    )
    adapter = plait.adapters.preference(paired=paired)
    if not paired:
        return plait.Spec(
            {"chat": stream, "label": plait.Value("label", "bool")}, main="chat", keep=keep, adapter=adapter
        )
    takes = [plait.Take("chosen", 1, short="error"), plait.Take("rejected", 1, short="error")]
    return plait.Spec({"pair": plait.Group(takes, {"text": stream})}, keep=keep, adapter=adapter)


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
) -> plait.Spec:
    """Answer from a `context` that a second encoder compresses into a few placeholders in the prompt.

    A record has a `context`, and either a chat or the columns of `template`. A batch has the model's inputs, padded on
    the left, with `labels`, `placeholders`, and the group `chunks` with `text` and `selected`.

    Args:
        context_tokenizer: The second encoder's tokenizer. By default `tok`.
        ratio: The number of context tokens for each placeholder. From a list, each record draws one.
        chunk_length: The most tokens that the second encoder reads at once.
        max_length: The most tokens in a row. A context whose placeholders do not fit keeps its head and its tail.
        template: The text of a record that has no chat. Its last column is the answer.
    """
    tok = plait.Text("{text}", tok).tokenizer  # loaded once for both uses
    chunks = plait.Chunks(tok if context_tokenizer is None else context_tokenizer, size=chunk_length, ratio=ratio)
    options.setdefault("padding_side", "left")
    slots = _turn_slots(escape) | {
        "context": plait.Slot(cut="middle", chunks=chunks, escape=escape),
        "user": plait.Slot(cut="start", order=1, escape=escape),
    }
    stream = plait.Chat(
        "messages",
        tok,
        max_length=max_length,
        plain=template,
        chat_template=chat_template,
        slots=slots,
        allow_dropped=allow_dropped,
        **options,
    )
    return plait.Spec({"lm": stream}, keep=keep, adapter=plait.adapters.context())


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
) -> plait.Spec:
    """Answer from a `context` that a second encoder reads on its own.

    A record has either a chat or the columns of `template`, and may have a `context`. A batch has the model's inputs
    with `labels`, and the group `context`, with one `text` for each record that has a context.

    Args:
        context_tokenizer: The second encoder's tokenizer.
        max_length: The most tokens in the language model's row. By default its tokenizer's limit.
        context_max_length: The most tokens in a context. By default its tokenizer's limit.
        template: The text of a record that has no chat. Its last column is the answer.
    """
    stream = plait.Chat(
        "messages",
        tok,
        max_length=max_length,
        plain=template,
        chat_template=chat_template,
        slots=_turn_slots(escape),
        allow_dropped=allow_dropped,
        **options,
    )
    text = plait.Text(
        "{text}",
        context_tokenizer,
        max_length=context_max_length,
        pad_to_multiple_of=options.get("pad_to_multiple_of"),
        too_long=options.get("too_long", "cut"),
        escape=escape,
    )
    fields = {"lm": stream, "context": plait.Group(plait.Take("context", 1, optional=True), {"text": text})}
    return plait.Spec(fields, main="lm", keep=keep, adapter=plait.adapters.context(apart=True))


def _turn_slots(escape: Escape) -> dict[str, plait.Slot]:
    """Return the slots of the user's and the assistant's turns, if `escape` makes them differ from the defaults."""
    if escape is True:
        return {}
    return {"assistant": plait.Slot(supervise=True, escape=escape), "user": plait.Slot(cut="start", escape=escape)}


def _answer_slot(cut_answer: bool, escape: Escape) -> plait.Slot:
    return plait.Slot(supervise=True, cut="end" if cut_answer else "never", escape=escape)

"""Runs the steps in order: `RenderedText`s go in, and `TokenRow`s that fit their limit come out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from plait._core.errors import Fault, TooLong
from plait._core.notes import Note
from plait._core.randomness import salt
from plait._encoding.text.backend import backend_of
from plait._encoding.text.cutting import cut, drop_after_answer, prompt_allowance, split_into_windows
from plait._encoding.text.escaping import templated_fault
from plait._encoding.text.rendered import Kind, RenderedText, Span
from plait._encoding.text.slot import Chunks, Slot, ratios_of
from plait._encoding.text.token_row import Edit, TokenRow
from plait._encoding.text.tokenizer import NO_SPECIAL_TOKENS, Tokenizer
from plait._encoding.text.tokenizing import tokenize

_ESCAPED = Note(  # only a note, since ordinary text that mentions a control token means the letters
    "the name of a control token in a text was spelt out",
    "If it is meant as that token, pass escape=False to the recipe or the Slot",
)


@dataclass(frozen=True)
class EncodeOptions:
    """How a stream's texts are encoded.

    Attributes:
        limit: The most tokens that a row may have.
        with_kinds: Find the `Kind` of each token.
        tokenize_all: Tokenize all of a long text, even what the cut is sure to delete.
        chunks: The options of the slot whose text goes to a second encoder, if there is one.
        may_cut: Cut a row that is over the limit. Otherwise that row is a fault, unless windows make it fit.
        spares_question: The row is a chat, so the cut must leave some of the last question.
        windows: A row that is over the limit becomes several.
        learns_all: Every token is a target.
        words: Find each token's word, as `word_ids` gives it.
    """

    tokenizer: Tokenizer
    limit: int | None = None
    with_kinds: bool = False
    tokenize_all: bool = False
    chunks: Chunks | None = None
    may_cut: bool = True
    spares_question: bool = False
    windows: bool = False
    learns_all: bool = False
    words: bool = False


def encode_texts(
    rendered_texts: Sequence[RenderedText],
    options: EncodeOptions,
    *,
    reserved: Sequence[int] | None = None,
    siblings: Sequence[int] | None = None,
    fast: bool = False,
) -> tuple[list[TokenRow], dict[int, Fault]]:
    """Return a row for each text, and the first fault of each bad row by its index.

    Args:
        reserved: For each row, how many tokens of the limit to leave free, such as for an answer that is generated.
        siblings: A number for each row. Rows with the same number have one prompt, which is cut alike in them all.
        fast: Use a faster library where it is exact.
    """
    backend = backend_of(options.tokenizer)
    offsets = options.with_kinds or reserved is not None or siblings is not None
    results = tokenize(
        rendered_texts,
        backend,
        limit=options.limit,
        offsets=offsets,
        tokenize_all=options.tokenize_all,
        fast=fast,
        words=options.words,
    )
    rows, faults = [], {}
    for index, result in enumerate(results):
        if result.fault:  # its spans and inserts may not match its tokens
            faults[index] = result.fault
            result.rendered = RenderedText(result.rendered.segments, [], result.rendered.special_tokens)
        row = TokenRow(result, backend)
        if result.is_escaped:
            row.notes.append(_ESCAPED)
            if fault := templated_fault(result.original, backend, options.tokenizer.traits):
                faults.setdefault(index, fault)
        if options.with_kinds:
            row.find_kinds(backend)
        rows.append(row)
    if options.chunks:
        faults = _tokenize_contexts(rows, options.chunks, fast) | faults
    if options.limit is not None:
        faults = _fit_to_limit(rows, options, options.limit, reserved or [0] * len(rows), siblings) | faults
    if options.chunks:
        _insert_placeholders(rows, options.chunks, options.tokenizer)
    return rows, faults


def _tokenize_contexts(rows: list[TokenRow], chunks: Chunks, fast: bool) -> dict[int, Fault]:
    """Give each row's context its ids under the second encoder's tokenizer, and its ratio. Return the faults."""
    unique = {row.context.text: row.context for row in rows if row.context}
    rendered_texts = [
        RenderedText([text], [Span(0, 0, len(text), context.name, Slot(escape=context.slot.escape))], NO_SPECIAL_TOKENS)
        for text, context in unique.items()
    ]
    backend = backend_of(chunks.tokenizer)
    results = tokenize(rendered_texts, backend, limit=None, offsets=False, tokenize_all=True, fast=fast)
    for result in results:
        if result.is_escaped and not result.fault:
            result.fault = templated_fault(result.original, backend, chunks.tokenizer.traits)

    by_text = dict(zip(unique, results, strict=True))
    ratios, faults = ratios_of(chunks), {}
    for index, row in enumerate(rows):
        if context := row.context:
            result = by_text[context.text]
            context.ids, context.ratio = result.ids[0], ratios[0]
            if len(ratios) > 1:  # the draw leaves out the answer, so that inference draws the same ratio
                rendered = row.tokenized.original
                prompt = [rendered.text_of(span) for span in rendered.spans if not span.slot.supervise]
                context.ratio = ratios[int(salt(chunks.seed, context.text, prompt)) % len(ratios)]
            if result.fault:
                faults[index] = result.fault
    return faults


def _insert_placeholders(rows: list[TokenRow], chunks: Chunks, tokenizer: Tokenizer) -> None:
    placeholder_id = tokenizer.pad_id if chunks.placeholder_id is None else chunks.placeholder_id
    for row in rows:
        if context := row.context:
            ids = np.full(context.placeholders, placeholder_id, np.uint32)
            row.edits.append(Edit(context.position, context.position + 1, ids, Kind.PLACEHOLDER))


def _fit_to_limit(
    rows: list[TokenRow], options: EncodeOptions, limit: int, reserved: Sequence[int], siblings: Sequence[int] | None
) -> dict[int, Fault]:
    """Cut the rows that are too long, or give them windows. Return the faults of those that still do not fit."""
    # A context's placeholders are not inserted yet. They will replace the one sentinel that the row has for them.
    excesses = [
        len(row) + room + (row.context.placeholders - 1 if row.context else 0) - limit
        for row, room in zip(rows, reserved, strict=True)
    ]
    too_long = [index for index, excess in enumerate(excesses) if excess > 0]
    faults: dict[int, Fault] = {}
    if options.windows:
        for index in too_long:
            if over := split_into_windows(rows[index], excesses[index], options.learns_all, options.may_cut):
                faults[index] = _no_room_fault(rows[index], limit, over) if options.may_cut else TooLong.of(None, limit)
        return faults
    if not options.may_cut:
        return {index: TooLong.of(None, limit) for index in too_long}

    for index in too_long:
        excesses[index] -= drop_after_answer(rows[index])
    groups = [[index] for index in too_long] if siblings is None else _sibling_groups(siblings)
    for group in groups:
        longest = max(group, key=excesses.__getitem__)
        if excesses[longest] <= 0:
            continue
        shared_excess = None if siblings is None else excesses[longest]
        allowance = prompt_allowance(rows[longest], excesses[longest], limit) if options.spares_question else None
        for index in group:
            if over := cut(rows[index], excesses[index], shared_excess, allowance):
                faults[index] = _too_long_fault(rows[index], limit, over, is_chat=options.spares_question)
        if len(group) > 1 and _became_equal([rows[index] for index in group]):
            problem = f"the cut to {limit} tokens leaves no difference between its members"
            faults.setdefault(group[0], Fault("equal after the cut", None, problem, "Raise max_length"))
    return faults


def _sibling_groups(siblings: Sequence[int]) -> Iterable[list[int]]:
    groups = defaultdict(list)
    for index, number in enumerate(siblings):
        groups[number].append(index)
    return groups.values()


def _became_equal(rows: list[TokenRow]) -> bool:
    """Return whether the cut made two rows equal that were different before."""
    return len({row.edited_ids().tobytes() for row in rows}) < len({row.ids.tobytes() for row in rows})


def _no_room_fault(row: TokenRow, limit: int, over: int) -> Fault:
    others = [span for span in row.tokenized.rendered.spans if span.slot.cut != "window"]
    longest = max(others, key=lambda span: span.end - span.start, default=None)
    problem = f"it leaves a window no room to move on, which takes {limit + over} tokens where the limit is {limit}"
    cure = "Raise max_length, lower overlap, or skip such records with too_long='skip'"
    return Fault("too long", longest.name if longest else None, problem, cure)


def _too_long_fault(row: TokenRow, limit: int, over: int, *, is_chat: bool) -> Fault:
    uncut = [span for span in row.tokenized.rendered.spans if span.slot.cut == "never"]
    longest = max(uncut, key=lambda span: (span.slot.supervise, span.end - span.start), default=None)
    problem = f"it takes {limit + over} tokens after every allowed cut, and the limit is {limit}"
    cure = "Raise max_length, or skip such records with too_long='skip'"
    if longest and is_chat and longest.slot.supervise:
        cure += ", or let the answer be cut with cut_answer=True or Slot(cut='end')"
    elif longest and not is_chat:
        cure += ", or let the text be cut with Slot(cut='end')"
    return Fault("too long", longest.name if longest else None, problem, cure)

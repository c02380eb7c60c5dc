"""Rendered texts in, finished rows of tokens out: tokenize, label, squeeze contexts and cut."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from plait._core.errors import Fault, TooLong
from plait._core.notes import Note
from plait._core.randomness import salt
from plait._encoding.text.backend import backend_of
from plait._encoding.text.chunking import ratios_of
from plait._encoding.text.cutting import cut, drop_ending, prompt_allowance
from plait._encoding.text.markers import templated_fault
from plait._encoding.text.rendered import Kind, RenderedText, Span
from plait._encoding.text.slot import Chunks, Slot
from plait._encoding.text.token_row import Edit, TokenRow
from plait._encoding.text.tokenizer import BARE, Tokenizer
from plait._encoding.text.tokenizing import tokenize
from plait._encoding.text.windows import split_into_windows

_MENTIONED = Note(  # ordinary text may mention one, and then means the letters
    "the name of a control token in a text was spelt out",
    "If it is meant as that token, pass escape=False to the recipe or the Slot",
)


@dataclass(frozen=True)
class Rules:
    """`labelled` rows know what made each token. `whole` rows are tokenized to the end, even past the limit.

    A row over the limit is a fault unless it `may_cut`, or has `windows`. A chat's cut `spares_question`. With
    `learns_all` every token is a target, and with `words` the offsets know each token's word.
    """

    tokenizer: Tokenizer
    limit: int | None = None
    labelled: bool = False
    whole: bool = False
    chunks: Chunks | None = None
    may_cut: bool = True
    spares_question: bool = False
    windows: bool = False
    learns_all: bool = False
    words: bool = False


def encode_texts(
    rendered_texts: Sequence[RenderedText],
    rules: Rules,
    *,
    reserved: Sequence[int] | None = None,
    siblings: Sequence[int] | None = None,
    fast: bool = False,
) -> tuple[list[TokenRow], dict[int, Fault]]:
    """`reserved` tokens of each row stay free. Rows with equal `siblings` share one cut of their prompt."""
    backend = backend_of(rules.tokenizer)
    offsets = rules.labelled or reserved is not None or siblings is not None
    rows = tokenize(
        rendered_texts, backend, limit=rules.limit, offsets=offsets, whole=rules.whole, fast=fast, words=rules.words
    )
    faults = {number: row.fault for number, row in enumerate(rows) if row.fault}
    for number in faults:
        rows[number].rendered = RenderedText(rows[number].rendered.segments, [], rows[number].rendered.frame)
    token_rows = [TokenRow(row, backend) for row in rows]
    for number, token_row in enumerate(token_rows):
        if token_row.source.escaping:
            token_row.notes.append(_MENTIONED)
            if fault := templated_fault(token_row.source.whole, backend, rules.tokenizer.traits):
                faults.setdefault(number, fault)
        if rules.labelled:
            token_row.label(backend)
    if rules.chunks:
        faults = _squeeze(token_rows, rules.chunks, fast) | faults
    if rules.limit is not None:
        faults = _cut_all(token_rows, rules, rules.limit, reserved or [0] * len(token_rows), siblings) | faults
    if rules.chunks:
        id = rules.tokenizer.traits.pad_id if rules.chunks.placeholder_id is None else rules.chunks.placeholder_id
        for token_row in token_rows:
            if squeezed := token_row.squeezed:
                ids = np.full(squeezed.placeholders, id, np.uint32)
                token_row.edits.append(Edit(squeezed.at, squeezed.at + 1, ids, Kind.PLACEHOLDER))
    return token_rows, faults


def _squeeze(token_rows: list[TokenRow], chunks: Chunks, fast: bool) -> dict[int, Fault]:
    """Give each context its own encoder's ids and its ratio."""
    contexts = {
        token_row.squeezed.context.text: token_row.squeezed.context for token_row in token_rows if token_row.squeezed
    }
    rendered_texts = [
        RenderedText([text], [Span(0, 0, len(text), name, Slot(escape=slot.escape))], BARE[1])
        for text, name, slot in contexts.values()
    ]
    backend = backend_of(chunks.tokenizer)
    rows = tokenize(rendered_texts, backend, limit=None, offsets=False, whole=True, fast=fast)
    for row in rows:
        if row.escaping:
            row.fault = row.fault or templated_fault(row.whole, backend, chunks.tokenizer.traits)
    encoded, ratios, faults = dict(zip(contexts, rows, strict=True)), ratios_of(chunks), {}
    for number, token_row in enumerate(token_rows):
        if squeezed := token_row.squeezed:
            row, rendered = encoded[squeezed.context.text], token_row.source.whole
            squeezed.ids, squeezed.ratio = row.ids[0], ratios[0]
            if len(ratios) > 1:  # drawn without the answer, so that inference draws the same
                prompt = [rendered.segments[s.segment][s.start : s.end] for s in rendered.spans if not s.slot.supervise]
                squeezed.ratio = ratios[int(salt(chunks.seed, squeezed.context.text, prompt)) % len(ratios)]
            if row.fault:
                faults[number] = row.fault
    return faults


def _cut_all(
    token_rows: list[TokenRow], rules: Rules, limit: int, reserved: Sequence[int], siblings: Sequence[int] | None
) -> dict[int, Fault]:
    excesses = [
        len(token_row) + room + (token_row.squeezed.placeholders - 1 if token_row.squeezed else 0) - limit
        for token_row, room in zip(token_rows, reserved, strict=True)
    ]
    overlong = [number for number, excess in enumerate(excesses) if excess > 0]
    if rules.windows:
        found = {number: _window(token_rows[number], excesses[number], rules, limit) for number in overlong}
        return {number: fault for number, fault in found.items() if fault}
    if not rules.may_cut:
        return {number: TooLong.of(None, limit) for number in overlong}
    for number in overlong:
        excesses[number] -= drop_ending(token_rows[number])
    families = defaultdict(list)
    for number, family in enumerate(siblings or ()):
        families[family].append(number)

    faults = {}
    for numbers in [[number] for number in overlong] if siblings is None else families.values():
        longest = max(numbers, key=excesses.__getitem__)
        if excesses[longest] <= 0:
            continue
        shared_excess = None if siblings is None else excesses[longest]
        allowance = prompt_allowance(token_rows[longest], excesses[longest], limit) if rules.spares_question else None
        for number in numbers:
            token_row = token_rows[number]
            if over := cut(token_row, excesses[number], shared_excess, allowance):
                faults[number] = _too_long(token_row, limit, over, is_chat=rules.spares_question)
        if len(numbers) > 1 and _became_equal([token_rows[number] for number in numbers]):
            problem = f"the cut to {limit} tokens leaves no difference between its members"
            faults.setdefault(numbers[0], Fault("equal after the cut", None, problem, "Raise max_length"))
    return faults


def _window(token_row: TokenRow, excess: int, rules: Rules, limit: int) -> Fault | None:
    over = split_into_windows(token_row, excess, learns_all=rules.learns_all, may_cut=rules.may_cut)
    if not over:
        return None
    if not rules.may_cut:
        return TooLong.of(None, limit)
    others = [span for span in token_row.source.rendered.spans if span.slot.cut != "window"]
    longest = max(others, key=lambda span: span.end - span.start, default=None)
    problem = f"it leaves a window no room to move on, which takes {limit + over} tokens where the limit is {limit}"
    cure = "Raise max_length, lower overlap, or skip such records with too_long='skip'"
    return Fault("too long", longest.name if longest else None, problem, cure)


def _became_equal(token_rows: list[TokenRow]) -> bool:
    return len({token_row.edited_ids().tobytes() for token_row in token_rows}) < len(
        {token_row.ids.tobytes() for token_row in token_rows}
    )


def _too_long(token_row: TokenRow, limit: int, over: int, *, is_chat: bool) -> Fault:
    fixed = [span for span in token_row.source.rendered.spans if span.slot.cut == "never"]
    longest = max(fixed, key=lambda span: (span.slot.supervise, span.end - span.start), default=None)
    problem = f"it takes {limit + over} tokens after every allowed cut, and the limit is {limit}"
    cure = "Raise max_length, or skip such records with too_long='skip'"
    if longest and is_chat and longest.slot.supervise:
        cure += ", or let the answer be cut with cut_answer=True or Slot(cut='end')"
    elif longest and not is_chat:
        cure += ", or let the text be cut with Slot(cut='end')"
    return Fault("too long", longest.name if longest else None, problem, cure)

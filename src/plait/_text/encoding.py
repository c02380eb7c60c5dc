"""Drafts in, finished lines out: tokenize, label, squeeze contexts and cut."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from plait._core.errors import Fault, Overlong
from plait._core.hashing import salt
from plait._core.notes import Note
from plait._core.revision import OTHER_VERDICT, REVISION
from plait._text.backend import Backend, backend_of
from plait._text.cutting import cut, drop_ending, prompt_allowance
from plait._text.draft import Draft, Kind, Span
from plait._text.line import Edit, Line
from plait._text.slot import Chunks, Slot
from plait._text.tokenizer import BARE, Tokenizer
from plait._text.tokenizing import tokenize

_UNESCAPE = "If they are meant as those tokens, pass escape=False to the chat recipe or to the Slot"
_MENTIONED = Note("the name of a control token in a text was spelt out", _UNESCAPE, warns=False)
_TEMPLATED = Note("a text looks templated already, and its control tokens were spelt out", _UNESCAPE)


@dataclass(frozen=True)
class Rules:
    """`labelled` lines know what made each token. `whole` lines are tokenized to the end, even past the limit.

    A line over the limit is a fault unless it `may_cut`. A chat's cut `spares_question`.
    """

    tokenizer: Tokenizer
    limit: int | None = None
    labelled: bool = False
    whole: bool = False
    chunks: Chunks | None = None
    may_cut: bool = True
    spares_question: bool = False
    revision: int = REVISION


def encode_drafts(
    drafts: Sequence[Draft],
    rules: Rules,
    *,
    reserved: Sequence[int] | None = None,
    siblings: Sequence[int] | None = None,
    fast: bool = False,
) -> tuple[list[Line], dict[int, Fault]]:
    """`reserved` tokens of each line stay free. Lines with equal `siblings` share one cut of their prompt."""
    backend = backend_of(rules.tokenizer)
    offsets = rules.labelled or reserved is not None or siblings is not None
    rows = tokenize(drafts, backend, limit=rules.limit, offsets=offsets, whole=rules.whole, fast=fast)
    faults = {number: row.fault for number, row in enumerate(rows) if row.fault}
    for number in faults:
        rows[number].draft = Draft(rows[number].draft.segments, [], rows[number].draft.frame)
    lines = [Line(row, backend) for row in rows]
    for line in lines:
        if line.source.escaping:
            line.notes.append(_TEMPLATED if _looks_templated(line.source.whole, backend) else _MENTIONED)
        if rules.labelled:
            line.label(backend, from_prompt_end=rules.revision > 1)
    if rules.chunks:
        faults = _squeeze(lines, rules.chunks, fast) | faults
    if rules.limit is not None:
        faults = _cut_all(lines, rules, rules.limit, reserved or [0] * len(lines), siblings) | faults
    if rules.chunks:
        id = rules.tokenizer.traits.pad_id if rules.chunks.placeholder_id is None else rules.chunks.placeholder_id
        for line in lines:
            if squeezed := line.squeezed:
                ids = np.full(squeezed.placeholders, id, np.uint32)
                line.edits.append(Edit(squeezed.at, squeezed.at + 1, ids, Kind.PLACEHOLDER))
    return lines, faults


def _looks_templated(draft: Draft, backend: Backend) -> bool:
    """Scraped and generated texts hold a stray `</s>` now and then. Templated ones have several, or one at an end."""
    for span in draft.spans:
        text = draft.segments[span.segment][span.start : span.end].strip() if span.slot.escape else ""
        names = list(backend.control_pattern.finditer(text))
        if len(names) > 2 or (names and (names[0].start() == 0 or names[-1].end() == len(text))):
            return True
    return False


def _squeeze(lines: list[Line], chunks: Chunks, fast: bool) -> dict[int, Fault]:
    """Give each context its own encoder's ids and its ratio."""
    contexts = {line.squeezed.context.text: line.squeezed.context for line in lines if line.squeezed}
    drafts = [
        Draft([text], [Span(0, 0, len(text), name, Slot(escape=slot.escape))], BARE[1])
        for text, name, slot in contexts.values()
    ]
    rows = tokenize(drafts, backend_of(chunks.tokenizer), limit=None, offsets=False, whole=True, fast=fast)
    encoded, ratios, faults = dict(zip(contexts, rows, strict=True)), chunks._ratios, {}
    for number, line in enumerate(lines):
        if squeezed := line.squeezed:
            row, draft = encoded[squeezed.context.text], line.source.whole
            squeezed.ids, squeezed.ratio = row.ids[0], ratios[0]
            if len(ratios) > 1:  # drawn without the answer, so that inference draws the same
                prompt = [draft.segments[s.segment][s.start : s.end] for s in draft.spans if not s.slot.supervise]
                squeezed.ratio = ratios[int(salt(chunks.seed, squeezed.context.text, prompt)) % len(ratios)]
            if row.fault:
                faults[number] = row.fault
    return faults


def _cut_all(
    lines: list[Line], rules: Rules, limit: int, reserved: Sequence[int], siblings: Sequence[int] | None
) -> dict[int, Fault]:
    excesses = [
        len(line) + room + (line.squeezed.placeholders - 1 if line.squeezed else 0) - limit
        for line, room in zip(lines, reserved, strict=True)
    ]
    overlong = [number for number, excess in enumerate(excesses) if excess > 0]
    if not rules.may_cut:
        return {number: Overlong.of(None, limit) for number in overlong}
    for number in overlong:
        lines[number].notes += lines[number].source.draft.notes_if_cut
        excesses[number] -= drop_ending(lines[number])
    families = defaultdict(list)
    for number, family in enumerate(siblings or ()):
        families[family].append(number)

    faults = {}
    for numbers in [[number] for number in overlong] if siblings is None else families.values():
        longest = max(numbers, key=excesses.__getitem__)
        if excesses[longest] <= 0:
            continue
        shared_excess = None if siblings is None else excesses[longest]
        allowance = prompt_allowance(lines[longest], excesses[longest]) if rules.spares_question else None
        for number in numbers:
            line = lines[number]
            line.notes += line.source.draft.notes_if_cut if allowance is None else [OTHER_VERDICT]
            if over := cut(line, excesses[number], shared_excess, allowance):
                faults[number] = _too_long(line, limit, over, is_chat=rules.spares_question)
        if len(numbers) > 1 and _became_equal([lines[number] for number in numbers]):
            problem = f"the cut to {limit} tokens leaves no difference between its members"
            faults.setdefault(numbers[0], Fault("equal after the cut", None, problem, "Raise max_length"))
    return faults


def _became_equal(lines: list[Line]) -> bool:
    return len({line.edited_ids().tobytes() for line in lines}) < len({line.ids.tobytes() for line in lines})


def _too_long(line: Line, limit: int, over: int, *, is_chat: bool) -> Fault:
    fixed = [span for span in line.source.draft.spans if span.slot.cut == "never"]
    longest = max(fixed, key=lambda span: (span.slot.supervise, span.end - span.start), default=None)
    problem = f"it takes {limit + over} tokens after every allowed cut, and the limit is {limit}"
    cure = "Raise max_length, or skip such records with too_long='skip'"
    if longest and is_chat and longest.slot.supervise:
        cure += ", or let the answer be cut with cut_answer=True or Slot(cut='end')"
    elif longest and not is_chat:
        cure += ", or let the text be cut with Slot(cut='end')"
    return Fault("too long", longest.name if longest else None, problem, cure)

"""Drafts in, finished lines out: tokenize, label, squeeze contexts and cut."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from plait._core.errors import Fault
from plait._core.hashing import salt
from plait._text.backend import backend_of
from plait._text.cutting import cut
from plait._text.draft import Draft, Kind, Span
from plait._text.line import Edit, Line
from plait._text.slot import Chunks, Slot
from plait._text.tokenizer import BARE, Tokenizer
from plait._text.tokenizing import tokenize


@dataclass(frozen=True)
class Rules:
    """`labelled` lines know what made each token. `whole` lines are tokenized to the end, even past the limit."""

    tokenizer: Tokenizer
    limit: int | None = None
    labelled: bool = False
    whole: bool = False
    chunks: Chunks | None = None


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
    if rules.labelled:
        for line in lines:
            line.label(backend)
    if rules.chunks:
        faults = _squeeze(lines, rules.chunks, fast) | faults
    if rules.limit is not None:
        faults = _cut_all(lines, rules.limit, reserved or [0] * len(lines), siblings) | faults
    if rules.chunks:
        id = rules.tokenizer.traits.pad_id if rules.chunks.placeholder_id is None else rules.chunks.placeholder_id
        for line in lines:
            if squeezed := line.squeezed:
                ids = np.full(squeezed.placeholders, id, np.uint32)
                line.edits.append(Edit(squeezed.at, squeezed.at + 1, ids, Kind.PLACEHOLDER))
    return lines, faults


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
    lines: list[Line], limit: int, reserved: Sequence[int], siblings: Sequence[int] | None
) -> dict[int, Fault]:
    excesses = [
        len(line) + room + (line.squeezed.placeholders - 1 if line.squeezed else 0) - limit
        for line, room in zip(lines, reserved, strict=True)
    ]
    families = defaultdict(list)
    for number, family in enumerate(siblings or ()):
        families[family].append(number)
    shared: dict[int, int] = {}
    for numbers in families.values():
        shared |= dict.fromkeys(numbers, max(excesses[number] for number in numbers))

    faults = {}
    for number, (line, excess) in enumerate(zip(lines, excesses, strict=True)):
        if shared.get(number, excess) > 0 and (over := cut(line, excess, shared.get(number))):
            faults[number] = _too_long(line, limit, over)
    for numbers in families.values():
        if shared[numbers[0]] > 0 and _became_equal([lines[number] for number in numbers]):
            problem = f"the cut to {limit} tokens leaves no difference between its members"
            faults.setdefault(numbers[0], Fault("equal after the cut", None, problem, "Raise max_length"))
    return faults


def _became_equal(lines: list[Line]) -> bool:
    return len({line.edited_ids().tobytes() for line in lines}) < len({line.ids.tobytes() for line in lines})


def _too_long(line: Line, limit: int, over: int) -> Fault:
    fixed = [span for span in line.source.draft.spans if span.slot.cut == "never"]
    longest = max(fixed, key=lambda span: (span.slot.supervise, span.end - span.start), default=None)
    problem = f"it takes {limit + over} tokens after every allowed cut, and the limit is {limit}"
    cure = "Raise max_length" + (", or let the text be cut with Slot(cut='end')" if longest else "")
    return Fault("too long", longest.name if longest else None, problem, cure)

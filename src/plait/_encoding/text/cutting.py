"""Makes a row fit its limit: a `TokenRow` and its excess of tokens go in, and the row gets edits or windows.

Only the tokens of slots are deleted, and the earlier exchanges of a chat. The rest of the template always stays.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from plait._encoding.text.rendered import CharRange
from plait._encoding.text.slot import Slot, tokens_that_fit
from plait._encoding.text.token_row import NO_IDS, Edit, TokenizedContext, TokenRow

_SHORT_QUESTION = 64  # tokens


class _Cuttable(NamedTuple):
    """The `size` tokens of a slot, from the position `start`. `span` is its span's index, or None for a context."""

    start: int
    size: int
    slot: Slot
    span: int | None


def cut(row: TokenRow, excess: int, shared_excess: int | None = None, allowance: int | None = None) -> int:
    """Delete `excess` tokens, and return how many are still too many.

    Slots are cut by their `order`. A chat loses its oldest exchanges just before the slots of order 0.

    Args:
        shared_excess: For rows that share a prompt, the largest excess among them. Each row cuts its prompt by that
            much, and only then its answer.
        allowance: The most tokens that the prompt may lose.
    """
    prompt_excess = max(excess, shared_excess or 0)

    def priority(cuttable: _Cuttable) -> tuple[bool, int]:
        return shared_excess is not None and cuttable.slot.supervise, cuttable.slot.order or 0

    exchanges = row.tokenized.rendered.exchanges
    deleted = 0
    for (goes_last, order), group in groupby(sorted(_cuttables(row), key=priority), priority):
        cuttables = list(group)
        if exchanges and (goes_last or order >= 0):
            deleted += _drop_exchanges(row, exchanges, prompt_excess - deleted)
            exchanges = ()
        wanted = (excess if goes_last else prompt_excess) - deleted
        if allowance is not None and not any(cuttable.slot.supervise for cuttable in cuttables):
            wanted = min(wanted, allowance - deleted)
        if wanted > 0:
            deleted += _cut_longest_first(row, cuttables, wanted)
    if exchanges:
        deleted += _drop_exchanges(row, exchanges, prompt_excess - deleted)
    return max(0, excess - deleted)


def drop_after_answer(row: TokenRow) -> int:
    """Delete what follows a chat's last answer, which teaches nothing, and return how many tokens that was."""
    after_answer = row.tokenized.rendered.after_answer
    return _drop_exchanges(row, [after_answer], 1) if after_answer else 0


def prompt_allowance(row: TokenRow, excess: int, limit: int) -> int | None:
    """Return the most tokens that a chat's prompt may lose, history included, or None if it may lose all `excess`.

    Neither a long answer nor a long system message may crowd the question out. The question keeps 64 tokens, or half
    the room that it shares with the answer if that is less, but no less than an eighth of the `limit`. Where that
    binds, an answer that can be cut gives the question its full half.
    """
    rendered = row.tokenized.rendered
    history = sum(stop - start for exchange in rendered.exchanges for start, stop in _token_ranges(row, exchange))
    question = sum(cuttable.size for cuttable in _cuttables(row) if not cuttable.slot.supervise)
    answers = [span for span in rendered.spans if span.slot.supervise]
    question_left = question - (excess - history)
    room = question_left + sum(stop - start for start, stop in map(row.within, answers))
    half = min(question, room // 2)
    least = min(question, _SHORT_QUESTION, max(half, limit // 8))
    if question_left >= least:
        return None
    may_cut_answer = any(span.slot.cut != "never" for span in answers)
    return history + question - (max(half, least) if may_cut_answer else least)


def lost_range(size: int, keep: int, cut: str | None) -> tuple[int, int]:
    """Return which of `size` tokens go: to keep 4 of 10, (4, 10) at the "end" and (2, 8) in the "middle"."""
    start = {"end": keep, "start": 0}.get(cut or "", (keep + 1) // 2)
    return start, start + size - keep


def split_into_windows(row: TokenRow, excess: int, learns_all: bool, may_cut: bool) -> int:
    """Give the row its `windows`, and return how many tokens are still too many.

    Each window has some of one slot's tokens, and all the rest of the row. Ten tokens with room for 6 and an overlap of
    2 give 0-5 and 4-9, as the tokenizer's own overflow does. Other slots are cut only if they leave the window no room
    to advance, and then they share what room there is with its step.
    """
    span = next((span for span in row.tokenized.rendered.spans if span.slot.cut == "window"), None)
    if span is None:  # its segment was left out
        return cut(row, excess) if may_cut else excess
    start, stop = row.within(span)
    size = stop - start
    is_learnt = learns_all or span.slot.supervise
    overlap = span.slot.overlap + 1 if is_learnt else span.slot.overlap  # a row's first token is no target
    room, least_room = size - excess, min(size, overlap + 1)
    if room < least_room:
        spare = sum(cuttable.size - 1 for cuttable in _cuttables(row)) if may_cut else 0
        if room + spare < least_room:
            return least_room - (room + spare)
        wanted_room = min(size, overlap + max((room + spare - overlap) // 2, 1))
        room = wanted_room - cut(row, wanted_room - room)
    if room < size:
        firsts = range(start, stop - overlap, room - overlap)
        # A target is best learnt with the most text before it, and a tag with text on both sides.
        margin = overlap if is_learnt else overlap // 2
        owned_bounds = [0, *(first + margin for first in firsts[1:]), len(row.ids)]
        row.windows = [
            _window(
                row,
                [Edit(start, first), Edit(min(first + room, stop), stop)],
                (owned_bounds[index], owned_bounds[index + 1]),
            )
            for index, first in enumerate(firsts)
        ]
    return 0


def _window(row: TokenRow, deletions: list[Edit], owned: tuple[int, int]) -> TokenRow:
    window = row.copy()
    window.edits = [*row.edits, *(edit for edit in deletions if edit.start < edit.stop)]
    window.owned = owned
    return window


def _cuttables(row: TokenRow) -> list[_Cuttable]:
    cuttables = []
    for index, span in enumerate(row.tokenized.rendered.spans):
        if span.slot.cut not in ("never", "window"):
            start, stop = row.within(span)
            cuttables.append(_Cuttable(start, stop - start, span.slot, index))
    if (context := row.context) and context.slot.cut != "never":
        cuttables.append(_Cuttable(context.position, context.placeholders, context.slot, None))
    return [cuttable for cuttable in cuttables if cuttable.size]


def _cut_longest_first(row: TokenRow, cuttables: list[_Cuttable], wanted: int) -> int:
    """Delete up to `wanted` tokens from slots of one order, and return how many went."""
    omissions = row.tokenized.omissions
    texts = _by_text(row, cuttables)
    full_sizes = [
        sum(part.size + (omissions[part.span].tokens if part.span in omissions else 0) for part in parts)
        for parts in texts
    ]
    room = sum(cuttable.size for cuttable in cuttables) - wanted
    deleted = 0
    for parts, keep in zip(texts, _share_room(full_sizes, room), strict=True):
        start, stop = lost_range(sum(part.size for part in parts), keep, parts[0].slot.cut)
        for part in parts:
            first, end = max(start, 0), min(stop, part.size)
            if first < end and part.span is not None:
                deleted += _cut_span(row, part, part.span, first, end)
            elif first < end and row.context:
                deleted += _cut_context(row, row.context, keep)
            start, stop = start - part.size, stop - part.size
    return deleted


def _by_text(row: TokenRow, cuttables: list[_Cuttable]) -> list[list[_Cuttable]]:
    """Gather the parts of each text. Only a message has several."""
    spans = row.tokenized.rendered.spans
    texts: dict[str | int | None, list[_Cuttable]] = {}
    for each in cuttables:
        key = spans[each.span].name if each.span is not None and spans[each.span].is_part else each.span
        texts.setdefault(key, []).append(each)
    return list(texts.values())


def _share_room(sizes: Sequence[int], room: int) -> list[int]:
    """Share `room` so that the longest lose first and each keeps a token: [2, 9, 9] in 11 gives [2, 4, 5]."""
    kept = list(sizes)
    room = max(room, len(sizes))
    for done, index in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        kept[index] = min(sizes[index], room // (len(sizes) - done))
        room -= kept[index]
    return kept


def _cut_span(row: TokenRow, cuttable: _Cuttable, index: int, start: int, stop: int) -> int:
    """Delete a span's tokens from `start` up to `stop`, which count from its first, and return how many went."""
    if cuttable.slot.cut == "random":  # the row keeps these tokens, and each epoch draws which so many it loses
        end = cuttable.start + cuttable.size
        start, stop = end - (stop - start), end
        row.cuts.append((start, stop - start, row.ids[start:stop]))
        return stop - start
    omitted = 0
    if omission := row.tokenized.omissions.get(index):  # estimated from the span's own tokens a character
        span = row.tokenized.rendered.spans[index]
        omitted = (omission.stop - omission.start) * cuttable.size // (span.end - span.start)
    row.delete(cuttable.start + start, cuttable.start + stop, omitted)
    return stop - start


def _cut_context(row: TokenRow, context: TokenizedContext, placeholders: int) -> int:
    """Cut the context's own ids until it needs only so many placeholders, and return how many of those went."""
    chunks, before = context.slot.chunks, context.placeholders
    keep = tokens_that_fit(chunks, placeholders, len(context.ids), context.ratio) if chunks else 0
    start, stop = lost_range(len(context.ids), keep, context.slot.cut)
    context.ids = np.delete(context.ids, slice(start, stop))
    row.cuts.append((context.position, stop - start, NO_IDS))  # the lost ids are another tokenizer's
    return before - context.placeholders


def _token_ranges(row: TokenRow, ranges: Sequence[CharRange]) -> list[tuple[int, int]]:
    base, offsets = row.segment_starts[0], row.tokenized.offsets[0]
    return [(base + offsets.first_ending_after(start), base + offsets.first_ending_after(end)) for start, end in ranges]


def _drop_exchanges(row: TokenRow, exchanges: Sequence[Sequence[CharRange]], wanted: int) -> int:
    """Delete whole exchanges, oldest first, until `wanted` tokens are gone. Return how many went."""
    dropped: list[list[int]] = []
    deleted = 0
    for exchange in exchanges:
        if deleted >= wanted:
            break
        for start, stop in _token_ranges(row, exchange):
            deleted += stop - start
            if dropped and dropped[-1][1] == start:  # neighbours count as one cut
                dropped[-1][1] = stop
            elif start < stop:
                dropped.append([start, stop])
    for start, stop in dropped:
        row.delete(start, stop)
    return deleted

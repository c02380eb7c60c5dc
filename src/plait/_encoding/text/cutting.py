"""Bring a row within its limit by deleting tokens of its slots, and nothing else."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from plait._encoding.text.chunking import tokens_that_fit
from plait._encoding.text.rendered import Place
from plait._encoding.text.slot import Slot
from plait._encoding.text.token_row import NO_IDS, Squeezed, TokenRow

_SHORT_QUESTION = 64  # tokens


class _Stretch(NamedTuple):
    """`size` cuttable tokens from `start`. `span` is its span's number, or None for a context's placeholders."""

    start: int
    size: int
    slot: Slot
    span: int | None


def cut(token_row: TokenRow, excess: int, shared_excess: int | None = None, allowance: int | None = None) -> int:
    """Delete `excess` tokens, and return how many are still too many.

    Slots go in their order, and a chat's oldest exchanges just before order 0. Siblings pass the largest excess
    among them as `shared_excess`, by which they all cut their prompts; their answers then go last. Prompts lose
    no more than their `allowance`.
    """
    shared = shared_excess is not None
    wanted = max(excess, shared_excess or 0)

    def stage(stretch: _Stretch) -> tuple[bool, int]:
        return shared and stretch.slot.supervise, stretch.slot.order or 0

    stages = [(key, list(group)) for key, group in groupby(sorted(_stretches(token_row), key=stage), stage)]
    exchanges, deleted = token_row.source.rendered.exchanges, 0
    for key, stretches in [*stages, ((True, 1 << 62), [])]:
        if exchanges and key >= (False, 0):
            deleted, exchanges = deleted + _drop_exchanges(token_row, exchanges, wanted - deleted), ()
        still = (excess if key[0] else wanted) - deleted
        if allowance is not None and not any(stretch.slot.supervise for stretch in stretches):
            still = min(still, allowance - deleted)
        if still > 0 and stretches:
            room = sum(stretch.size for stretch in stretches) - still
            sizes = [_whole_size(token_row, stretch) for stretch in stretches]
            for stretch, keep in zip(stretches, share(sizes, room), strict=True):
                if keep < stretch.size:
                    deleted += _shrink(token_row, stretch, keep)
    return max(0, excess - deleted)


def spare_tokens(token_row: TokenRow) -> int:
    """The most that `cut` can delete from a row that is no chat."""
    return sum(stretch.size - 1 for stretch in _stretches(token_row))


def drop_ending(token_row: TokenRow) -> int:
    """Delete what follows a chat's last answer, which teaches nothing, and return how many tokens that was."""
    return _drop_exchanges(token_row, [token_row.source.rendered.ending], 1) if token_row.source.rendered.ending else 0


def prompt_allowance(token_row: TokenRow, excess: int, limit: int) -> int | None:
    """The most that a chat's prompt may lose, old exchanges included, or None if it may bear the whole `excess`.

    Neither a long answer nor a long system message may crowd the question out. It keeps 64 tokens, or half the room
    that it shares with the answer if that is less, but no less than an eighth of the `limit`. Where that binds, an
    answer that can be cut gives the question its full half.
    """
    rendered = token_row.source.rendered
    old = sum(stop - start for exchange in rendered.exchanges for start, stop in _tokens_of(token_row, exchange))
    question = sum(stretch.size for stretch in _stretches(token_row) if not stretch.slot.supervise)
    answers = [span for span in rendered.spans if span.slot.supervise]
    left = question - (excess - old)
    room = left + sum(stop - start for start, stop in map(token_row.within, answers))
    fair_share = min(question, room // 2)
    least = min(question, _SHORT_QUESTION, max(fair_share, limit // 8))
    if left >= least:
        return None
    may_cut_answer = any(span.slot.cut != "never" for span in answers)
    return old + question - (max(fair_share, least) if may_cut_answer else least)


def share(sizes: Sequence[int], room: int) -> list[int]:
    """Share `room` so that the longest lose first and each keeps a token: [2, 9, 9] in 11 gives [2, 4, 5]."""
    kept, room = list(sizes), max(room, len(sizes))
    for done, number in enumerate(sorted(range(len(sizes)), key=sizes.__getitem__)):
        kept[number] = min(sizes[number], room // (len(sizes) - done))
        room -= kept[number]
    return kept


def lost_range(size: int, keep: int, cut: str | None) -> tuple[int, int]:
    start = {"end": keep, "start": 0}.get(cut or "", (keep + 1) // 2)
    return start, start + size - keep


def _stretches(token_row: TokenRow) -> list[_Stretch]:
    stretches = []
    for number, span in enumerate(token_row.source.rendered.spans):
        if span.slot.cut not in ("never", "window"):
            start, stop = token_row.within(span)
            stretches.append(_Stretch(start, stop - start, span.slot, number))
    if (squeezed := token_row.squeezed) and squeezed.context.slot.cut != "never":
        stretches.append(_Stretch(squeezed.at, squeezed.placeholders, squeezed.context.slot, None))
    return [stretch for stretch in stretches if stretch.size]


def _whole_size(token_row: TokenRow, stretch: _Stretch) -> int:
    omissions = token_row.source.omissions
    return stretch.size + (omissions[stretch.span].tokens if stretch.span in omissions else 0)


def _tokens_of(token_row: TokenRow, exchange: Sequence[Place]) -> list[Place]:
    base, offsets = token_row.bases[0], token_row.source.offsets[0]
    return [(base + offsets.ending_after(start), base + offsets.ending_after(end)) for start, end in exchange]


def _drop_exchanges(token_row: TokenRow, exchanges: Sequence[Sequence[Place]], wanted: int) -> int:
    dropped: list[list[int]] = []
    deleted = 0
    for exchange in exchanges:
        if deleted >= wanted:
            break
        for start, stop in _tokens_of(token_row, exchange):
            deleted += stop - start
            if dropped and dropped[-1][1] == start:
                dropped[-1][1] = stop
            elif start < stop:
                dropped.append([start, stop])
    for start, stop in dropped:
        token_row.delete(start, stop)
    return deleted


def _shrink(token_row: TokenRow, stretch: _Stretch, keep: int) -> int:
    if stretch.span is None:
        return _shrink_context(token_row, token_row.squeezed, keep) if token_row.squeezed else 0
    unseen = 0
    if omission := token_row.source.omissions.get(stretch.span):
        span = token_row.source.rendered.spans[stretch.span]
        unseen = (omission.stop - omission.start) * stretch.size // (span.end - span.start)
    start, stop = lost_range(stretch.size, keep, stretch.slot.cut)
    token_row.delete(stretch.start + start, stretch.start + stop, unseen)
    return stop - start


def _shrink_context(token_row: TokenRow, squeezed: Squeezed, placeholders: int) -> int:
    slot, before = squeezed.context.slot, squeezed.placeholders
    keep = tokens_that_fit(slot.chunks, placeholders, len(squeezed.ids), squeezed.ratio) if slot.chunks else 0
    start, stop = lost_range(len(squeezed.ids), keep, slot.cut)
    squeezed.ids = np.delete(squeezed.ids, slice(start, stop))
    token_row.cuts.append((squeezed.at, stop - start, NO_IDS))  # its ids are another tokenizer's
    return before - squeezed.placeholders

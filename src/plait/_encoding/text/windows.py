"""A row that is too long becomes several, each with one stretch of a slot's text and all the rest of the template."""

from __future__ import annotations

import copy

from plait._encoding.text.cutting import cut, spare_tokens
from plait._encoding.text.token_row import Edit, TokenRow


def split_into_windows(token_row: TokenRow, excess: int, *, learns_all: bool, may_cut: bool) -> int:
    """Give the row its `windows`, and return how many tokens are still too many.

    Ten tokens with room for 6 and an overlap of 2 give 0-5 and 4-9, as the tokenizer's own overflow does. Other slots
    are cut only if they leave no room to move on, and then share what room there is with the window's step.
    """
    span = next((span for span in token_row.source.rendered.spans if span.slot.cut == "window"), None)
    if span is None:  # its segment was left out
        return cut(token_row, excess) if may_cut else excess
    (start, stop), is_learnt = token_row.within(span), learns_all or span.slot.supervise
    size, shared = stop - start, span.slot.overlap + is_learnt
    room, least = size - excess, min(size, shared + 1)
    if room < least:
        most = room + (spare_tokens(token_row) if may_cut else 0)
        if most < least:
            return least - most
        wanted = min(size, shared + max((most - shared) // 2, 1))
        room = wanted - cut(token_row, wanted - room)
    if room < size:
        firsts = range(start, stop - shared, room - shared)
        # A target is best learnt with the most text before it, and a tag with text on both sides.
        bounds = [0, *(first + (shared if is_learnt else shared // 2) for first in firsts[1:]), len(token_row.ids)]
        token_row.windows = [
            _window(token_row, [Edit(start, first), Edit(min(first + room, stop), stop)], (bounds[n], bounds[n + 1]))
            for n, first in enumerate(firsts)
        ]
    return 0


def _window(whole: TokenRow, deletions: list[Edit], owned: tuple[int, int]) -> TokenRow:
    window = copy.copy(whole)  # it shares the whole row's arrays
    window.edits, window.owned = [*whole.edits, *(edit for edit in deletions if edit.start < edit.stop)], owned
    return window

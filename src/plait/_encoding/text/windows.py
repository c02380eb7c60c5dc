"""The windows of many documents at once, where every token is learnt and only special tokens stand around them.

It gives what `cutting.split_into_windows` gives one row at a time, and takes no Python for each document.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from plait._core.ragged import Array, Ragged, offsets_of, ranges
from plait._encoding.text.rendered import REPEATED, Kind


class Windows(NamedTuple):
    """Each window's `ids`, the `kinds` of all their tokens, and the `counts` of windows of each document."""

    ids: Ragged
    kinds: Array
    counts: Array

    @classmethod
    def concatenate(cls, pieces: Sequence[Windows]) -> Windows:
        ids, kinds, counts = zip(*pieces, strict=True)
        return cls(Ragged.concatenate(ids), np.concatenate(kinds), np.concatenate(counts))

    def take(self, documents: Array) -> Windows:
        windows = Ragged.from_lengths(np.arange(len(self.ids)), self.counts).take(documents).values
        kinds = Ragged(self.kinds, self.ids.offsets).take(windows).values
        return Windows(self.ids.take(windows), kinds, self.counts[documents])


@dataclass(frozen=True)
class WindowShape:
    """Each window has the ids `before`, up to `room` of its document's tokens, and the ids `after`.

    Its first `overlap` tokens are the last of the window before it.
    """

    before: Sequence[int]
    after: Sequence[int]
    room: int
    overlap: int

    @property
    def special_count(self) -> int:
        return len(self.before) + len(self.after)

    def windows(self, documents: Ragged) -> Windows:
        """With room for 3 and an overlap of 1, [1, 2, 3, 4, 5, 6] gives [1, 2, 3], [3, 4, 5] and [5, 6]."""
        step = self.room - self.overlap
        counts = np.maximum(-((self.overlap - documents.lengths) // step), 1)
        firsts = documents.starts.repeat(counts) + ranges(0, counts) * step
        sizes = np.minimum(documents.offsets[1:].repeat(counts) - firsts, self.room)
        offsets = offsets_of(sizes + self.special_count)
        before = offsets[:-1, None] + np.arange(len(self.before))
        after = offsets[1:, None] - len(self.after) + np.arange(len(self.after))
        later = np.flatnonzero(ranges(0, counts))  # the windows that are not their document's first
        repeats = offsets[later, None] + len(self.before) + np.arange(self.overlap)

        # All other places hold each token once, in order. A mask puts them there much faster than indices would.
        is_new = np.ones(offsets[-1], np.bool_)
        is_new[before] = is_new[after] = is_new[repeats] = False
        ids = np.empty(offsets[-1], np.uint32)
        ids[is_new] = documents.flat
        ids[before], ids[after] = self.before, self.after
        ids[repeats] = documents.values[firsts[later, None] + np.arange(self.overlap)]

        kinds = np.full(offsets[-1], Kind.CONTENT.value, np.uint8)
        kinds[before] = kinds[after] = Kind.TEMPLATE.value
        for learnt_elsewhere in (before[later], repeats, after[later - 1]):
            kinds[learnt_elsewhere] += REPEATED
        return Windows(Ragged(ids, offsets), kinds, counts)

"""Which of the ids that a `Tokens` field was given it keeps: all but the padding, and but what a cut takes."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from plait._core.ragged import Array, Ragged, offsets_of
from plait._encoding.fields.streams.names import cuts_table


@dataclass(frozen=True)
class TokenSelection:
    """The kept tokens of some rows. It selects from any array that has an entry for each `given` token.

    Attributes:
        padding, lengths: How many tokens stand before each row's real ones, and how many those are.
        cut_starts, cut_counts: Where among the real tokens a cut starts, and how many it takes. 0 without a cut.
    """

    given: Ragged
    padding: Array
    lengths: Array
    cut_starts: Array
    cut_counts: Array

    @classmethod
    def uncut(cls, given: Ragged, padding: Array, lengths: Array) -> TokenSelection:
        return cls(given, padding, lengths, np.zeros_like(lengths), np.zeros_like(lengths))

    @property
    def kept_lengths(self) -> Array:
        return self.lengths - self.cut_counts

    @property
    def is_cut(self) -> Array:
        return self.cut_counts > 0

    @cached_property
    def is_kept(self) -> Array:
        """For each given token, whether it is kept."""
        # A row has five runs: padding, the tokens before the cut, the cut, the tokens after it, and padding.
        after, last_padding = self.kept_lengths - self.cut_starts, self.given.lengths - self.padding - self.lengths
        runs = np.stack([self.padding, self.cut_starts, self.cut_counts, after, last_padding], axis=1)
        return np.tile([False, True, False, True, False], len(runs)).repeat(runs.ravel())

    def kept(self, entries: Array) -> Array:
        """Return the entries of the kept tokens. If all are kept, nothing is copied."""
        return entries if self.kept_lengths.sum() == len(entries) else entries[self.is_kept]

    def kept_rows(self, entries: Array) -> Ragged:
        return Ragged.from_lengths(self.kept(entries), self.kept_lengths)

    def labels_among(self, marked: Array) -> Array:
        """Return `marked` without each row's first kept token, which nothing predicts."""
        firsts = self.given.starts + self.padding + np.where(self.cut_starts == 0, self.cut_counts, 0)
        labels = marked.copy()
        labels[firsts[self.kept_lengths > 0]] = False
        return labels

    def before_last_answer(self, marked: Array) -> TokenSelection:
        """End each row before its last run of labels. A row without labels stays whole."""
        lengths = self.lengths.copy()
        for item, labels in enumerate(Ragged(self.labels_among(marked), self.given.offsets)):
            run_starts = np.flatnonzero(labels[1:] & ~labels[:-1]) + 1
            if len(run_starts):
                lengths[item] = run_starts[-1] - self.padding[item]
        return replace(self, lengths=lengths)

    def cuts(self) -> Ragged:
        """Return each row's cut, as a stream stores it."""
        cuts = []
        for item in self.is_cut.nonzero()[0].tolist():
            start, count = self.cut_starts[item], self.cut_counts[item]
            cuts.append((start, count, self.given[item][self.padding[item] + start :][:count]))
        return Ragged(cuts_table(cuts), offsets_of(self.is_cut))

    def locate(self, item: int, slot: str | None, start: int, end: int) -> list[tuple[int, int, int]]:
        """Find a range of the given tokens among the kept ones, as `EncodedStream.locate` does."""
        start, end = start - int(self.padding[item]), end - int(self.padding[item])
        if not 0 <= start < end <= self.lengths[item]:
            raise IndexError(f"its {self.lengths[item]} tokens")
        first, count = int(self.cut_starts[item]), int(self.cut_counts[item])
        if start < first + count and first < end:
            return []
        moved = 0 if end <= first else count
        return [(0, start - moved, end - moved)]

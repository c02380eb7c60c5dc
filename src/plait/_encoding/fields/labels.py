"""Which tokens of a rendered stream are targets."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from plait._core.arrays import Arrays
from plait._core.padding import IGNORED
from plait._core.ragged import Array
from plait._encoding.fields.stream_columns import StreamColumns
from plait._encoding.layouts import Layout
from plait._encoding.text.rendered import Kind


@dataclass(frozen=True)
class Labels:
    """The targets are the answers' tokens or, with `everything`, all but placeholders. A `REPEATED` token is none.

    Attributes:
        key: "labels" or "shift_labels".
        has_kinds: Whether the store says what made each token. It need not where every token is a target.
    """

    key: str
    names: StreamColumns
    everything: bool
    has_kinds: bool

    def at(self, columns: Arrays, places: Array) -> Array:
        """Which of these places in the store hold targets."""
        if not self.has_kinds:
            return np.ones(len(places), np.bool_)
        return ~self._are_ignored(columns[self.names.kinds].take(places))

    def lay_out(self, columns: Arrays, starts: Array, canvas: Layout) -> Array:
        labels = canvas.fill(columns[self.names.ids], starts, IGNORED)
        if self.has_kinds:
            kinds = canvas.fill(columns[self.names.kinds], starts, 0, np.uint8)
            np.copyto(labels, IGNORED, where=self._are_ignored(kinds))
        return labels

    def _are_ignored(self, kinds: Array) -> Array:
        return kinds >= Kind.PLACEHOLDER.value if self.everything else kinds != Kind.SUPERVISED.value

"""The tokens of several stores as one column."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from plait._core.ragged import Array, offsets_of


class Chain:
    """Flat arrays end to end, without a copy. It is read by rows, and no row runs from one piece into the next."""

    def __init__(self, pieces: Sequence[Array]) -> None:
        self.pieces, self.dtype = pieces, pieces[0].dtype
        offsets = offsets_of([len(piece) for piece in pieces])
        self.shape, self._firsts, self._inner_bounds = (int(offsets[-1]),), offsets.tolist(), offsets[1:-1]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, places: slice | Array) -> Array:
        return self.take(np.arange(places.start, places.stop) if isinstance(places, slice) else places)

    def take(self, places: Array) -> Array:
        values = np.empty(len(places), self.dtype)
        for piece, first, chosen in self.by_piece(places):
            values[chosen] = piece.take(places[chosen] - first)
        return values

    def by_piece(self, places: Array) -> Iterator[tuple[Array, int, Array]]:
        """Each piece that holds any of the places, the place of its first value, and which places it holds."""
        numbers = self._inner_bounds.searchsorted(places, "right")
        for number in np.bincount(numbers).nonzero()[0].tolist():
            yield self.pieces[number], self._firsts[number], (numbers == number).nonzero()[0]

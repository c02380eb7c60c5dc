"""The tokens of several stores as one column."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from plait._core.ragged import Array, offsets_of
from plait._core.sliding import Sliding


class Chain:
    """Flat arrays of one type, end to end, without a copy.

    A gather from each piece in turn would cost more than the rest of a batch. So one array spans the addresses from
    the lowest piece to the highest, and one gather reads them all. What lies between the pieces must never be read:
    that array stays in this class, and every place is checked against its piece's end.
    """

    def __init__(self, pieces: Sequence[Array]) -> None:
        self.pieces, self.dtype = pieces, pieces[0].dtype
        self._filled = [np.require(piece, self.dtype, ["C", "A"]) for piece in pieces if len(piece)]
        lengths = np.array([len(piece) for piece in self._filled], np.int64)
        offsets = offsets_of(lengths)
        self.shape, self._ends = (int(offsets[-1]),), offsets[1:]
        self._memory, self._moves = np.zeros(0, self.dtype), lengths
        if self._filled:
            addresses = np.array([piece.ctypes.data for piece in self._filled])
            firsts = (addresses - addresses.min()) // self.dtype.itemsize
            lowest = self._filled[addresses.argmin()]
            self._memory = as_strided(lowest, (int((firsts + lengths).max()),), (lowest.itemsize,), writeable=False)
            self._moves = firsts - offsets[:-1]

    def __reduce__(self) -> tuple[object, ...]:
        return Chain, (self.pieces,)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, places: slice | Array) -> Array:
        return self.take(np.arange(places.start, places.stop) if isinstance(places, slice) else places)

    def take(self, places: Array) -> Array:
        addresses, inside = self._locate(places, 1)
        if not inside.all():
            raise IndexError(f"a place is not among the {len(self):,} of the column")
        return self._memory.take(addresses)

    def take_rows(self, starts: Array, lengths: Array, places: Array) -> Array:
        """Rows end to end. `places` is `ranges(0, lengths)`."""
        addresses, inside = self._locate(starts, lengths)
        if inside.all():
            return self._memory.take(addresses.repeat(lengths) + places)
        return self.take(starts.repeat(lengths) + places)

    def windows(self, starts: Array, width: int) -> Array:
        """Row `i` is `self[starts[i]:starts[i] + width]`, with any values where that runs over either end."""
        if not (len(self) and len(starts) and width):
            return np.zeros((len(starts), width), self.dtype)
        addresses, inside = self._locate(starts, width)
        windows = Sliding(self._memory, width)
        if inside.all():
            return windows[addresses]
        rows = np.empty((len(starts), width), self.dtype)
        rows[inside] = windows[addresses[inside]]
        places = (starts[~inside, None] + np.arange(width)).clip(0, len(self) - 1)
        rows[~inside] = self.take(places.ravel()).reshape(places.shape)
        return rows

    def _locate(self, starts: Array, lengths: Array | int) -> tuple[Array, Array]:
        """Where each span starts in the spanning array, and whether all of it lies in one piece."""
        if not len(self):
            return starts, np.zeros(len(starts), np.bool_)
        pieces = self._ends[:-1].searchsorted(starts, "right")
        return starts + self._moves.take(pieces), (starts >= 0) & (starts + lengths <= self._ends.take(pieces))

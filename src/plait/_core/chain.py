"""The tokens of several stores as one array."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from plait._core.ragged import Array, SlidingWindows, offsets_of


class ChainedArray:
    """Flat arrays of one dtype that read as if they were concatenated, without a copy.

    Gathering from each piece in turn would cost more than the rest of a batch. So `_memory` is one view that spans
    the addresses from the lowest piece to the highest, and a single gather reads from all of them. The memory between
    the pieces must never be read, so that view stays in this class, and every index is checked against its piece's end.
    """

    def __init__(self, pieces: Sequence[Array]) -> None:
        self.pieces, self.dtype = pieces, pieces[0].dtype
        self._filled = [np.require(piece, self.dtype, ["C", "A"]) for piece in pieces if len(piece)]
        lengths = np.array([len(piece) for piece in self._filled], np.int64)
        offsets = offsets_of(lengths)
        self.shape, self._ends = (int(offsets[-1]),), offsets[1:]
        self._memory, self._shifts = np.zeros(0, self.dtype), lengths
        if self._filled:
            addresses = np.array([piece.ctypes.data for piece in self._filled])
            firsts = (addresses - addresses.min()) // self.dtype.itemsize
            lowest = self._filled[addresses.argmin()]
            self._memory = as_strided(lowest, (int((firsts + lengths).max()),), (lowest.itemsize,), writeable=False)
            self._shifts = firsts - offsets[:-1]

    def __reduce__(self) -> tuple[object, ...]:
        return ChainedArray, (self.pieces,)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, indices: slice | Array) -> Array:
        return self.take(np.arange(indices.start, indices.stop) if isinstance(indices, slice) else indices)

    def take(self, indices: Array) -> Array:
        addresses, inside = self._locate(indices, 1)
        if not inside.all():
            raise IndexError(f"an index is outside the array's {len(self):,} entries")
        return self._memory.take(addresses)

    def take_rows(self, starts: Array, lengths: Array, indices: Array) -> Array:
        """Return some rows end to end. `indices` is `ranges(0, lengths)`, which the caller has at hand."""
        addresses, inside = self._locate(starts, lengths)
        if inside.all():
            return self._memory.take(addresses.repeat(lengths) + indices)
        return self.take(starts.repeat(lengths) + indices)

    def windows(self, starts: Array, width: int) -> Array:
        """Return a matrix whose row `i` is `self[starts[i]:starts[i] + width]`. Past either end it holds any values."""
        if not (len(self) and len(starts) and width):
            return np.zeros((len(starts), width), self.dtype)
        addresses, inside = self._locate(starts, width)
        windows = SlidingWindows(self._memory, width)
        if inside.all():
            return windows[addresses]
        rows = np.empty((len(starts), width), self.dtype)
        rows[inside] = windows[addresses[inside]]
        indices = (starts[~inside, None] + np.arange(width)).clip(0, len(self) - 1)
        rows[~inside] = self.take(indices.ravel()).reshape(indices.shape)
        return rows

    def _locate(self, starts: Array, lengths: Array | int) -> tuple[Array, Array]:
        """Return where each span starts in `_memory`, and whether all of it lies in one piece."""
        if not len(self):
            return starts, np.zeros(len(starts), np.bool_)
        pieces = self._ends[:-1].searchsorted(starts, "right")
        return starts + self._shifts.take(pieces), (starts >= 0) & (starts + lengths <= self._ends.take(pieces))

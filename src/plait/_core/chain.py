"""The tokens of several stores as one array."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from plait._core.ragged import Array, SlidingWindows, offsets_of


class ChainedArray:
    """Arrays that read as if they were concatenated, without a copy. All methods but indexing see them as flat.

    Gathering from each piece in turn would cost more than the rest of a batch. So `_memory` is one view that spans
    the addresses from the lowest piece to the highest, and a single gather reads from all of them. The memory between
    the pieces must never be read, so that view stays in this class, and every index is checked against its piece's end.
    """

    def __init__(self, pieces: Sequence[Array]) -> None:
        self.pieces, self.dtype = pieces, np.result_type(*{piece.dtype for piece in pieces})
        self._filled = [np.require(piece, self.dtype, ["C", "A"]).reshape(-1) for piece in pieces if piece.size]
        lengths = np.array([len(piece) for piece in self._filled], np.int64)
        offsets = offsets_of(lengths)
        self.shape = (sum(map(len, pieces)), *pieces[0].shape[1:])
        self._size, self._ends = int(offsets[-1]), offsets[1:]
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
        if isinstance(indices, slice):
            if len(self.shape) == 1 and 0 <= indices.start < indices.stop <= self._size:
                piece = int(self._ends.searchsorted(indices.start, "right"))
                if indices.stop <= (end := int(self._ends[piece])):  # a view, since a row may have megabytes
                    first = end - len(self._filled[piece])
                    return self._filled[piece][indices.start - first : indices.stop - first]
            indices = np.arange(indices.start, indices.stop)
        if len(self.shape) == 1:
            return self.take(indices)
        width = math.prod(self.shape[1:])
        return self.windows(indices.astype(np.int64) * width, width).reshape(len(indices), *self.shape[1:])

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
        if not (self._size and len(starts) and width):
            return np.zeros((len(starts), width), self.dtype)
        addresses, inside = self._locate(starts, width)
        windows = SlidingWindows(self._memory, width)
        if inside.all():
            return windows[addresses]
        rows = np.empty((len(starts), width), self.dtype)
        rows[inside] = windows[addresses[inside]]
        indices = (starts[~inside, None] + np.arange(width)).clip(0, self._size - 1)
        rows[~inside] = self.take(indices.ravel()).reshape(indices.shape)
        return rows

    def _locate(self, starts: Array, lengths: Array | int) -> tuple[Array, Array]:
        """Return where each span starts in `_memory`, and whether all of it lies in one piece."""
        if not self._size:
            return starts, np.zeros(len(starts), np.bool_)
        pieces = self._ends[:-1].searchsorted(starts, "right")
        return starts + self._shifts.take(pieces), (starts >= 0) & (starts + lengths <= self._ends.take(pieces))

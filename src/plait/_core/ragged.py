"""Rows of unequal length in one flat array, and the arithmetic on their lengths."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_BLOCK = 1 << 22  # indices at a time


@dataclass(frozen=True, slots=True)
class Ragged:
    """Rows of unlike lengths in one array: [[7, 8], [], [9]] has the `values` [7, 8, 9] and `offsets` [0, 2, 2, 3].

    It has a `len`, gives a row for an index, and can be iterated. `lengths` has each row's length.
    """

    values: Array
    offsets: Array

    @classmethod
    def of(cls, rows: Iterable[Any]) -> Ragged:
        """Make one from lists or arrays, which may differ only in their first dimension."""
        arrays = [np.asarray(row) for row in rows]
        # An empty list has become an array of floats, and would turn the other rows' whole numbers into floats too.
        typed = [row for row in arrays if row.shape != (0,) or row.dtype != np.float64]
        values = np.concatenate([row for row in typed if len(row)] or typed or [np.zeros(0, np.int64)])
        return cls.from_lengths(values, [len(row) for row in arrays])

    @classmethod
    def from_lengths(cls, values: Array, lengths: Array | Sequence[int]) -> Ragged:
        return cls(values, offsets_of(lengths))

    @classmethod
    def from_lists(cls, rows: Iterable[list[int]]) -> Ragged:
        """Convert lists of ids to uint32. Raises TypeError or OverflowError for anything else."""
        flat, offsets = array("Q"), [0]  # of all ways from Python ints to an array, this type's `fromlist` is fastest
        extend, mark = flat.fromlist, offsets.append
        for row in rows:
            extend(row)
            mark(len(flat))
        values = np.frombuffer(flat, np.uint64)
        if flat and values[values.argmax()] >= 1 << 32:
            raise OverflowError("an id does not fit 32 bits")
        return cls(values.astype(np.uint32), np.fromiter(offsets, np.int64, len(offsets)))

    @classmethod
    def concatenate(cls, pieces: Sequence[Ragged]) -> Ragged:
        values = np.concatenate([piece.flat for piece in pieces])
        return cls.from_lengths(values, np.concatenate([piece.lengths for piece in pieces]))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> Array:
        return self.values[self.offsets[row] : self.offsets[row + 1]]

    def __iter__(self) -> Iterator[Array]:
        return (self.values[start:stop] for start, stop in pairwise(self.offsets.tolist()))

    def mask(self) -> Array:
        """Return an int64 matrix with 1 where `pad` has a value, and 0 where it has padding."""
        lengths = self.lengths
        return (np.arange(lengths.max(initial=0)) < lengths[:, None]).astype(np.int64)

    def pad(self, fill: float, dtype: Any = None) -> Array:
        """Return the rows as one array, filled on the right.

        Without a `dtype`, whole numbers become int64, and the type is widened if it cannot hold `fill`.
        """
        is_value, values = self.mask().astype(np.bool_), self.flat
        if dtype is None:
            dtype = np.int64 if values.dtype.kind in "iu" else values.dtype
            if fill not in (0, 1):
                dtype = np.result_type(dtype, fill)
        padded = np.full((*is_value.shape, *values.shape[1:]), fill, dtype)
        padded[is_value] = values
        return padded

    @property
    def starts(self) -> Array:
        return self.offsets[:-1]

    @property
    def lengths(self) -> Array:
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def flat(self) -> Array:
        """The values of these rows alone, which after `between` are fewer than `values`."""
        return self.values[self.offsets[0] : self.offsets[-1]]

    def between(self, start: int, stop: int) -> Ragged:
        """Return consecutive rows, without a copy."""
        return Ragged(self.values, self.offsets[start : stop + 1])

    def take(self, rows: Array) -> Ragged:
        starts, lengths = starts_and_lengths(self.offsets, rows)
        return Ragged.from_lengths(self.values[ranges(starts, lengths)], lengths)

    def reduce(self, operation: np.ufunc, dtype: Any = None) -> Array:
        """Return one value for each row, such as its sum under `np.add`, and 0 for an empty row."""
        result = np.zeros(len(self), dtype or self.values.dtype)
        filled = self.lengths > 0
        if filled.any():
            result[filled] = operation.reduceat(self.flat, self.starts[filled] - self.offsets[0], dtype=dtype)
        return result


def side_by_side(pieces: Sequence[Ragged], count: int, dtype: Any) -> tuple[Ragged, Array]:
    """Join the pieces' `count` rows, row by row, and say which piece each value is from.

    [[1], [2]] and [[3, 4], []] give [[1, 3, 4], [2]] and [0, 1, 1, 0].
    """
    lengths = [piece.lengths for piece in pieces]
    offsets = offsets_of(sum(lengths, np.zeros(count, np.int64)))
    values, numbers, cursor = np.empty(offsets[-1], dtype), np.empty(offsets[-1], np.int64), offsets[:-1]
    for number, (piece, sizes) in enumerate(zip(pieces, lengths, strict=True)):
        indices = ranges(cursor, sizes)
        values[indices], numbers[indices], cursor = piece.flat, number, cursor + sizes
    return Ragged(values, offsets), numbers


def offsets_of(lengths: Array | Sequence[int]) -> Array:
    """[2, 0, 1] gives [0, 2, 2, 3]."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.add.accumulate(lengths, dtype=np.int64, out=offsets[1:])
    return offsets


def starts_and_lengths(offsets: Array, rows: Array) -> tuple[Array, Array]:
    starts = offsets.take(rows)
    return starts, offsets[1:].take(rows) - starts


def owners(lengths: Array) -> Array:
    """The row of each value: [2, 0, 1] gives [0, 0, 2]."""
    return np.arange(len(lengths)).repeat(lengths)


def ranges(starts: Array | int, lengths: Array) -> Array:
    """All ranges, end to end: starts [10, 20] and lengths [2, 1] give [10, 11, 20]."""
    offsets = offsets_of(lengths)
    indices = (starts - offsets[:-1]).repeat(lengths)
    indices += np.arange(offsets[-1])
    return indices


def count_in_ranges(counts: Callable[[Array], Array], starts: Array, lengths: Array) -> Array:
    """Count the indices in each range for which `counts` is True. It is given a bounded number at a time."""
    blocks = np.array_split(np.arange(len(starts)), 1 + int(lengths.sum()) // _BLOCK)
    marks = (Ragged.from_lengths(counts(ranges(starts[rows], lengths[rows])), lengths[rows]) for rows in blocks)
    return np.concatenate([block.reduce(np.add, np.int64) for block in marks])


class SlidingWindows:
    """`SlidingWindows(values, width)[starts]` is a new array whose row `i` is `values[starts[i]:starts[i] + width]`.

    Each run is one item of raw bytes, which NumPy gathers about twice as fast as a row of `sliding_window_view`.
    With `backwards`, `starts` count from the last run.
    """

    __slots__ = ("_dtype", "_runs", "_width")

    def __init__(self, values: Array, width: int, *, backwards: bool = False) -> None:
        self._dtype, self._width, step = values.dtype, width, values.itemsize
        runs: Array = np.ndarray(max(len(values) - width + 1, 0), f"V{width * step}", values, 0, (step,))
        self._runs = runs[::-1] if backwards else runs

    def __getitem__(self, starts: Array) -> Array:
        runs = self._runs[starts]  # `take` would first copy all the runs
        return np.ndarray((len(runs), self._width), self._dtype, runs)

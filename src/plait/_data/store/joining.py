"""Joining the arrays of many pieces, streamed so that no array is ever whole in memory."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from plait._core.arrays import Arrays, joined_blocks, require_one_row_shape
from plait._core.chain import ChainedArray
from plait._core.ragged import Array, offsets_of, ranges

BLOCK_BYTES = 8 << 20
_LONG_RANGE = 16 << 10  # bytes


class StreamedArray(NamedTuple):
    """An array of known type and shape, whose rows come in blocks, once."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    blocks: Iterable[Array]

    @classmethod
    def of(cls, array: Array | ChainedArray) -> StreamedArray:
        return cls(array.dtype, array.shape, array.pieces if isinstance(array, ChainedArray) else [array])

    @classmethod
    def gathered(cls, array: Array | ChainedArray, starts: Array, lengths: Array) -> StreamedArray:
        """Stream these ranges of an array's rows, end to end."""
        sizes = lengths * row_bytes(array.dtype, array.shape[1:])
        if sizes.sum() > _LONG_RANGE * len(sizes):  # slices are then far quicker than an index for each entry
            blocks = (array[start:stop] for start, stop in zip(starts, starts + lengths, strict=True))
        else:
            blocks = (array[ranges(starts[run], lengths[run])] for run in in_blocks(sizes))
        return cls(array.dtype, (int(lengths.sum()), *array.shape[1:]), blocks)

    def bytes(self) -> Iterator[memoryview]:
        step = max(1, BLOCK_BYTES // max(1, row_bytes(self.dtype, self.shape[1:])))
        for block in self.blocks:
            for start in range(0, len(block), step):
                yield np.ascontiguousarray(block[start : start + step], self.dtype).reshape(-1).view(np.uint8).data


def row_bytes(dtype: np.dtype[Any], shape: tuple[int, ...]) -> int:
    return dtype.itemsize * math.prod(shape)


def in_blocks(sizes: Array, most: int = BLOCK_BYTES) -> Iterator[slice]:
    """Divide some items into runs whose sizes add up to `most` or less. A larger item is a run by itself."""
    bounds, start = offsets_of(sizes), 0
    while start < len(sizes):
        stop = max(start + 1, int(bounds.searchsorted(bounds[start] + most, "right")) - 1)
        yield slice(start, stop)
        start = stop


def join(pieces: Sequence[Arrays], names: Iterable[str]) -> dict[str, StreamedArray]:
    """Join the named arrays of all pieces end to end, and return them in the order of their names."""
    return {name: _joined(name, pieces) for name in sorted(set(names))}


def _joined(name: str, pieces: Sequence[Arrays]) -> StreamedArray:
    forms = [(array.dtype, array.shape) for piece in pieces if (array := piece.get(name)) is not None]
    require_one_row_shape(name, [shape for _, shape in forms])
    rows = sum(shape[0] for _, shape in forms)
    if name.endswith(".offsets"):
        rows -= len(forms) - 1
    dtype = np.result_type(*{dtype for dtype, _ in forms})
    return StreamedArray(dtype, (rows, *forms[0][1][1:]), joined_blocks(name, pieces))

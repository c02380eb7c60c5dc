"""The join of many pieces' columns, streamed so that no column is ever whole in memory."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from plait._core.arrays import Arrays, joined_blocks
from plait._core.chain import ChainedArray
from plait._core.ragged import Array

BLOCK_BYTES = 8 << 20


class Streamed(NamedTuple):
    """A column of known type and shape, whose rows come in blocks, once."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    blocks: Iterable[Array]

    @classmethod
    def of(cls, column: Array | ChainedArray) -> Streamed:
        return cls(column.dtype, column.shape, column.pieces if isinstance(column, ChainedArray) else [column])

    def bytes(self) -> Iterator[memoryview]:
        step = max(1, BLOCK_BYTES // max(1, self.dtype.itemsize * math.prod(self.shape[1:])))
        for block in self.blocks:
            for start in range(0, len(block), step):
                yield np.ascontiguousarray(block[start : start + step], self.dtype).reshape(-1).view(np.uint8).data


def join(pieces: Sequence[Arrays], names: Iterable[str]) -> dict[str, Streamed]:
    """The named columns of all pieces, end to end, in the order of their names."""
    return {name: _joined(name, pieces) for name in sorted(set(names))}


def _joined(name: str, pieces: Sequence[Arrays]) -> Streamed:
    forms = [(column.dtype, column.shape) for piece in pieces if (column := piece.get(name)) is not None]
    rows = sum(shape[0] for _, shape in forms)
    if name.endswith(".offsets"):
        rows -= len(forms) - 1
    dtype = np.result_type(*{dtype for dtype, _ in forms})
    return Streamed(dtype, (rows, *forms[0][1][1:]), joined_blocks(name, pieces))

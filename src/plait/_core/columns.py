"""Columns: the flat, named arrays that fields compile to, and the one rule for joining pieces of them.

A column's name is its field's path, a dot and its own name, as in `passages/text.ids`. Two endings have a meaning:

- `.offsets` holds n + 1 int64 bounds, from 0, into other columns.
- `.ref` holds int32 row numbers into the same field's `.key` column and those beside it, so that a recurring
  text is held once. In a piece, `~n` is row `n` of the whole, and `n` is row `n` of that piece.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from plait._core.errors import StoreError
from plait._core.ragged import Array

Columns = Mapping[str, Array]

# These have an entry for each record of the source, skipped ones included.
RECORD_KEYS = "/record.key"  # a hash of its encoded content
IS_CUT, IS_USABLE = "/record.cut", "/record.usable"
QUERY_KEYS = "/record.query"  # a hash of its query's text, where no field of its own holds that
KEPT_COLUMNS = "/record.raw"  # those named in `keep`, as JSON


def joined_blocks(name: str, pieces: Iterable[Columns]) -> Iterator[Array]:
    """The column `name` of all pieces, as blocks to write end to end. A piece may lack the column."""
    base, started = 0, False
    for piece in pieces:
        block = piece.get(name)
        if name.endswith(".ref"):
            own_rows = len(piece.get(name.removesuffix("ref") + "key", ()))
            if base + own_rows > np.iinfo(np.int32).max:
                raise StoreError("One field holds over 2,147,483,647 distinct texts. Split the input.")
            if block is not None:
                yield np.where(block < 0, ~block, block + base).astype(np.int32, copy=False)
            base += own_rows
        elif block is not None and name.endswith(".offsets"):
            yield block[int(started) :] + base
            base, started = base + int(block[-1]), True
        elif block is not None:
            yield block


def concatenate(pieces: Sequence[Columns]) -> dict[str, Array]:
    """Join the chunks of one piece, whose `.ref` columns already count the rows of earlier chunks."""
    return {
        name: np.concatenate(
            [piece[name] for piece in pieces] if name.endswith(".ref") else list(joined_blocks(name, pieces))
        )
        for name in pieces[0]
    }

"""Stored arrays: the flat, named arrays that fields make of records, and the rule for joining pieces of them.

An array's name is its field's path, a dot and a name of its own, as in `passages/text.ids`. Two endings are special:

- `.offsets` holds n + 1 int64 bounds into another array, starting at 0.
- `.ref` holds int32 indices into the same field's `.key` array and the arrays beside it. That is how a text that
  recurs is stored once. Before pieces are joined, `n` is an index within the piece, and `~n` one into the joined whole.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from plait._core.errors import SpecError, StoreError
from plait._core.ragged import Array, Ragged

Arrays = Mapping[str, Array]

# Each of these has an entry for every record of the source, skipped ones included.
RECORD_KEYS = "/record.key"  # a hash of the record's encoded content
IS_CUT, IS_USABLE = "/record.cut", "/record.usable"
QUERY_KEYS = "/record.query"  # a hash of its query's text, if no field of its own holds the query
KEPT_COLUMNS = "/record.raw"  # the columns that `keep` names, as JSON


def ragged_arrays(name: str, rows: Ragged) -> dict[str, Array]:
    """Return the two arrays that store a `Ragged`."""
    return {name: rows.values, f"{name}.offsets": rows.offsets}


def ragged_in(arrays: Arrays, name: str) -> Ragged:
    """Return the `Ragged` that `ragged_arrays` stored under this name."""
    return Ragged(arrays[name], arrays[f"{name}.offsets"])


def joined_blocks(name: str, pieces: Iterable[Arrays]) -> Iterator[Array]:
    """Yield the array `name` of each piece, adjusted so that they can be written end to end. A piece may lack it."""
    base, started = 0, False
    for piece in pieces:
        block = piece.get(name)
        if name.endswith(".ref"):
            own_rows = len(piece.get(name.removesuffix("ref") + "key", ()))
            if base + own_rows > np.iinfo(np.int32).max:
                raise StoreError("One field holds over 2,147,483,647 different texts. Split the input.")
            if block is not None:
                yield np.where(block < 0, ~block, block + base).astype(np.int32, copy=False)
            base += own_rows
        elif block is not None and name.endswith(".offsets"):
            yield (block[1:] if started else block) + base
            base, started = base + int(block[-1]), True
        elif block is not None:
            yield block


def concatenate(chunks: Sequence[Arrays]) -> dict[str, Array]:
    """Join the arrays that one encoder made, chunk by chunk. Their `.ref` arrays already count earlier chunks."""
    joined = {}
    for name in {name: None for chunk in chunks for name in chunk}:
        blocks = [chunk[name] for chunk in chunks] if name.endswith(".ref") else list(joined_blocks(name, chunks))
        require_one_row_shape(name, [block.shape for block in blocks])
        joined[name] = np.concatenate(blocks)
    return joined


def require_one_row_shape(name: str, shapes: Iterable[tuple[int, ...]]) -> None:
    """Refuse pieces of an array that cannot be joined, which only a user's own field can make."""
    if len(row_shapes := sorted({shape[1:] for shape in shapes})) > 1:
        raise SpecError(
            f"{name.removesuffix('.values')} has the shape {row_shapes[0]} for some records and {row_shapes[1]} for "
            "others. Return a list of arrays from encode(), which may differ in their first dimension."
        )

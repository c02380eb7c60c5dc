"""What a batch costs: the tokens of all its streams, padding included."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from plait._core.footprint import Footprint
from plait._core.padding import row_starts
from plait._core.ragged import Array, Ragged, offsets_of, owners

Footprints = Mapping[str, Footprint]
_Gather = Callable[[Array], Array]


def select(footprints: Footprints, records: Array) -> Footprints:
    """Return the footprints of some rows. The one size that a stream's cost does not depend on is left empty."""
    nothing = np.zeros(0, np.int32)
    return {
        name: replace(
            stream,
            rows=stream.rows[records],  # `take` would first copy all of a broadcast array
            longest=nothing if stream.packed else stream.longest.take(records),
            tokens=stream.tokens.take(records) if stream.packed else nothing,
        )
        for name, stream in footprints.items()
    }


def padded_widths(stream: Footprint, lengths: Array) -> Array:
    if stream.width is not None:
        return np.full(len(lengths), stream.width * stream.packed_rows, np.int64)
    lengths = lengths.astype(np.int64, copy=False)
    return -(-lengths // stream.multiple) * stream.multiple if stream.multiple else lengths


def caps(stream: Footprint) -> dict[str, tuple[Array, int]]:
    """Return, for each option that bounds a packed batch, what each row counts for and the bound."""
    cells = stream.width and stream.width * stream.packed_rows
    options = {"width": (stream.tokens, cells), "max_rows": (stream.rows, stream.max_rows)}
    return {name: (sizes, most) for name, (sizes, most) in options.items() if stream.packed and most is not None}


def record_costs(footprints: Footprints) -> Array:
    """Return the cost of each row in a batch of its own."""
    return _costs(footprints, lambda values: values, lambda values: values)


def batch_costs(footprints: Footprints, batches: Ragged) -> Array:
    def over_batches(operation: np.ufunc) -> _Gather:
        return lambda values: Ragged(values[batches.values], batches.offsets).reduce(operation, np.int64)

    return _costs(footprints, over_batches(np.add), over_batches(np.maximum))


def count_fitting(footprints: Footprints, batches: Ragged, max_tokens: int) -> Array:
    """Count how many of its rows each batch can keep, from the front. No batch may be empty."""
    records, starts, lengths = batches.values, batches.starts, batches.lengths
    floors = owners(lengths) << 32  # lifts each batch above those before it, so that one running maximum serves all

    def running_sum(values: Array) -> Array:
        sums = offsets_of(values[records])
        return sums[1:] - sums.take(starts).repeat(lengths)

    def running_max(values: Array) -> Array:
        return np.maximum.accumulate(floors + values[records]) - floors

    fits = _costs(footprints, running_sum, running_max) <= max_tokens
    for stream in footprints.values():
        for sizes, most in caps(stream).values():
            fits &= running_sum(sizes) <= most
    counts = np.add.reduceat(fits, starts, dtype=np.int64)
    for stream in in_several_rows(footprints):
        left_over = row_starts(offsets_of(stream.tokens[records]), starts, stream.width or 0, stream.packed_rows)[-1]
        counts = np.minimum(counts, left_over - starts)
    return counts


def in_several_rows(footprints: Footprints) -> list[Footprint]:
    """List the streams that are packed into several rows. Whether a batch fits those depends on its order."""
    return [stream for stream in footprints.values() if stream.packed_rows > 1]


def least_costs(footprints: Footprints) -> Array:
    """Return the least that each row adds to any batch."""
    first, *others = (
        stream.tokens.astype(np.int64) if stream.packed else stream.rows * padded_widths(stream, stream.longest)
        for stream in footprints.values()
    )
    return sum(others, first)


def _costs(footprints: Footprints, total: _Gather, largest: _Gather) -> Array:
    first, *others = (
        padded_widths(stream, total(stream.tokens))
        if stream.packed
        else total(stream.rows) * padded_widths(stream, largest(stream.longest))
        for stream in footprints.values()
    )
    return sum(others, first)

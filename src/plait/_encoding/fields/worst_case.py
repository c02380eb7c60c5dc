"""The most that a group can add to a batch, whichever members an epoch draws."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from plait._core.arrays import Arrays
from plait._core.footprint import Footprint
from plait._core.ragged import Array, Ragged, offsets_of, owners, ranges
from plait._encoding.fields.drawing import Candidates
from plait._encoding.fields.node import Node


def worst_footprints(
    nodes: Sequence[Node], candidates: Candidates, columns: Arrays, records: Array
) -> dict[str, Footprint]:
    worst: dict[str, Footprint] = {}
    for role, take in enumerate(candidates.takes):
        members = candidates.drawable(columns, records, role)
        sizes = take._sizes(candidates.available(columns, records, role))
        for node in nodes:
            for path, stream in node.footprints(columns, members.values, None, 0).items():
                longest = Ragged(stream.longest, members.offsets).reduce(np.maximum)
                rows, tokens = (_largest_sum(each, members.lengths, sizes) for each in (stream.rows, stream.tokens))
                if before := worst.get(path):
                    rows, tokens = rows + before.rows, tokens + before.tokens
                    longest = np.maximum(longest, before.longest)
                worst[path] = replace(stream, rows=rows, longest=longest, tokens=tokens)
    return worst


def _largest_sum(values: Array, counts: Array, sizes: Array) -> Array:
    """For each record, the sum of `sizes` of its `counts` values, taken from the largest down and round again."""
    # One sort of 64-bit numbers, with the record above and the value's complement below, orders every record's values.
    descending = ~np.sort(owners(counts) << 32 | ~values.astype(np.uint32)).astype(np.uint32)
    picks = offsets_of(counts)[:-1].repeat(sizes) + ranges(0, sizes) % counts.repeat(sizes)
    return Ragged.from_lengths(descending[picks].astype(np.int64), sizes).reduce(np.add)

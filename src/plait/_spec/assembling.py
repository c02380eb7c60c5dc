"""Columns in, batches out."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from plait._core.columns import Columns
from plait._core.errors import require_one_of
from plait._core.ragged import Array, Ragged
from plait._fields.group import Drawn
from plait._fields.node import Scene, get_ragged
from plait._fields.scope import lay_out_all
from plait._spec.batch import Batch, Info, as_tensors
from plait._spec.compiled import Compiled

_RECORDS_PER_DRAW = 2048


def assemble(
    compiled: Compiled, columns: Columns, batches: Ragged, epoch: int, seed: int, return_tensors: str, filler: bool
) -> Iterator[Batch]:
    """A batch for each row of `batches`. Members are drawn for many batches at once, so the draw is nearly free."""
    require_one_of("return_tensors", return_tensors, ("pt", "np"))
    first = 0
    while first < len(batches):
        reach = batches.offsets.searchsorted(batches.offsets[first] + _RECORDS_PER_DRAW)
        block = batches.between(first, max(first + 1, min(int(reach), len(batches))))
        records, bounds = block.flat.astype(np.int64), (block.offsets - block.offsets[0]).tolist()
        draws = {group.name: group.draw(columns, records, epoch, seed) for group in compiled.groups}
        for start, stop in pairwise(bounds):
            rows, members = records[start:stop], {name: drawn.between(start, stop) for name, drawn in draws.items()}
            batch = Batch(compiled.arrange(lay_out_all(compiled.nodes, rows, Scene(columns, members, filler), {})))
            batch._main = compiled.main_keys
            details = partial(_details, compiled, columns, rows, members)
            batch._info = Info(np.full_like(rows, -1) if filler else rows.copy(), filler, details)
            yield as_tensors(batch) if return_tensors == "pt" else batch
        first += len(block)


def _details(
    compiled: Compiled, columns: Columns, rows: Array, members: Mapping[str, Drawn]
) -> tuple[dict[str, Array], dict[str, Any]]:
    places = {group.name: group.places(columns, rows, members[group.name]) for group in compiled.groups}
    kept = [json.loads(get_ragged(columns, "/record.raw")[row].tobytes()) for row in rows] if compiled.keep else []
    return places, {column: [values[number] for values in kept] for number, column in enumerate(compiled.keep)}

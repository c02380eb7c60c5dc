"""Columns in, batches out."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from plait._core.arguments import require_one_of
from plait._core.arrays import KEPT_COLUMNS, Arrays, ragged_in
from plait._core.ragged import Array, Ragged
from plait._core.randomness import Epoch, epochs_of_rows
from plait._encoding.fields.drawing import Drawn
from plait._encoding.fields.node import BatchContext
from plait._encoding.spec.added import Added, put
from plait._encoding.spec.batch import Batch, Details, Info, as_tensors, new_batch
from plait._encoding.spec.compiled import CompiledSpec
from plait._encoding.spec.plan_rows import PlanRows

_RECORDS_PER_DRAW = 2048


@dataclass(frozen=True)
class Assembler:
    """`find` leads from the numbers of a plan's rows to their records, and to their rows in `columns`."""

    compiled: CompiledSpec
    columns: Arrays
    find: Callable[[Array], PlanRows]
    added: Added = field(default_factory=dict)

    def batches(
        self, plan: Ragged, *, epoch: Epoch, seed: int, return_tensors: str, filler: bool = False
    ) -> Iterator[Batch]:
        """A batch for each list in `plan`. Members are drawn for many batches at once, so the draw is nearly free."""
        require_one_of("return_tensors", return_tensors, ("pt", "np"))
        for block in _blocks(plan):
            rows, epochs = self.find(block.flat), epochs_of_rows(epoch, slice(block.offsets[0], block.offsets[-1]))
            draws = {
                group.name: group.draw(self.columns, rows.stored, epochs, seed, rows.only(group))
                for group in self.compiled.groups
            }
            for start, stop in pairwise((block.offsets - block.offsets[0]).tolist()):
                members = {name: drawn.between(start, stop) for name, drawn in draws.items()}
                context = BatchContext(self.columns, members, epochs_of_rows(epochs, slice(start, stop)), seed, filler)
                batch = self._batch(rows[start:stop], context)
                yield as_tensors(batch) if return_tensors == "pt" else batch

    def _batch(self, rows: PlanRows, context: BatchContext) -> Batch:
        out: dict[str, Any] = {}
        for node in self.compiled.nodes:
            node.lay_out(rows.of(node, self.columns), context, out)
        batch = new_batch(self.compiled.arrange(out))
        for (group, name), added in self.added.items():
            if group is None:
                places = added.rows_of(rows.records)
            else:
                drawn = context.members[group]
                starts, _ = self.compiled.group(group).candidates.of_records(self.columns, rows.stored)
                places = added.rows_of(rows.records.repeat(drawn.sizes), drawn.rows - starts.repeat(drawn.sizes))
            entries = batch if group is None or self.compiled.outputs is not None else batch[group]
            put(entries, name, added.values[places], filler=context.filler)
        batch._main = self.compiled.main_keys
        records = np.full_like(rows.records, -1) if context.filler else rows.records.copy()
        details = partial(_details, self.compiled, self.columns, rows.stored, context.members)
        batch._info = Info(records, context.filler, details, rows.windows)
        return batch


def _details(compiled: CompiledSpec, columns: Arrays, stored: Array, members: Mapping[str, Drawn]) -> Details:
    places, ids, keep = {}, {}, compiled.keep
    for group in compiled.groups:
        drawn = members[group.name]
        places[group.name] = group.candidates.places(columns, stored, drawn)
        if group.ids.ref in columns:  # the first release stored none
            ids[group.name] = group.ids.texts(columns, columns[group.ids.ref].take(drawn.rows))
    kept = kept_columns(columns, stored) if keep else []
    raw = {name: [values[number] for values in kept] for number, name in enumerate(keep)}
    return Details(places, ids, raw, compiled.prompts)


def kept_columns(columns: Arrays, stored: Array) -> list[list[Any]]:
    """For each record, the values of the columns that the spec keeps."""
    texts = ragged_in(columns, KEPT_COLUMNS)
    return [json.loads(texts[row].tobytes()) for row in stored.tolist()]


def _blocks(batches: Ragged) -> Iterator[Ragged]:
    first = 0
    while first < len(batches):
        reach = batches.offsets.searchsorted(batches.offsets[first] + _RECORDS_PER_DRAW)
        block = batches.between(first, max(first + 1, min(int(reach), len(batches))))
        yield block
        first += len(block)

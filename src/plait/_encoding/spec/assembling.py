"""Stored arrays in, batches out."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import numpy as np

from plait._core.arguments import require_one_of
from plait._core.arrays import KEPT_COLUMNS, RECORD_KEYS, Arrays, ragged_in
from plait._core.errors import Fault, RecordError
from plait._core.ragged import Array, Ragged
from plait._core.randomness import Epoch, epochs_of_rows, hash_with
from plait._encoding.fields.groups.candidates import DrawnMembers
from plait._encoding.fields.node import BatchContext
from plait._encoding.spec.added import Added, AddedName, put
from plait._encoding.spec.batch import Batch, Details, Info, new_batch, to_tensors
from plait._encoding.spec.compiled import CompiledSpec
from plait._encoding.spec.label_stream import LabelStream
from plait._encoding.spec.label_values import PerLabel
from plait._encoding.spec.rows import PlanRows

_RECORDS_PER_DRAW = 2048


class BatchRecordError(RecordError):
    """A record has gone bad since it was encoded. `plan_index` is the place of its row in the plan."""

    plan_index: int


def with_record_names(batches: Iterator[Batch], name: Callable[[int], object]) -> Iterator[Batch]:
    """Yield an assembler's batches. If a record has gone bad, call it as `name` says of its index in the plan."""
    try:
        yield from batches
    except BatchRecordError as error:
        raise RecordError(str(name(error.plan_index)), error.field, error.problem, error.cure) from error.__cause__


@dataclass(frozen=True)
class Assembler:
    """Lays out the batches of a plan. `find` leads from the plan's rows to their records and stored rows."""

    compiled: CompiledSpec
    arrays: Arrays
    find: Callable[[Array], PlanRows]
    added: Added = field(default_factory=dict)
    per_label: PerLabel = field(default_factory=dict)

    def batches(
        self, plan: Ragged, *, epoch: Epoch, seed: int, return_tensors: str, filler: bool = False
    ) -> Iterator[Batch]:
        """Yield a batch for each row of `plan`. Members are drawn for many batches at once, which is nearly free."""
        require_one_of("return_tensors", return_tensors, ("pt", "np"))
        for block in _blocks(plan):
            rows, epochs = self.find(block.flat), epochs_of_rows(epoch, slice(block.offsets[0], block.offsets[-1]))
            draws = {
                group.name: group.draw(self.arrays, rows.stored, epochs, seed, rows.only(group))
                for group in self.compiled.groups
            }
            for start, stop in pairwise((block.offsets - block.offsets[0]).tolist()):
                members = {name: drawn.between(start, stop) for name, drawn in draws.items()}
                context = BatchContext(self.arrays, members, epochs_of_rows(epochs, slice(start, stop)), seed, filler)
                try:
                    batch = self._batch(rows[start:stop], context, return_tensors)
                except Fault as fault:
                    raise self._error_for(fault, rows[start:stop], context, block.offsets[0] + start) from fault
                yield batch

    def _error_for(self, fault: Fault, rows: PlanRows, context: BatchContext, first: int) -> RecordError:
        """Find the record that has gone bad since it was encoded, by laying out each row of its batch alone."""
        for row in range(len(rows)):
            members = {name: drawn.between(row, row + 1) for name, drawn in context.members.items()}
            epoch = epochs_of_rows(context.epoch, slice(row, row + 1))
            try:
                self._batch(rows[row : row + 1], BatchContext(self.arrays, members, epoch, context.seed), "np")
            except Fault as own:
                error = BatchRecordError(f"record {rows.records[row]}", own.field, own.problem, own.cure)
                error.plan_index = int(first + row)
                return error
        return fault.at("a batch, though none of its records alone")

    def _batch(self, rows: PlanRows, context: BatchContext, return_tensors: str) -> Batch:
        """Have each node lay out its entries, and arrange those as the spec says."""
        compiled, out = self.compiled, dict[str, Any]()
        if compiled.custom_nodes and RECORD_KEYS in self.arrays:
            windows = 0 if rows.windows is None or compiled.spread else rows.windows
            context.row_keys = hash_with(self.arrays[RECORD_KEYS].take(rows.stored), windows)
        for node in compiled.nodes:
            node.lay_out(rows.of(node, self.arrays), context, out)
        entries = compiled.arrange(out)
        if self.added:
            self._add_values(entries, rows, context)
        if self.per_label:
            self._add_label_values(entries, out, rows, context)
        if return_tensors == "pt":
            to_tensors(entries)

        main_keys = compiled.main_keys
        if compiled.has_custom_main:
            main = out[str(compiled.main)]
            main_keys = compiled.keys_for_model(list(main) if isinstance(main, dict) else [str(compiled.main)])
        records = np.full_like(rows.records, -1) if context.filler else rows.records.copy()
        details = partial(_details, compiled, self.arrays, rows.stored, context.members)
        info = Info(records, context.filler, details, rows.windows)
        if not isinstance(context.epoch, np.ndarray):  # or else it has each row's lap, and the caller knows the epoch
            info.epoch = context.epoch
        return new_batch(entries, info, main_keys)

    def _add_values(self, entries: dict[str, Any], rows: PlanRows, context: BatchContext) -> None:
        for (group, name), added in self.added.items():
            if group is None:
                indices = added.rows_of(rows.records)
            else:
                drawn = context.members[group]
                starts, _ = self.compiled.group(group).candidates.of_records(self.arrays, rows.stored)
                indices = added.rows_of(rows.records.repeat(drawn.sizes), drawn.rows - starts.repeat(drawn.sizes))
            put(self._owner(entries, group), name, added.values[indices], filler=context.filler)

    def _add_label_values(
        self, entries: dict[str, Any], out: dict[str, Any], rows: PlanRows, context: BatchContext
    ) -> None:
        """Put each of `per_label` at its stream's labels. `out` has those, even if the batch leaves them out."""
        for key, values in self.per_label.items():
            stream, fields = self._label_streams[key], out if key.group is None else out[key.group]
            found = stream.sequences(self.arrays, rows, context.members)
            is_label, counts = stream.places(fields[values.stream], len(found.rows))
            sequences = values.offsets.take(found.records) + found.indices
            self._owner(entries, key.group)[key.name] = values.lay_out(sequences, is_label, counts)

    @cached_property
    def _label_streams(self) -> dict[AddedName, LabelStream]:
        return {key: LabelStream(self.compiled, key.group, values.stream) for key, values in self.per_label.items()}

    def _owner(self, entries: dict[str, Any], group: str | None) -> dict[str, Any]:
        """Return the dict that a group's values go into. A batch of chosen `outputs` has no groups."""
        return entries if group is None or self.compiled.outputs is not None else entries[group]


def _details(compiled: CompiledSpec, arrays: Arrays, stored: Array, members: Mapping[str, DrawnMembers]) -> Details:
    indices, ids, keep = {}, {}, compiled.keep
    for group in compiled.groups:
        drawn = members[group.name]
        indices[group.name] = group.candidates.indices_in_lists(arrays, stored, drawn)
        if group.ids.ref in arrays:  # the first release stored none
            ids[group.name] = group.ids.texts(arrays, arrays[group.ids.ref].take(drawn.rows))
    kept = kept_columns(arrays, stored) if keep else []
    raw = {name: [values[number] for values in kept] for number, name in enumerate(keep)}
    return Details(indices, ids, raw, compiled.prompts)


def kept_columns(arrays: Arrays, stored: Array) -> list[list[Any]]:
    """Return, for each record, the values of the columns that the spec keeps."""
    texts = ragged_in(arrays, KEPT_COLUMNS)
    return [json.loads(texts[row].tobytes()) for row in stored.tolist()]


def _blocks(batches: Ragged) -> Iterator[Ragged]:
    """Divide a plan into runs of batches that are drawn together."""
    first = 0
    while first < len(batches):
        reach = batches.offsets.searchsorted(batches.offsets[first] + _RECORDS_PER_DRAW)
        block = batches.between(first, max(first + 1, min(int(reach), len(batches))))
        yield block
        first += len(block)

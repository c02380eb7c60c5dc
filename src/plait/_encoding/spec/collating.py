"""Batches straight from records: the engine's whole way, in memory."""

from __future__ import annotations

import datetime
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from plait._core.arguments import require_count
from plait._core.arrays import Arrays
from plait._core.errors import Blank, Fault, Origin, SpecError, show
from plait._core.ragged import Ragged, owners, ranges
from plait._encoding.fields.custom import CustomNode
from plait._encoding.fields.groups.group import GroupNode
from plait._encoding.fields.groups.table import MemoryTable
from plait._encoding.spec.assembling import Assembler
from plait._encoding.spec.batch import Batch
from plait._encoding.spec.classes import classes_held, find_classes, with_classes, with_found_classes
from plait._encoding.spec.compiled import CompiledSpec
from plait._encoding.spec.encoders import SAMPLE, Encoder, no_id, table_streams
from plait._encoding.spec.rows import PlanRows, count_rows
from plait._input.reading import Source, read_records
from plait._input.records import Record, id_of


class EncodedRecords(NamedTuple):
    """What a store would hold of some records, and all their rows."""

    compiled: CompiledSpec
    arrays: Arrays
    rows: PlanRows

    def assembler(self) -> Assembler:
        return Assembler(self.compiled, self.arrays, self.rows.__getitem__)


def collate(
    compiled: CompiledSpec,
    records: Iterable[Record] | Source,
    epoch: int | None,
    seed: int,
    tables: Mapping[str, Any],
    return_tensors: str,
) -> Batch:
    encoded = encode_in_memory(compiled, records, epoch, tables)
    plan = Ragged(np.arange(len(encoded.rows)), np.array([0, len(encoded.rows)]))
    return next(encoded.assembler().batches(plan, epoch=int(epoch or 0), seed=seed, return_tensors=return_tensors))


def encode_in_memory(
    compiled: CompiledSpec, given: Iterable[Record] | Source, epoch: int | None, tables: Mapping[str, Any]
) -> EncodedRecords:
    """Encode all the records, or raise the first one's fault. The epoch may be None only if nothing is drawn."""
    require_count("epoch", int(epoch) if isinstance(epoch, np.integer) else epoch, least=0, optional=True)
    records = _listed(compiled, given)
    if epoch is None:
        _require_no_draws(compiled)
    compiled = _with_classes_of_batch(with_found_classes(compiled), records)
    compiled.check_tables(tables)
    bound = {name: _in_memory(compiled, name, table) for name, table in tables.items()}
    encoder = Encoder(compiled, bound, datetime.date.today(), fast=False, needs_keys=compiled.varies)
    arrays, faults, _ = encoder.encode(records)
    for index, fault in faults.items():
        if not isinstance(fault, Blank):  # it does no harm in a batch that the caller chose
            raise fault.at(Origin(None, "record", index))
    numbers = np.arange(len(records))
    arrays = compiled.dataset_arrays(arrays, numbers)
    sizes = count_rows(compiled.row_bounds, arrays, numbers)
    rows = PlanRows(numbers, numbers) if sizes is None else PlanRows(owners(sizes), owners(sizes), ranges(0, sizes))
    return EncodedRecords(compiled, arrays, rows)


def _listed(compiled: CompiledSpec, given: Iterable[Record] | Source) -> Sequence[Record]:
    if isinstance(given, Source):  # which the cures for a bad record name
        return [record for _, record in read_records(given, compiled.source_columns())]
    if isinstance(given, Mapping | str) or hasattr(given, "with_spec"):
        cure = "Pass a list with a dict for each record. A prepared dataset gets its batches from plait.Loader"
        raise SpecError(f"records cannot be {show(given)}. {cure}.")
    return list(given)


def _require_no_draws(compiled: CompiledSpec) -> None:
    for node in compiled.nodes:
        if isinstance(node, GroupNode) and node.varies:
            raise SpecError(f"The group {node.name!r} draws afresh each epoch. Pass epoch=, or use pick='first'.")
        if node.varies:
            cure = ", or set varies = False in its class if it draws nothing" if isinstance(node, CustomNode) else ""
            raise SpecError(f"The field {node.name!r} draws afresh each epoch. Pass epoch={cure}.")


def _with_classes_of_batch(compiled: CompiledSpec, records: Sequence[Record]) -> CompiledSpec:
    """One batch may show that a record has several labels, but not which classes there are."""
    found = find_classes(compiled, [records])
    for name in found:
        if name not in classes_held(compiled.declaration.fields):
            raise SpecError(
                f"{name!r} has names for labels, and one batch cannot tell which classes there are. "
                "Pass classes=, or use the spec of a prepared dataset: data.spec."
            )
    return with_classes(compiled, found) if found else compiled


def _in_memory(compiled: CompiledSpec, name: str, table: Any) -> MemoryTable:
    if hasattr(table, "with_spec"):  # a Dataset, which lies in a layer above
        raise SpecError(f"collate reads the table {name!r} as text, which a prepared dataset lacks. Give its source.")
    if not isinstance(table, Mapping):
        rows: dict[str, Record] = {}
        for origin, row in read_records(table, compiled.table_columns()):
            id = id_of(row)
            if id is None:
                raise no_id(row).at(origin)
            if rows.setdefault(id, row) is not row:
                raise Fault("duplicate id", "id", f"an earlier row has the id {show(id)}", "Keep one").at(origin)
        table = rows
    streams = table_streams(compiled, name, list(islice(table.values(), SAMPLE)))
    return MemoryTable(table, streams, compiled.adapter.table_row if compiled.adapter else dict)

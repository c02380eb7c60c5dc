"""How many labels some rows have, whichever way they are put into batches."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from plait._core.arrays import Arrays
from plait._core.padding import IGNORED
from plait._core.ragged import Array, Ragged
from plait._encoding.fields.streams.stream import StreamNode
from plait._encoding.spec.batch import Batch
from plait._encoding.spec.collating import EncodedRecords
from plait._encoding.spec.compiled import CompiledSpec

_LABELS = ("shift_labels", "labels")


def count_targets(encoded: EncodedRecords, *, epoch: int, seed: int) -> int:
    """Count the labels of the main stream, or else the batch's own, or else those of all streams, or else the rows.

    A causal row's first token is no target, since nothing predicts it.
    """
    compiled = encoded.compiled
    labelled = [node for node in compiled.all_streams.values() if node.has_labels]
    labelled = [node for node in labelled if node.where.main] or labelled
    has_other_labels = compiled.has_custom_main or any(
        key in _LABELS for node in compiled.nodes if node not in labelled for key in node.keys
    )
    if has_other_labels or any(node.is_masked for node in labelled):
        count = len(encoded.rows)
        plan = Ragged(np.arange(count), np.arange(count + 1))  # each row alone, as no layout may change the count
        return sum(map(_count_laid_out, encoded.assembler().batches(plan, epoch=epoch, seed=seed, return_tensors="np")))
    if not labelled:
        return len(encoded.rows)
    return sum(
        _count_stored(compiled, node, *node.as_drawn(encoded.arrays, rows, epoch, seed))
        for node, rows in _rows_of(encoded, labelled, epoch, seed)
    )


def _rows_of(
    encoded: EncodedRecords, nodes: list[StreamNode], epoch: int, seed: int
) -> Iterator[tuple[StreamNode, Array]]:
    compiled, arrays, rows = encoded
    for node in nodes:
        if node.where.in_group:
            group = next(group for group in compiled.groups if node in group.nodes)
            yield node, group.draw(arrays, rows.stored, epoch, seed).rows
        else:
            yield node, rows.of(node, arrays)


def _count_stored(compiled: CompiledSpec, node: StreamNode, arrays: Arrays, stored: Array) -> int:
    is_label = node.label_finder(arrays)
    assert is_label is not None
    starts, lengths = node.starts_and_lengths(arrays, stored)
    is_decoders = compiled.main is not None and not (node.where.main or node.where.in_group)
    if node.sharing != "rows" and "labels" in node.inputs and not is_decoders:
        starts, lengths = starts + 1, np.maximum(lengths - 1, 0)
    labels = np.flatnonzero(is_label(slice(None)))  # all of the arrays, which hold only these records
    starts = starts + node.shift
    return int((labels.searchsorted(starts + lengths) - labels.searchsorted(starts)).sum())


def _count_laid_out(batch: Batch) -> int:
    labels = next((batch[key] for key in _LABELS if key in batch), None)
    if not isinstance(labels, np.ndarray):
        return len(batch.info.records)
    return int(np.count_nonzero(labels != IGNORED))

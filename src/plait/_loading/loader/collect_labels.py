"""Collecting a value for each label. Memory holds one batch's values, and a few numbers for each sequence."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from plait._core.errors import Error, show
from plait._core.ragged import Array
from plait._core.trees import zip_leaves
from plait._data.dataset.label_values import DatasetLabels
from plait._data.dataset.provenance import Collected, CollectedLabels, Leaf
from plait._data.dataset.spilling import SpilledFile, SpilledPiece, ValueWriter, are_nan, from_tensor
from plait._data.store.spill import Spill
from plait._encoding.spec.batch import Batch
from plait._encoding.spec.label_stream import LabelStream
from plait._encoding.spec.label_values import ABSENT, LabelValues
from plait._loading.loader.exchange import exchange_spills
from plait._loading.loader.label_outputs import LabelOutputs
from plait._loading.loader.outputs import is_tensor
from plait._loading.loader.whole_epoch import WholeEpoch


class _Written(NamedTuple):
    """What one rank wrote of one leaf. `spans` and `nan_records` have an array for each batch."""

    is_tensor: bool
    files: list[SpilledFile]
    spans: list[Array]
    nan_records: list[Array]


class _RankWork(NamedTuple):
    """One rank's work. `structure` is that of `fn`'s output, with each leaf's path in its place."""

    structure: Any
    sequences: list[Array]
    leaves: dict[str, _Written]


class LabelCollector:
    """Writes the outputs at each batch's labels to files, then finds each sequence's among those of all ranks."""

    def __init__(self, epoch: WholeEpoch, stream: str | None) -> None:
        self._epoch, self._records = epoch, epoch.records
        self._stream = LabelStream(epoch.records.compiled, epoch.group, stream)
        self._labels = DatasetLabels.of(epoch.records, self._stream)
        self._spill, self._writers = Spill.create(), dict[str, ValueWriter]()
        self._share = _RankWork(None, [], {})

    def add(self, batch: Batch, output: Any) -> None:
        if batch.info.filler:
            return
        structure = zip_leaves(lambda _, path: path, [output])
        if structure is None or (self._share.sequences and structure != self._share.structure):
            raise Error(
                f"fn must return [rows, width, ...], or the same tuple or dict of such each time, not {show(output)}."
            )
        self._share = self._share._replace(structure=structure)
        records, sequences, is_label, counts = self._labels_of(batch)
        self._share.sequences.append(sequences)

        def write(leaves: Sequence[Any], path: str) -> None:
            if path not in self._writers:
                self._writers[path] = ValueWriter(self._spill, str(len(self._writers)), f"fn's output{path}")
                self._share.leaves[path] = _Written(is_tensor(leaves[0]), self._writers[path].files, [], [])
            values, written = _at_labels(leaves[0], is_label), self._share.leaves[path]
            written.spans.append(self._writers[path].append(values, counts))
            written.nan_records.append(np.unique(records.repeat(counts)[are_nan(values)])[:1])

        zip_leaves(write, [output])

    def _labels_of(self, batch: Batch) -> tuple[Array, Array, Array, Array]:
        """Return each sequence's record and number, which places are labels, and how many each sequence has.

        They are laid out again, since the batch may lack its labels or `fn` may have changed them.
        """
        records, stream, epoch = self._records, self._stream, self._epoch
        rows = records.find(records.row_records.searchsorted(batch.info.records) + batch.info.windows)
        members = {}
        if group := stream.group:
            members[group.name] = group.draw(records.arrays, rows.stored, epoch.number, epoch.seed, rows.only(group))
        found = stream.sequences(records.arrays, rows, members)
        is_label, counts = stream.places(stream.lay_out(records.arrays, found.rows), len(found.rows))
        return found.records, self._labels.offsets[found.records] + found.indices, is_label, counts

    def finish(self) -> LabelOutputs:
        epoch = self._epoch
        shares = epoch.from_all_ranks(self._share)
        names = [[file.name for leaf in share.leaves.values() for file in leaf.files] for share in shares]
        spills = exchange_spills(epoch, self._spill, names)
        worked = [(share, spill) for share, spill in zip(shares, spills, strict=True) if share.sequences]
        values = zip_leaves(lambda _, path: self._leaf(path, worked), [worked[0][0].structure])
        labels = CollectedLabels(values, epoch.group, self._labels.keys)
        collected = Collected.of(self._records, epoch.group, epoch.number, epoch.seed)._replace(labels=labels)
        return LabelOutputs(collected, self._records.usable, self._records.count)

    def _leaf(self, path: str, shares: Sequence[tuple[_RankWork, Spill]]) -> Leaf:
        spans = np.tile(np.array([0, 0, ABSENT]), (len(self._labels.keys), 1))
        pieces: list[SpilledPiece] = []
        nan_records: list[int] = []
        for share, spill in shares:
            written = share.leaves[path]
            spans[np.concatenate(share.sequences)] = np.concatenate(written.spans) + np.array([len(pieces), 0, 0])
            pieces += [SpilledPiece(spill, file) for file in written.files]
            nan_records += np.concatenate(written.nan_records).tolist()
        if len(shapes := {piece.array.shape[1:] for piece in pieces}) > 1:
            raise Error(f"fn's output{path} must have one shape for every label, not {show(sorted(shapes))}. Pad it.")
        values = LabelValues(self._stream.node.name, pieces, spans, self._labels.offsets)
        return Leaf(values, written.is_tensor, min(nan_records, default=None))


def _at_labels(leaf: Any, is_label: Array) -> Array:
    """Return a leaf's entries at the labels. Only those leave its device."""
    is_numbers = is_tensor(leaf) or (isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf")
    if not is_numbers or tuple(leaf.shape[:2]) != is_label.shape:
        found = f"the shape {list(leaf.shape)}" if is_numbers else show(leaf)
        raise Error(
            f"With per='label', fn must return a tensor or an array that starts with the labels' shape, here "
            f"{list(is_label.shape)}, not {found}. Put each value at its label's place, as ops.at_labels does."
        )
    return from_tensor(leaf[is_label.nonzero()]) if is_tensor(leaf) else leaf[is_label]

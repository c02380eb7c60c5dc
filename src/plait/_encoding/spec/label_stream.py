"""The stream whose labels some values belong to, and where those labels lie in a batch."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from plait._core.arrays import Arrays
from plait._core.errors import Error, show, suggest
from plait._core.padding import IGNORED
from plait._core.ragged import Array, Ragged
from plait._core.randomness import hash_with
from plait._encoding.fields.groups.candidates import DrawnMembers
from plait._encoding.fields.node import BatchContext
from plait._encoding.fields.streams.stream import StreamNode
from plait._encoding.layouts import LayoutSettings, Packed
from plait._encoding.spec.compiled import CompiledSpec
from plait._encoding.spec.rows import PlanRows


class BatchSequences(NamedTuple):
    """The sequences that a batch has in one stream: each one's row in the stream, record, and index in that record."""

    rows: Array
    records: Array
    indices: Array


class LabelStream:
    """A stream with labels of its own, at the top of a spec or in a `group`. Without a name, the only such stream."""

    def __init__(self, compiled: CompiledSpec, group: str | None, name: str | None) -> None:
        groups = {node.name: node for node in compiled.groups}
        if group is not None and group not in groups:
            raise Error(f"The spec has no group {show(group)}. {suggest(group, groups) if groups else 'Leave it out'}.")
        self._compiled, self.group = compiled, None if group is None else groups[group]
        self.node = self._choose(name)
        self._is_shifted = "shift_labels" in self.node.inputs
        if self.node.varies:
            raise Error(
                f"The labels of {self.node.name!r} are drawn afresh each epoch, so values cannot belong to them. "
                "Compute them from each batch as you train."
            )
        if self.group and compiled.row_bounds:
            raise Error(
                f"Each of a record's rows repeats the members of {group!r}, so their labels have no one value. "
                "Compute the values from each batch as you train, or prepare the data without windows."
            )

    def _choose(self, name: str | None) -> StreamNode:
        labelled = [node for node in self._compiled.all_streams.values() if node.has_labels]
        nodes = (self.group or self._compiled).nodes
        own = {node.name: node for node in nodes if isinstance(node, StreamNode) and node.has_labels}
        if not own:
            groups = [group.name for group in self._compiled.groups if any(node in labelled for node in group.nodes)]
            cure = "Use a spec for training whose stream has labels. Tags and fields of your own do not count"
            if labelled:
                cure = f"Pass group={groups[0]!r}" if groups else "Leave group out"
            where = f"The group {self.group.name!r}" if self.group else "The batch"
            raise Error(f"{where} has no stream with labels, which per='label' needs. {cure}.")
        if name is None and len(own) > 1:
            raise Error(f"The streams {show(list(own))} all have labels. Choose one with stream=.")
        if name is not None and name not in own:
            raise Error(f"stream must name a stream with labels, not {show(name)}. {suggest(name, own)}.")
        return own[name or next(iter(own))]

    @property
    def is_target(self) -> bool:
        """Whether it is an encoder-decoder's target, whose first label is predicted like any other."""
        return self._compiled.main is not None and not self.node.where.main

    @property
    def shows_firsts(self) -> bool:
        """Whether a batch has the label at a sequence's first token. Only one that is padded on the right has."""
        layout = self.node.layout.for_lengths(np.zeros(0, np.int64))
        return not (self._is_shifted or layout.follows_other_tokens)

    def sequences(self, arrays: Arrays, rows: PlanRows, members: Mapping[str, DrawnMembers]) -> BatchSequences:
        if self.group is None:
            windows = np.zeros_like(rows.records) if rows.windows is None or self._compiled.spread else rows.windows
            return BatchSequences(rows.of(self.node, arrays), rows.records, windows)
        drawn = members[self.group.name]
        starts, _ = self.group.candidates.of_records(arrays, rows.stored)
        return BatchSequences(drawn.rows, rows.records.repeat(drawn.sizes), drawn.rows - starts.repeat(drawn.sizes))

    def places(self, stream: Mapping[str, Any], count: int) -> tuple[Array, Array]:
        """Return which places of the stream's dict are labels, and how many each of its `count` sequences has."""
        is_label = self._labels(stream) != IGNORED
        if self.node.layout.packed:
            return is_label, np.bincount(stream["seq_idx"][is_label], minlength=count)
        return is_label, is_label.sum(1)

    def lay_out(self, arrays: Arrays, rows: Array, layout: LayoutSettings | None = None) -> dict[str, Any]:
        """Return the stream's dict for these rows, in its own layout or in another."""
        node, out = copy.copy(self.node), dict[str, Any]()
        node.layout = layout or node.layout
        node.lay_out(rows, BatchContext(arrays, {}, epoch=0, seed=0), out)
        return out[node.name]

    def measure(self, arrays: Arrays, rows: Array) -> tuple[Array, Array, Array]:
        """Return each row's labels after its first token, whether that token is a label, and a hash of the row.

        None of them depends on the layout. The hash covers the tokens, the labels and the labels' positions.
        """
        stream = self.lay_out(arrays, rows, LayoutSettings(first_position=0, packed=Packed()))
        labels = self._labels(stream)
        is_label = labels != IGNORED
        counts = np.bincount(stream["seq_idx"][is_label], minlength=len(rows))
        hashes = hash_with(labels[is_label], stream["position_ids"][is_label] + int(self._is_shifted))
        stored = self.node.stored_rows(arrays, rows)
        keys = hash_with(arrays[self.node.names.key].take(stored), Ragged.from_lengths(hashes, counts).reduce(np.add))

        starts, lengths = self.node.starts_and_lengths(arrays, stored)
        are_labels, has_first = self.node.label_finder(arrays), np.zeros(len(rows), np.bool_)
        # Ready `shift_labels` have none for the first token. A text that plait shifts has it in the store.
        if are_labels and (self.node.shift or not self._is_shifted):
            has_first[lengths > 0] = are_labels(starts[lengths > 0])
        return counts, has_first, keys

    def _labels(self, stream: Mapping[str, Any]) -> Array:
        return stream["shift_labels" if self._is_shifted else "labels"]

"""Finding out whether collected outputs have an entry for each token. `with_values` would misalign such outputs."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from plait._core.ragged import Array, Ragged
from plait._core.trees import zip_leaves
from plait._encoding.fields.groups.group import GroupNode
from plait._encoding.fields.node import Node
from plait._encoding.fields.streams.stream import StreamNode
from plait._encoding.spec.batch import Batch
from plait._loading.loader.whole_epoch import WholeEpoch, without_gradients

Widths = dict[str, int]


class PerTokenCheck:
    """Watches the width of each output, and when called says whether any follows the width of a stream.

    An output that is as wide as a stream in every batch does so, unless all batches had one width: that may be an
    embedding's size by chance. Then `fn` is tried on a row of another width. That waits until someone asks, since
    most outputs never reach `with_values`. But ranks try at once, on a filler, as `fn` may wait for all of them.
    """

    def __init__(self, epoch: WholeEpoch, fn: Callable[[Batch], Any]) -> None:
        self._trial: tuple[WholeEpoch, Callable[[Batch], Any]] | None = epoch, fn
        self._seen: list[tuple[Widths, Widths]] = []  # for each batch: of its streams, and of the output's leaves
        self._suspects: Widths = {}
        self._answer: bool | None = False

    @staticmethod
    def widths_of(batch: Batch) -> Widths | None:
        """Return the width of each of the batch's token ids and labels, or None for a filler."""
        return None if batch.info.filler else dict(_token_widths(batch, ""))

    def add(self, widths: Widths | None, output: Any) -> None:
        if widths is not None:
            self._seen.append((widths, _leaf_widths(output)))

    def finish(self) -> None:
        assert self._trial
        epoch, _ = self._trial
        seen = [each for share in epoch.from_all_ranks(self._seen) for each in share]
        self._seen = []
        streams, leaves = seen[0]
        for leaf, width in leaves.items():
            if any(_follows(seen, leaf, stream) for stream in streams):
                self._suspects[leaf] = width
                self._answer = self._answer or any(own[leaf] != width for _, own in seen)
        if self._answer or not self._suspects:
            self._trial = None
        elif epoch.ranks:
            self()

    def __call__(self) -> bool | None:
        """Return the answer, or None if `fn` failed in the trial."""
        if self._trial:
            (epoch, fn), self._trial = self._trial, None
            try:
                found = [_leaf_widths(without_gradients(fn, batch)) for batch in _of_other_widths(epoch)]
                self._answer = any(own[leaf] != width for own in found for leaf, width in self._suspects.items())
            except Exception:  # it may need its batches' own width, or a model that is gone by now
                self._answer = None
        return self._answer

    def __getstate__(self) -> dict[str, Any]:
        self()  # `fn` cannot be pickled
        return vars(self)


def _follows(seen: list[tuple[Widths, Widths]], leaf: str, stream: str) -> bool:
    """Say whether a leaf always has the stream's width, or always one less, as outputs that are shifted have."""
    differences = {streams.get(stream, -1) - leaves[leaf] if leaf in leaves else -1 for streams, leaves in seen}
    return differences in ({0}, {1})


def _token_widths(entries: Mapping[str, Any], path: str) -> Iterator[tuple[str, int]]:
    for key, value in entries.items():
        if isinstance(value, Mapping):
            yield from _token_widths(value, f"{path}{key}.")
        elif key.endswith(("ids", "labels", "attention_mask")) and getattr(value, "ndim", 0) == 2:
            yield path + key, value.shape[1]


def _leaf_widths(output: Any) -> Widths:
    widths = {}

    def note(leaves: Any, path: str) -> None:
        [leaf] = leaves
        if getattr(leaf, "ndim", 0) > 1:
            widths[path] = leaf.shape[1]
        elif isinstance(leaf, list) and leaf and _is_vector(leaf[0]):
            widths[path] = len(leaf[0])

    zip_leaves(note, [output])
    return widths


def _is_vector(entry: Any) -> bool:
    return isinstance(entry, list) or getattr(entry, "ndim", 0) > 0


def _of_other_widths(epoch: WholeEpoch) -> Iterator[Batch]:
    """Yield each stream's shortest row as a batch, without padding and, if no row is longer, a token short."""
    records = epoch.records
    footprints = records.footprints(slice(None), epoch=epoch.number, seed=epoch.seed)
    lengths = {path: footprint.longest for path, footprint in footprints.items()}
    compiled = copy.copy(records.compiled)
    compiled.nodes = [_with_other_width(node, lengths) for node in compiled.nodes]
    rows = np.unique([np.where(own > 0, own, own.max()).argmin() for own in lengths.values()]).astype(np.int64)
    yield from replace(records.assembler(), compiled=compiled).batches(
        Ragged(rows, np.arange(len(rows) + 1)),
        epoch=epoch.number,
        seed=epoch.seed,
        return_tensors=epoch.return_tensors,
        filler=bool(epoch.ranks),
    )


def _with_other_width(node: Node, lengths: Mapping[str, Array]) -> Node:
    node = copy.copy(node)
    if isinstance(node, GroupNode):
        node.nodes = [_with_other_width(inner, lengths) for inner in node.nodes]
    elif isinstance(node, StreamNode):
        node.layout = replace(node.layout, width=None, multiple=None)
        own = lengths[node.path]
        is_pointed_at = node.where.requests or node.choices or node.context  # its last position may then be needed
        if own.min() == own.max() > 1 and not is_pointed_at:
            node.shift += 1  # which lays out each row without its last token
    return node

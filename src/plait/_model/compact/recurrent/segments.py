"""Which tokens of the flat row a recurrent layer gets in each of its calls.

Paths are cut into segments at forks. A segment starts from the state that its parent ended with. A fork that would not
repay a call is not cut at, and each segment after it then repeats the tokens before it.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from torch import Tensor

from plait._core.buckets import call_cost, cheapest_widths
from plait._core.ragged import Array
from plait._model.buckets import into_buckets
from plait._model.compact.selecting import on_device
from plait._model.compact.tokens import FlatRow

_FEWEST_TOKENS = 2  # with one token and a state a layer takes its path for decoding, which has no backward pass
_NO_PARENT = -1


class SegmentBatch(NamedTuple):
    """The segments of one call of a layer.

    Attributes:
        tokens: [segments, width]. Only segments without children are padded, with their last token.
        parents: The segments that these follow, each once, numbered over all calls. Empty at the start of a sequence.
        parent_of: For each segment, the index of its parent in `parents`.
    """

    tokens: Tensor
    parents: list[int]
    parent_of: Tensor
    have_children: bool


class Segmentation(NamedTuple):
    """A layer's calls, parents first. Token `k`'s result is at `result_index[k]` among all the calls' tokens."""

    calls: list[SegmentBatch]
    result_index: Tensor


class _SegmentSpans(NamedTuple):
    """The segments of one call, as spans of the trie's paths."""

    starts: Array
    lengths: Array
    width: int
    parents: Array
    have_children: bool


def cut_into_segments(row: FlatRow, least_saving: float) -> Segmentation:
    """Cut at each fork where that saves `least_saving` tokens. With infinity, the layer gets whole sequences."""
    paths = row.trie.paths
    batches, done, parents = _up_to_forks(row, least_saving)
    lengths = paths.lengths - done
    for has_parent in np.unique(parents != _NO_PARENT):
        members = np.flatnonzero((parents != _NO_PARENT) == has_parent)
        needed = np.maximum(lengths[members], _FEWEST_TOKENS)
        for chosen, width, _ in into_buckets(members, needed, cheapest_widths(needed, call_cost(row.device.type))):
            starts = paths.starts[chosen] + done[chosen]
            batches.append(_SegmentSpans(starts, lengths[chosen], width, parents[chosen], have_children=False))
    return _on_device(row, batches)


def _up_to_forks(row: FlatRow, least_saving: float) -> tuple[list[_SegmentSpans], Array, Array]:
    """Return the segments that have children, and for each path how many tokens they cover and its last segment."""
    paths, shared = row.trie.paths, row.trie.shared
    depth = np.zeros_like(shared)  # of the last fork on each path, whether or not it was cut at
    done = np.zeros_like(shared)
    parents = np.full_like(shared, _NO_PARENT)
    batches: list[_SegmentSpans] = []
    count = 0
    while least_saving < np.inf and (continues := shared > depth).any():
        firsts = np.flatnonzero(~continues)  # of the runs of paths that still agree
        sizes = np.diff(firsts, append=len(paths))
        forks = np.minimum.reduceat(np.where(continues, shared, paths.lengths), firsts)
        lengths = forks - done[firsts]
        is_cut = (sizes > 1) & (lengths >= _FEWEST_TOKENS) & ((sizes - 1) * lengths >= least_saving)
        last_segments = parents[firsts]
        has_parent = last_segments != _NO_PARENT
        for length, follows in sorted(set(zip(lengths[is_cut], has_parent[is_cut], strict=True))):
            runs = np.flatnonzero(is_cut & (lengths == length) & (has_parent == follows))
            chosen = firsts[runs]
            starts = paths.starts[chosen] + done[chosen]
            batches.append(_SegmentSpans(starts, lengths[runs], length, parents[chosen], have_children=True))
            last_segments[runs] = count + np.arange(len(runs))
            count += len(runs)
        depth = forks.repeat(sizes)
        parents = last_segments.repeat(sizes)
        done = np.where(is_cut, forks, done[firsts]).repeat(sizes)
    return batches, done, parents


def _on_device(row: FlatRow, batches: list[_SegmentSpans]) -> Segmentation:
    result_index = np.empty(len(row.trie), np.int64)
    taken = 0
    arrays, all_parents = [], []
    for starts, lengths, width, parents, _ in batches:
        tokens = row.trie.paths.values[starts[:, None] + np.minimum(np.arange(width), lengths[:, None] - 1)]
        is_real = np.arange(width) < lengths[:, None]
        result_index[tokens[is_real]] = taken + np.flatnonzero(is_real)
        taken += tokens.size
        unique, parent_of = np.unique(parents, return_inverse=True)
        arrays += [tokens, parent_of]
        all_parents.append(unique[unique != _NO_PARENT].tolist())
    *moved, moved_index = on_device([*arrays, result_index], row.device)
    have_children = [each.have_children for each in batches]
    return Segmentation(list(map(SegmentBatch, moved[::2], all_parents, moved[1::2], have_children)), moved_index)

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
from plait._model.compact.gathering import on_device
from plait._model.compact.row import FlatRow

_FEWEST_TOKENS = 2  # with one token and a state a layer takes its path for decoding, which has no backward pass
_NO_PARENT = -1


class Segments(NamedTuple):
    """Those of one call.

    Attributes:
        tokens: [segments, width]. Only segments without children are padded, with their last token.
        parents: The distinct segments that they follow, numbered over all calls. Empty at the start of a sequence.
        parent_of: For each segment, which of those is its own.
    """

    tokens: Tensor
    parents: list[int]
    parent_of: Tensor
    have_children: bool


class SegmentPlan(NamedTuple):
    """The calls, parents first. Token `k`'s result is at `slots[k]` among all the calls' tokens."""

    calls: list[Segments]
    slots: Tensor


class _Planned(NamedTuple):
    starts: Array  # among the trie's paths
    lengths: Array
    width: int
    parents: Array
    have_children: bool


def plan_segments(row: FlatRow, least_saving: float) -> SegmentPlan:
    """A fork is cut at if that saves so many tokens. With an infinite number, the layer gets whole sequences."""
    paths = row.trie.paths
    planned, done, parents = _up_to_forks(row, least_saving)
    lengths = paths.lengths - done
    for has_parent in np.unique(parents != _NO_PARENT):
        members = np.flatnonzero((parents != _NO_PARENT) == has_parent)
        needed = np.maximum(lengths[members], _FEWEST_TOKENS)
        widths = cheapest_widths(needed, call_cost(row.device.type))
        part_of = np.searchsorted(widths, needed)
        for part, width in enumerate(widths):
            chosen = members[part_of == part]
            planned.append(
                _Planned(paths.starts[chosen] + done[chosen], lengths[chosen], width, parents[chosen], False)
            )
    return _as_plan(row, planned)


def _up_to_forks(row: FlatRow, least_saving: float) -> tuple[list[_Planned], Array, Array]:
    """The segments that have children. For each path, how many tokens those cover, and the last of them."""
    paths, shared = row.trie.paths, row.trie.shared
    depth, done, parents = np.zeros_like(shared), np.zeros_like(shared), np.full_like(shared, _NO_PARENT)
    planned: list[_Planned] = []
    count = 0
    while least_saving < np.inf and (continues := shared > depth).any():
        firsts = np.flatnonzero(~continues)  # of the runs of paths that still agree
        sizes = np.diff(firsts, append=len(paths))
        forks = np.minimum.reduceat(np.where(continues, shared, paths.lengths), firsts)
        lengths = forks - done[firsts]
        is_cut = (sizes > 1) & (lengths >= _FEWEST_TOKENS) & ((sizes - 1) * lengths >= least_saving)
        numbers, has_parent = parents[firsts], parents[firsts] != _NO_PARENT
        for length, follows in sorted(set(zip(lengths[is_cut], has_parent[is_cut], strict=True))):
            runs = np.flatnonzero(is_cut & (lengths == length) & (has_parent == follows))
            chosen = firsts[runs]
            planned.append(_Planned(paths.starts[chosen] + done[chosen], lengths[runs], length, parents[chosen], True))
            numbers[runs] = count + np.arange(len(runs))
            count += len(runs)
        depth, parents = forks.repeat(sizes), numbers.repeat(sizes)
        done = np.where(is_cut, forks, done[firsts]).repeat(sizes)
    return planned, done, parents


def _as_plan(row: FlatRow, planned: list[_Planned]) -> SegmentPlan:
    slots, taken = np.empty(len(row.trie), np.int64), 0
    arrays, all_parents = [], []
    for starts, lengths, width, parents, _ in planned:
        tokens = row.trie.paths.values[starts[:, None] + np.minimum(np.arange(width), lengths[:, None] - 1)]
        is_real = np.arange(width) < lengths[:, None]
        slots[tokens[is_real]] = taken + np.flatnonzero(is_real)
        taken += tokens.size
        distinct, parent_of = np.unique(parents, return_inverse=True)
        arrays += [tokens, parent_of]
        all_parents.append(distinct[distinct != _NO_PARENT].tolist())
    *moved, moved_slots = on_device([*arrays, slots], row.device)
    have_children = [each.have_children for each in planned]
    return SegmentPlan(list(map(Segments, moved[::2], all_parents, moved[1::2], have_children)), moved_slots)

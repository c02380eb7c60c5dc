"""How many tokens rows share at their start, found in the stored ids without copying whole rows."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from plait._core.padding import gather_windows
from plait._core.ragged import Array, Ragged, offsets_of, owners, ranges

_FIRST_WIDTH, _LAST_WIDTH = 16, 512  # tokens compared at a time: most rows part early, and some agree for long
_CELLS = 2**18  # compared in one call, so that they stay in the CPU's cache
_ENDED = -1


@dataclass(frozen=True)
class Sequences:
    """Sequence `i` is `ids[starts[i]:starts[i] + lengths[i]]`."""

    ids: Array
    starts: Array
    lengths: Array

    def take(self, chosen: Array | slice) -> Sequences:
        return replace(self, starts=self.starts[chosen], lengths=self.lengths[chosen])

    def longest_of(self, runs: Array) -> Sequences:
        """Return the longest sequence of each run, and an empty one for an empty run. `runs` are offsets."""
        # With the length in the upper bits and the number in the lower, one maximum finds both.
        numbered = self.lengths.astype(np.int64) << 32 | np.arange(1, len(self.lengths) + 1)
        longest = Ragged(numbered, runs).reduce(np.maximum)
        return replace(self, starts=np.append(0, self.starts)[longest & 0xFFFFFFFF], lengths=longest >> 32)


def common_prefixes(one: Sequences, other: Sequences, known: Array | int = 0) -> Array:
    """Count the tokens with which each pair starts alike. Both read the same ids, and agree on `known` tokens."""
    limits = np.minimum(one.lengths, other.lengths)
    agreed = np.where(one.starts == other.starts, limits, known).astype(np.int64)
    width = _FIRST_WIDTH
    while len(pending := np.flatnonzero(agreed < limits)):
        for pairs in np.array_split(pending, -(-len(pending) * width // _CELLS)):
            left, right = (gather_windows(one.ids, each.starts[pairs] + agreed[pairs], width) for each in (one, other))
            differs = left != right
            first = differs.argmax(axis=1)
            has_parted = differs[np.arange(len(pairs)), first]
            agreed[pairs] += np.where(has_parted, first, width)
            parted = pairs[has_parted]
            limits[parted] = np.minimum(limits[parted], agreed[parted])
        width = min(2 * width, _LAST_WIDTH)
    return limits


def trie_order(sequences: Sequences, runs: Array) -> tuple[Array, Array]:
    """Sort each run so that sequences with a common prefix are neighbours. Return the order, and what each shares.

    [7, 8, 9], [5] and [7, 8] in one run give the order [1, 2, 0], and share [0, 0, 2] tokens with the one before. No
    order shares more: what is not shared are the run's distinct tokens.

    Each round compares a run's sequences with its longest. Those that leave it at the same place by the same token
    are a run of the next round, so a token is compared about once.
    """
    order, shared = np.arange(len(sequences.lengths)), np.zeros(len(sequences.lengths), np.int64)
    starts, sizes = runs[:-1], np.diff(runs)
    known = np.zeros_like(sizes)
    while (is_open := sizes > 1).any():
        starts, sizes, known = starts[is_open], sizes[is_open], known[is_open]
        places, run = ranges(starts, sizes), owners(sizes)
        own = sequences.take(order[places])
        agreed = common_prefixes(own, own.longest_of(offsets_of(sizes)).take(run), known[run])
        goes_on = agreed < own.lengths
        next_ids = np.full(len(places), _ENDED)
        next_ids[goes_on] = own.ids.take((own.starts + agreed)[goes_on])

        by_branch = np.lexsort((next_ids, agreed, run))
        order[places], agreed, next_ids = order[places[by_branch]], agreed[by_branch], next_ids[by_branch]
        same_run = run[1:] == run[:-1]
        same_branch = (
            same_run & (agreed[1:] == agreed[:-1]) & (next_ids[1:] == next_ids[:-1]) & (next_ids[1:] != _ENDED)
        )
        parts_here = same_run & ~same_branch
        shared[places[1:][parts_here]] = agreed[:-1][parts_here]
        firsts = np.flatnonzero(np.append(True, ~same_branch))
        starts, sizes, known = places[firsts], np.diff(firsts, append=len(places)), agreed[firsts] + 1
    return order, shared

"""Which tokens of the flat row attend together.

A block is some neighbouring tokens of the trie, as queries. Its keys are those tokens, after the prefix that leads to
the first of them. Blocks of similar size make a bucket, which is one padded call of the attention kernel.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from plait._core.parts import cheapest_widths
from plait._core.ragged import Array, offsets_of, ranges
from plait._core.trie import TokenTrie

_BLOCK = 128  # queries: short branches join until they have about so many, so that their prefix is gathered once
_PAIRS_A_TOKEN = 64  # gathering a key costs about as much as so many pairs of a query and a key


class Bucket(NamedTuple):
    """Tokens of the flat row: `queries` [blocks, Q] and `keys` [blocks, K]. A block's last token is also its padding.

    In a `whole` bucket, each block is one whole sequence, as queries and as keys.
    """

    queries: Array
    keys: Array
    key_counts: Array
    whole: bool


class Plan(NamedTuple):
    """Token `k` is followed by the tokens before `ends[k]`. Its result is at `slots[k]` among all buckets' queries."""

    buckets: list[Bucket]
    slots: Array
    ends: Array


class _Blocks(NamedTuple):
    start: Array  # in the flat row
    size: Array
    prefix_start: Array  # among the trie's paths
    prefix: Array
    whole: Array


def plan_attention(trie: TokenTrie, call_cost: int) -> Plan:
    own = trie.paths.lengths - trie.shared
    ends = np.zeros(len(trie), np.int64)
    np.maximum.at(ends, trie.paths.values, own.cumsum().repeat(trie.paths.lengths))

    blocks = _blocks(trie, own)
    buckets, slots, taken = [], np.empty(len(trie), np.int64), 0
    for chosen in _similar(blocks, call_cost):
        some = _Blocks(*(values[chosen] for values in blocks))
        bucket = _bucket(some, trie.paths.values)
        first_slots = taken + np.arange(len(chosen)) * bucket.queries.shape[1] + some.prefix * bucket.whole
        slots[ranges(some.start, some.size)] = ranges(first_slots, some.size)
        buckets.append(bucket)
        taken += bucket.queries.size
    return Plan(buckets, slots, ends)


def _blocks(trie: TokenTrie, own: Array) -> _Blocks:
    starts = offsets_of(own)[:-1]
    is_long = own >= _BLOCK // 2
    opens = (trie.shared == 0) | is_long
    opens[1:] |= is_long[:-1] | (np.diff(starts // _BLOCK) > 0)
    firsts = np.flatnonzero(opens)
    sizes, prefixes = np.add.reduceat(own, firsts), trie.shared[firsts]
    # A short prefix may as well be queried again: the kernel then needs no mask, and skips what lies ahead.
    whole = (sizes == own[firsts]) & (prefixes <= sizes // 2)
    return _Blocks(starts[firsts], sizes, trie.paths.starts[firsts], prefixes, whole)


def _similar(blocks: _Blocks, call_cost: int) -> Iterator[Array]:
    """The blocks of each bucket. Those that are not whole go by their queries first, within a factor of two."""
    keys = blocks.prefix + blocks.size
    classes = np.where(blocks.whole, -1, np.ceil(np.log2(blocks.size)))
    for kind in np.unique(classes):
        chosen = np.flatnonzero(classes == kind)

        def cost(widths: Array, queries: float = 2**kind) -> Array:
            return widths * ((widths if queries < 1 else queries) + _PAIRS_A_TOKEN)

        widths = cheapest_widths(keys[chosen], call_cost * _PAIRS_A_TOKEN, cost)
        bucket_of = np.searchsorted(widths, keys[chosen])
        yield from (chosen[bucket_of == bucket] for bucket in range(len(widths)))


def _bucket(blocks: _Blocks, paths: Array) -> Bucket:
    start, size, prefix_start, prefix, _ = (values[:, None] for values in blocks)
    counts = prefix + size
    steps = np.minimum(np.arange(counts.max()), counts - 1)
    keys = np.where(steps < prefix, paths[prefix_start + np.minimum(steps, prefix)], start + steps - prefix)
    whole = bool(blocks.whole[0])
    queries = keys if whole else start + np.minimum(np.arange(size.max()), size - 1)
    return Bucket(queries, keys, counts[:, 0], whole)

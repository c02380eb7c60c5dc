"""Which tokens of the flat row attend together, for a kernel that takes padded batches.

A block is some neighbouring tokens of the trie, as queries. Its keys are the tokens that lead to the first of them,
and then the block's own. Blocks of similar size make a bucket, which is one call of the kernel. Buckets come in few
shapes, since cuDNN builds a graph for each.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from plait._core.buckets import call_cost, cheapest_widths
from plait._core.ragged import Array, offsets_of, ranges
from plait._model.buckets import into_buckets
from plait._model.compact.tokens import FlatRow

_FEWEST_QUERIES = 128  # short branches join until they have about so many, so that their prefix is gathered once
_MOST_QUERIES = 1024  # of a block with a mask
_PAIRS_PER_KEY = 64  # gathering a key costs about as much as so many pairs of a query and a key
_MASK_ENTRIES_PER_TOKEN = 2**15  # a bucket's mask may have so many entries for each token that a call costs


class BlockBucket(NamedTuple):
    """One call's tokens, as indices in the flat row. A block is padded with its last token.

    Attributes:
        queries: [blocks, queries].
        keys: [blocks, keys].
        key_counts: How many keys of each block are no padding.
        common: How many of the first keys lead to all the queries, in every block.
        whole: Whether each block is one whole sequence, as queries and as keys.
    """

    queries: Array
    keys: Array
    key_counts: Array
    common: int
    whole: bool


class _Blocks(NamedTuple):
    start: Array  # the first query, in the flat row
    size: Array  # the number of queries
    prefix_start: Array  # the first key, among the trie's paths
    prefix: Array  # the number of keys before the queries
    common: Array  # how many of those lead to all the queries
    ahead: Array  # the number of keys after the queries
    whole: Array  # whether the prefix is queried too, so that the block is a whole sequence

    def take(self, chosen: Array) -> _Blocks:
        return _Blocks(*(values[chosen] for values in self))

    @property
    def key_counts(self) -> Array:
        return self.prefix + self.size + self.ahead


def bucket_blocks(
    row: FlatRow, *, most_ahead: int, reach: int | None, needs_masks: bool
) -> tuple[list[BlockBucket], Array]:
    """Return the buckets, and for each token the index of its result among all the buckets' queries.

    Args:
        most_ahead: How many tokens after it a query may see, which is 0 under a causal mask.
        reach: How far a query sees, if that is less than its whole sequence.
        needs_masks: Whether even a whole sequence needs a mask of its queries by its keys.
    """
    blocks = _cut_long_blocks(_join_short_branches(row, may_be_whole=not needs_masks), most_ahead, reach)
    buckets = []
    result_index = np.empty(len(row.trie), np.int64)
    taken = 0
    # The largest go first, so that the memory which they free will do for the others.
    groups = sorted(_group_by_size(blocks, row), key=lambda group: group[1] * group[3], reverse=True)
    for chosen, count, queries, keys in groups:
        some = blocks.take(chosen)
        bucket = _bucket(blocks.take(np.resize(chosen, count)), row.trie.paths.values, queries, keys)
        first_results = taken + np.arange(len(chosen)) * bucket.queries.shape[1]
        if bucket.whole:
            first_results += some.prefix
        result_index[ranges(some.start, some.size)] = ranges(first_results, some.size)
        buckets.append(bucket)
        taken += bucket.queries.size
    return buckets, result_index


def _join_short_branches(row: FlatRow, *, may_be_whole: bool) -> _Blocks:
    """Return a block for each long branch of the trie, and for each run of short branches."""
    trie, lengths = row.trie, row.trie.branch_lengths
    starts = offsets_of(lengths)[:-1]
    is_long = lengths >= _FEWEST_QUERIES // 2
    starts_block = (trie.shared == 0) | is_long
    starts_block[1:] |= is_long[:-1] | (np.diff(starts // _FEWEST_QUERIES) > 0)
    firsts = np.flatnonzero(starts_block)
    sizes = np.add.reduceat(lengths, firsts)
    prefixes = trie.shared[firsts]
    # A short prefix may as well be queried again: the kernel then needs no mask, and skips what lies ahead. On a GPU
    # a mask also rules out the fastest kernel. The figure for that is unmeasured.
    longest_prefixes = sizes // 2 if row.device.type == "cpu" else sizes * 3
    whole = (sizes == lengths[firsts]) & (prefixes <= longest_prefixes) & may_be_whole
    common = np.minimum.reduceat(trie.shared, firsts)
    return _Blocks(starts[firsts], sizes, trie.paths.starts[firsts], prefixes, common, np.zeros_like(sizes), whole)


def _cut_long_blocks(blocks: _Blocks, most_ahead: int, reach: int | None) -> _Blocks:
    """Cut long branches that need a mask into blocks, and leave out the keys that are out of reach."""
    step = _MOST_QUERIES if reach is None else int(np.clip(_rounded_up(reach), 2 * _FEWEST_QUERIES, _MOST_QUERIES))
    counts = np.where(blocks.whole, 1, -(-blocks.size // step))
    start, length, prefix_start, prefix, common, _, whole = (values.repeat(counts) for values in blocks)
    before = ranges(0, counts) * step
    size = np.where(whole, length, np.minimum(length - before, step))
    ahead = np.minimum(length - before - size, most_ahead)
    skipped = np.zeros_like(size)
    if reach is not None:
        ahead = np.minimum(ahead, reach)
        skipped = np.maximum(common + before - reach, 0)
    added = before - skipped
    return _Blocks(start + before, size, prefix_start + skipped, prefix + added, common + added, ahead, whole)


def _group_by_size(blocks: _Blocks, row: FlatRow) -> Iterator[tuple[Array, int, int, int]]:
    """Yield for each bucket its blocks, their number once copies fill it up, and a block's queries and keys.

    Blocks that are not whole are first grouped by their number of queries, within a factor of two.
    """
    cost_of_call = call_cost(row.device.type)
    keys = _rounded_up(blocks.key_counts)
    if row.device.type == "cpu":  # which builds no graphs, and need never be wider than the plain call
        keys = np.maximum(np.minimum(keys, row.width), blocks.key_counts)
    size_classes = np.where(blocks.whole, -1, np.ceil(np.log2(blocks.size)))
    for size_class in np.unique(size_classes):
        members = np.flatnonzero(size_classes == size_class)
        queries = None if size_class < 0 else int(_rounded_up(blocks.size[members].max()))

        def cost(widths: Array, queries: int | None = queries) -> Array:
            return widths * ((queries or widths) / _PAIRS_PER_KEY + 1)

        widths = cheapest_widths(keys[members], cost_of_call, cost)
        for alike, width, _ in into_buckets(members, keys[members], widths):
            most = max(2 * len(row.trie), 8192) // width  # so the gathered keys are about as large as the flat ones
            if queries:
                most = min(most, cost_of_call * _MASK_ENTRIES_PER_TOKEN // (queries * width))
            free_copies = int(cost_of_call / cost(np.array(width)))
            for chosen, count in _in_powers_of_two(alike, max(most, 1), free_copies):
                yield chosen, count, min(queries or width, width), width


def _in_powers_of_two(blocks: Array, most: int, free_copies: int) -> Iterator[tuple[Array, int]]:
    """Yield groups of blocks, each with the power of two that up to `free_copies` copies fill it to."""
    while len(blocks):
        count = 1 << (len(blocks) - 1).bit_length()
        if count - len(blocks) > free_copies:
            count //= 2
        count = min(count, 1 << (most.bit_length() - 1))
        yield blocks[:count], count
        blocks = blocks[count:]


def _rounded_up(sizes: Array | int) -> Array:
    """Round up to 16, 32, 48, 64, 96, 128, then to multiples of 64, and from 1,024 to eight sizes a doubling."""
    power = 2 ** np.log2(np.maximum(sizes, 1)).astype(np.int64)
    step = np.clip(power // 2, 16, np.maximum(power // 8, 64))
    return -(-sizes // step) * step


def _bucket(blocks: _Blocks, paths: Array, queries: int, keys: int) -> BlockBucket:
    start, size, prefix_start, prefix = (values[:, None] for values in blocks[:4])
    steps = np.minimum(np.arange(keys), blocks.key_counts[:, None] - 1)
    tokens = np.where(steps < prefix, paths[prefix_start + np.minimum(steps, prefix)], start + steps - prefix)
    whole = bool(blocks.whole[0])
    own = tokens if whole else start + np.minimum(np.arange(queries), size - 1)
    return BlockBucket(own, tokens, blocks.key_counts, int(blocks.common.min()), whole)

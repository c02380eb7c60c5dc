"""Which keys each query of a bucket may see."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from plait._model.compact.attention.blocks import BlockBucket
from plait._model.compact.attention.ready_made import ReadyMadeMask
from plait._model.compact.selecting import on_device
from plait._model.compact.tokens import FlatRow

_KEPT_ENTRIES_PER_TOKEN = 1024  # masks up to this size are kept for all layers, and larger ones are made anew


class MaskRule(NamedTuple):
    """The rule of one of the model's masks.

    Attributes:
        allows: transformers' function of batch, head, query and key. None if it hides nothing but what `causal` does.
        reach: How far a query sees, if that is less than its whole sequence.
        ready_made: A mask to follow in place of `allows`.
    """

    causal: bool
    allows: Callable[..., Tensor] | None = None
    reach: int | None = None
    ready_made: ReadyMadeMask | None = None

    @property
    def is_plain(self) -> bool:
        """Whether `causal` says all."""
        return self.allows is None and self.ready_made is None


class DeviceBucket(NamedTuple):
    """A `BlockBucket` on its device.

    Attributes:
        ends: For each key, the index in the flat row from which no query sees it. With 0 it is hidden from all.
        hides_keys: Whether any key is hidden that causality alone would not hide.
    """

    queries: Tensor
    keys: Tensor
    ends: Tensor
    common: int
    whole: bool
    hides_keys: bool


class BucketMasks:
    """The buckets of one rule on their device, with an additive mask for each."""

    def __init__(self, row: FlatRow, rule: MaskRule, buckets: list[BlockBucket]) -> None:
        self._rule = rule
        ends = np.zeros(len(row.trie), np.int64)  # all that follows a token in any sequence comes before its end
        np.maximum.at(ends, row.trie.paths.values, row.trie.branch_lengths.cumsum().repeat(row.trie.paths.lengths))
        ends[~row.visible] = 0
        key_ends = []
        for bucket in buckets:
            is_real = np.arange(bucket.keys.shape[1]) < bucket.key_counts[:, None]
            key_ends.append(np.where(is_real, ends[bucket.keys], 0))
        arrays = [row.depths, *(each.queries for each in buckets), *(each.keys for each in buckets), *key_ends]
        self._depths, *moved = on_device(arrays, row.device)

        all_visible = bool(row.visible.all())
        self.buckets = []
        for number, bucket in enumerate(buckets):
            queries, keys, own_ends = moved[number :: len(buckets)]
            hides_keys = not all_visible or not (rule.causal or key_ends[number].all())
            common = bucket.common if rule.is_plain and all_visible else 0
            self.buckets.append(DeviceBucket(queries, keys, own_ends, common, bucket.whole, hides_keys))
        entries = sum(each.queries.size * each.keys.shape[1] for each in buckets if not each.whole)
        self._are_kept = entries <= _KEPT_ENTRIES_PER_TOKEN * len(row.trie)
        self._kept: dict[tuple[object, ...], Tensor] = {}

    def of(self, bucket: DeviceBucket, dtype: torch.dtype, device: torch.device, blocked: float) -> Tensor:
        """Return the mask [blocks, 1, queries, keys]. A bidirectional rule may give one row for all queries."""
        key = id(bucket), dtype, device
        if key in self._kept:
            return self._kept[key]
        allowed = self._allowed(bucket).to(device)
        mask = torch.zeros(*allowed.shape[:2], bucket.keys.shape[1], dtype=dtype, device=device)
        mask[..., -allowed.shape[2] :].masked_fill_(~allowed, blocked)
        if self._are_kept:
            self._kept[key] = mask[:, None]
        return mask[:, None]

    def _allowed(self, bucket: DeviceBucket) -> Tensor:
        """Return whether each query sees each key, apart from the common keys, which all queries see."""
        queries = bucket.queries[:, :, None]
        keys, ends = bucket.keys[:, None, bucket.common :], bucket.ends[:, None, bucket.common :]
        allowed = (keys <= queries) & (queries < ends) if self._rule.causal else ends > 0
        if self._rule.ready_made is not None:
            allowed = self._rule.ready_made.allows(queries, keys, allowed) & (ends > 0)
        if self._rule.allows is not None:
            zero = queries.new_zeros(1, 1, 1)  # as the batch and the head
            allowed = allowed & self._rule.allows(zero, zero, self._depths[queries], self._depths[keys])
        return allowed

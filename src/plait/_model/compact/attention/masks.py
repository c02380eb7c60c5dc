"""Which keys each query of a bucket may see."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from plait._model.compact.attention.blocks import Bucket
from plait._model.compact.gathering import on_device
from plait._model.compact.row import FlatRow

_KEPT_CELLS_A_TOKEN = 1024  # up to this size masks are kept for all layers, and beyond it each layer makes them anew


class Rule(NamedTuple):
    """One of the model's masks.

    Attributes:
        allows: transformers' function of batch, head, query and key. None if it hides nothing but what `causal` does.
        reach: How far a query sees, if that is less than its whole sequence.
    """

    causal: bool
    allows: Callable[..., Tensor] | None = None
    reach: int | None = None


class Tile(NamedTuple):
    """A bucket on its device. A key is hidden from the tokens at and after its `end`, and so from all if that is 0."""

    queries: Tensor
    keys: Tensor
    ends: Tensor
    common: int
    whole: bool
    hides_keys: bool


class Masks:
    """The tiles of one rule, with an additive mask for each."""

    def __init__(self, row: FlatRow, rule: Rule, buckets: list[Bucket]) -> None:
        self._rule = rule
        ends = np.zeros(len(row.trie), np.int64)  # all that follows a token in any sequence comes before its end
        np.maximum.at(ends, row.trie.paths.values, row.trie.branch_lengths.cumsum().repeat(row.trie.paths.lengths))
        ends *= row.visible
        key_ends = [ends[each.keys] * (np.arange(each.keys.shape[1]) < each.key_counts[:, None]) for each in buckets]
        arrays = [row.places, *(each.queries for each in buckets), *(each.keys for each in buckets), *key_ends]
        self._places, *moved = on_device(arrays, row.device)

        all_visible = bool(row.visible.all())
        self.tiles = []
        for number, bucket in enumerate(buckets):
            queries, keys, tile_ends = moved[number :: len(buckets)]
            hides_keys = not all_visible or not (rule.causal or key_ends[number].all())
            common = bucket.common if rule.allows is None and all_visible else 0
            self.tiles.append(Tile(queries, keys, tile_ends, common, bucket.whole, hides_keys))
        cells = sum(each.queries.size * each.keys.shape[1] for each in buckets if not each.whole)
        self._are_kept = cells <= _KEPT_CELLS_A_TOKEN * len(row.trie)
        self._kept: dict[tuple[object, ...], Tensor] = {}

    def of(self, tile: Tile, dtype: torch.dtype, device: torch.device, blocked: float) -> Tensor:
        """As [blocks, 1, Q, K]. In a whole tile all queries have the same, unless the model is causal."""
        key = id(tile), dtype, device
        if key in self._kept:
            return self._kept[key]
        allowed = self._allowed(tile).to(device)
        mask = torch.zeros(*allowed.shape[:2], tile.keys.shape[1], dtype=dtype, device=device)
        mask[..., -allowed.shape[2] :].masked_fill_(~allowed, blocked)
        if self._are_kept:
            self._kept[key] = mask[:, None]
        return mask[:, None]

    def _allowed(self, tile: Tile) -> Tensor:
        """For the keys after the common ones."""
        queries = tile.queries[:, :, None]
        keys, ends = tile.keys[:, None, tile.common :], tile.ends[:, None, tile.common :]
        allowed = (keys <= queries) & (queries < ends) if self._rule.causal else ends > 0
        if self._rule.allows is not None:
            first = queries.new_zeros(1, 1, 1)
            allowed = allowed & self._rule.allows(first, first, self._places[queries], self._places[keys])
        return allowed

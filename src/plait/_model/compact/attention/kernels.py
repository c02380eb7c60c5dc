"""The kernels. Each plans once for all layers, before the first runs, so that no layer waits for the host."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from plait._core.ragged import offsets_of
from plait._model.anatomy import has_flash_attention
from plait._model.compact.attention.blocks import plan_buckets
from plait._model.compact.attention.masks import Masks, Rule, Tile
from plait._model.compact.attention.regathering import Regathering
from plait._model.compact.calls import Unserved
from plait._model.compact.gathering import on_device
from plait._model.compact.row import FlatRow


class Layer(NamedTuple):
    """What a layer hands its attention function, which is `own`, beside the tensors."""

    own: Callable[..., tuple[Tensor, Any]]
    module: Any
    options: Mapping[str, Any]


class Kernel:
    """Attention over one flat row, by one of the model's masks."""

    def __init__(self, row: FlatRow, rule: Rule) -> None:
        self.rule = rule

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """All are [tokens, heads, size], and so is the result."""
        raise NotImplementedError


class FlashKernel(Kernel):
    """The model's own flash attention, in its variable-length form, with its window, soft cap and sinks.

    The queries are each branch's tokens, and the keys its whole path. Flash attention aligns causality at the bottom
    right, so each query sees just what leads to it.
    """

    _FEWEST_KEYS = 2**16  # paths are cut into calls of so many keys, or twice the flat row's if that is more

    def __init__(self, row: FlatRow, rule: Rule) -> None:
        super().__init__(row, rule)
        if not row.visible.all():
            raise Unserved("flash attention has no result for padding in the first column")
        paths, branches = row.trie.paths, row.trie.branch_lengths
        firsts = np.unique(paths.starts // max(2 * len(row.trie), self._FEWEST_KEYS), return_index=True)[1]
        starts = offsets_of(branches)
        self._calls: list[tuple[Tensor | None, Tensor | None, dict[str, Any]]] = []
        for first, last in zip(firsts, [*firsts[1:], len(paths)], strict=True):
            some = paths.between(first, last)
            bounds = starts[first : last + 1] - starts[first], some.offsets - some.offsets[0]
            queries, keys, *moved = on_device([np.arange(starts[first], starts[last]), some.flat, *bounds], row.device)
            extents = {
                "cu_seq_lens_q": moved[0].int(),
                "cu_seq_lens_k": moved[1].int(),
                "max_length_q": int(branches[first:last].max()),
                "max_length_k": int(some.lengths.max()),
            }
            is_whole_row = len(firsts) == 1
            needs_keys = row.trie.shared.any() or not is_whole_row
            self._calls.append((None if is_whole_row else queries, keys if needs_keys else None, extents))

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        flat = Regathering(query, key, value)
        for queries, keys, extents in self._calls:
            flat.call(partial(self._attend, layer, flat, queries, keys, extents), queries)
        return flat.result(None)

    def _attend(
        self,
        layer: Layer,
        flat: Regathering,
        queries: Tensor | None,
        keys: Tensor | None,
        extents: dict[str, Any],
    ) -> Tensor:
        tensors = flat.take("query", queries), flat.take("key", keys), flat.take("value", keys)
        here = {
            name: each.to(flat.query.device) if isinstance(each, Tensor) else each for name, each in extents.items()
        }
        result, _ = layer.own(
            layer.module, *(each[None].transpose(1, 2) for each in tensors), None, **layer.options, **here
        )
        return result.squeeze(0)


class _PaddedKernel(Kernel):
    """Calls of padded blocks. No mask is larger than a block of queries by its keys."""

    def __init__(self, row: FlatRow, rule: Rule, *, needs_masks: bool) -> None:
        super().__init__(row, rule)
        buckets, slots = plan_buckets(row, causal=rule.causal, reach=rule.reach, needs_masks=needs_masks)
        self._masks = Masks(row, rule, buckets)
        [self._slots] = on_device([slots], row.device)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        flat = Regathering(query, key, value)
        for tile in self._masks.tiles:
            flat.call(partial(self._attend, layer, flat, tile), tile.queries)
        return flat.result(self._slots)

    def _attend(self, layer: Layer, flat: Regathering, tile: Tile) -> Tensor:
        """As [blocks, Q, heads, size]."""
        raise NotImplementedError

    def _mask(self, flat: Regathering, tile: Tile, blocked: float) -> Tensor:
        return flat.mask(partial(self._masks.of, tile, flat.query.dtype, flat.query.device, blocked))

    def _gathered(self, flat: Regathering, tile: Tile, repeats: int = 1) -> list[Tensor]:
        keys = flat.take("key", tile.keys, repeats), flat.take("value", tile.keys, repeats)
        return [each.transpose(1, 2) for each in (flat.take("query", tile.queries), *keys)]


class SdpaKernel(_PaddedKernel):
    """torch's `scaled_dot_product_attention`. A whole causal sequence needs no mask."""

    def __init__(self, row: FlatRow, rule: Rule) -> None:
        super().__init__(row, rule, needs_masks=rule.allows is not None or (rule.causal and not row.visible.all()))

    def _attend(self, layer: Layer, flat: Regathering, tile: Tile) -> Tensor:
        from transformers.integrations import sdpa_attention

        extras = [name for name in ("softcap", "s_aux") if layer.options.get(name) is not None]
        if extras and layer.own is not sdpa_attention.sdpa_attention_forward:
            raise Unserved(f"SDPA has no {extras[0]}")
        mask = self._mask(flat, tile, -torch.inf) if tile.hides_keys or not tile.whole else None
        groups = flat.query.shape[1] // flat.key.shape[1]
        # A GPU's fast kernels take grouped keys only without a mask, and at one size of head, up to 256. A CPU's
        # backward pass shares its work out by the keys' heads, which in a small call are too few.
        may_group = flat.key.device.type != "cpu" and mask is None
        are_grouped = groups > 1 and may_group and flat.key.shape[2] == flat.value.shape[2] <= 256
        query, key, value = self._gathered(flat, tile, 1 if are_grouped else groups)
        grouping: dict[str, Any] = {"enable_gqa": True} if are_grouped else {}
        result = torch.nn.functional.scaled_dot_product_attention(
            query,
            key,
            value,
            attn_mask=mask,
            dropout_p=layer.options.get("dropout", 0.0),
            scale=layer.options.get("scaling"),
            is_causal=self.rule.causal and mask is None,
            **grouping,
        )
        return result.transpose(1, 2)


class OwnKernel(_PaddedKernel):
    """The model's own attention function, such as the eager one, with an additive mask."""

    def __init__(self, row: FlatRow, rule: Rule) -> None:
        super().__init__(row, rule, needs_masks=True)

    def _attend(self, layer: Layer, flat: Regathering, tile: Tile) -> Tensor:
        mask = self._mask(flat, tile, torch.finfo(flat.query.dtype).min).expand(-1, -1, tile.queries.shape[1], -1)
        return layer.own(layer.module, *self._gathered(flat, tile), mask, **layer.options)[0]


def kernels_for(config: Any) -> list[type[Kernel]]:
    """Those to try, in order."""
    if has_flash_attention(config):
        return [FlashKernel]
    by_name: dict[str, list[type[Kernel]]] = {
        "sdpa": [SdpaKernel],
        "eager": [OwnKernel],
        "flex_attention": [SdpaKernel, OwnKernel],  # flex attention is slow with a mask that is not its own
    }
    return by_name.get(config._attn_implementation, [OwnKernel, SdpaKernel])

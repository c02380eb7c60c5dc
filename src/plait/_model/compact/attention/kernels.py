"""The attention kernels. Each is set up once for all layers, so that no layer waits for the host."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from plait._core.ragged import offsets_of
from plait._model.anatomy import attention_of, has_flash_attention
from plait._model.compact.attention.blocks import bucket_blocks
from plait._model.compact.attention.masks import BucketMasks, DeviceBucket, MaskRule
from plait._model.compact.attention.regathering import Regathering
from plait._model.compact.calls import Unsupported
from plait._model.compact.selecting import on_device
from plait._model.compact.tokens import FlatRow


class AttentionCall(NamedTuple):
    """A layer's attention function, and what the layer hands it beside the tensors."""

    function: Callable[..., tuple[Tensor, Any]]
    module: Any
    options: Mapping[str, Any]


class Kernel:
    """Attention over one flat row, by the rule of one of the model's masks."""

    def __init__(self, row: FlatRow, rule: MaskRule) -> None:
        self.rule = rule

    def attend(self, layer: AttentionCall, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Return the attention's result. It is [tokens, heads, size], as the arguments are."""
        raise NotImplementedError


class FlashKernel(Kernel):
    """The model's own flash attention, in its variable-length form, with its window, soft cap and sinks.

    The queries are each branch's tokens, and the keys its whole path. Flash attention aligns causality at the bottom
    right, so each query sees just what leads to it.
    """

    _FEWEST_KEYS = 2**16  # paths are cut into calls of so many keys, or twice the flat row's if that is more

    def __init__(self, row: FlatRow, rule: MaskRule) -> None:
        super().__init__(row, rule)
        if not row.visible.all():
            raise Unsupported("flash attention has no result for padding in the first column")
        paths, branches = row.trie.paths, row.trie.branch_lengths
        keys_per_call = max(2 * len(row.trie), self._FEWEST_KEYS)
        firsts = np.unique(paths.starts // keys_per_call, return_index=True)[1]  # each call's first path
        is_one_call = len(firsts) == 1
        keys_are_row = is_one_call and not row.trie.shared.any()
        starts = offsets_of(branches)
        # Each call's queries, keys and keywords. None stands for the whole flat row, which needs no gathering.
        self._calls: list[tuple[Tensor | None, Tensor | None, dict[str, Any]]] = []
        for first, last in pairwise([*firsts, len(paths)]):
            own_paths = paths.between(first, last)
            bounds = starts[first : last + 1] - starts[first], own_paths.offsets - own_paths.offsets[0]
            arrays = [np.arange(starts[first], starts[last]), own_paths.flat, *bounds]
            queries, keys, query_bounds, key_bounds = on_device(arrays, row.device)
            keywords = {
                "cu_seq_lens_q": query_bounds.int(),
                "cu_seq_lens_k": key_bounds.int(),
                "max_length_q": int(branches[first:last].max()),
                "max_length_k": int(own_paths.lengths.max()),
            }
            self._calls.append((None if is_one_call else queries, None if keys_are_row else keys, keywords))

    def attend(self, layer: AttentionCall, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        flat = Regathering(query, key, value)
        for queries, keys, keywords in self._calls:
            flat.call(partial(self._attend, layer, flat, queries, keys, keywords), queries)
        return flat.result(None)

    def _attend(
        self,
        layer: AttentionCall,
        flat: Regathering,
        queries: Tensor | None,
        keys: Tensor | None,
        keywords: dict[str, Any],
    ) -> Tensor:
        tensors = flat.take("query", queries), flat.take("key", keys), flat.take("value", keys)
        moved = {
            name: each.to(flat.query.device) if isinstance(each, Tensor) else each for name, each in keywords.items()
        }
        result, _ = layer.function(
            layer.module, *(each[None].transpose(1, 2) for each in tensors), None, **layer.options, **moved
        )
        return result.squeeze(0)


class _PaddedKernel(Kernel):
    """A kernel that runs on buckets of padded blocks. No mask is larger than a block's queries by its keys."""

    def __init__(self, row: FlatRow, rule: MaskRule, *, needs_masks: bool) -> None:
        super().__init__(row, rule)
        ahead = 0 if rule.causal else row.width
        if rule.ready_made is not None:
            ahead = rule.ready_made.most_ahead
        buckets, result_index = bucket_blocks(row, most_ahead=ahead, reach=rule.reach, needs_masks=needs_masks)
        self._masks = BucketMasks(row, rule, buckets)
        [self._result_index] = on_device([result_index], row.device)

    def attend(self, layer: AttentionCall, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        flat = Regathering(query, key, value)
        for bucket in self._masks.buckets:
            flat.call(partial(self._attend, layer, flat, bucket), bucket.queries)
        return flat.result(self._result_index)

    def _attend(self, layer: AttentionCall, flat: Regathering, bucket: DeviceBucket) -> Tensor:
        """Return one bucket's result, as [blocks, queries, heads, size]."""
        raise NotImplementedError

    def _mask(self, flat: Regathering, bucket: DeviceBucket, blocked: float) -> Tensor:
        return flat.mask(partial(self._masks.of, bucket, flat.query.dtype, flat.query.device, blocked))

    def _gathered(self, flat: Regathering, bucket: DeviceBucket, repeats: int = 1) -> list[Tensor]:
        keys = flat.take("key", bucket.keys, repeats), flat.take("value", bucket.keys, repeats)
        return [each.transpose(1, 2) for each in (flat.take("query", bucket.queries), *keys)]


class SdpaKernel(_PaddedKernel):
    """torch's `scaled_dot_product_attention`. A whole causal sequence needs no mask."""

    def __init__(self, row: FlatRow, rule: MaskRule) -> None:
        super().__init__(row, rule, needs_masks=not rule.is_plain or (rule.causal and not row.visible.all()))

    def _attend(self, layer: AttentionCall, flat: Regathering, bucket: DeviceBucket) -> Tensor:
        from transformers.integrations import sdpa_attention

        extras = [name for name in ("softcap", "s_aux") if layer.options.get(name) is not None]
        if extras and layer.function is not sdpa_attention.sdpa_attention_forward:
            raise Unsupported(f"SDPA has no {extras[0]}")
        mask = self._mask(flat, bucket, -torch.inf) if bucket.hides_keys or not bucket.whole else None
        groups = flat.query.shape[1] // flat.key.shape[1]
        # A GPU's fast kernels take grouped keys only without a mask, and at one head size of up to 256. A CPU's
        # backward pass shares its work out by the keys' heads, which in a small call are too few.
        may_group = flat.key.device.type != "cpu" and mask is None
        are_grouped = groups > 1 and may_group and flat.key.shape[2] == flat.value.shape[2] <= 256
        query, key, value = self._gathered(flat, bucket, 1 if are_grouped else groups)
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


class ModelKernel(_PaddedKernel):
    """The model's own attention function, such as the eager one, with an additive mask."""

    def __init__(self, row: FlatRow, rule: MaskRule) -> None:
        super().__init__(row, rule, needs_masks=True)

    def _attend(self, layer: AttentionCall, flat: Regathering, bucket: DeviceBucket) -> Tensor:
        mask = self._mask(flat, bucket, torch.finfo(flat.query.dtype).min).expand(-1, -1, bucket.queries.shape[1], -1)
        return layer.function(layer.module, *self._gathered(flat, bucket), mask, **layer.options)[0]


def kernels_for(config: Any) -> list[type[Kernel]]:
    """Return the kernels to try for the model's attention implementation, in order."""
    if has_flash_attention(config):
        return [FlashKernel]
    by_name: dict[str | None, list[type[Kernel]]] = {
        "sdpa": [SdpaKernel],
        "eager": [ModelKernel],
        "flex_attention": [SdpaKernel, ModelKernel],  # flex attention is slow with a mask that is not its own
    }
    return by_name.get(attention_of(config), [ModelKernel, SdpaKernel])

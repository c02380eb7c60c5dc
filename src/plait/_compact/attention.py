"""Attention over the flat row, registered with transformers under one name for its masks and for itself.

The model asks for its masks as ever, and gets a `Pattern` for each. It hands that to its layers as their mask, so the
plan reaches each layer with the layer's own rule, such as a sliding window, and again in a checkpoint's second pass.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from plait._compact.calls import BY_TOKEN, Unserved
from plait._compact.plan import Bucket, Plan
from plait._core.ragged import Array
from plait._models.forwards import Forward

_NAME = "plait"
_NEEDS_EAGER = ("softcap", "s_aux")  # SDPA has no soft cap, and no attention sinks
_CURRENT: ContextVar[FlatRow] = ContextVar("plait_flat_row")


class FlatRow:
    """A plan on its device. A token's `place` counts from its sequence's start. Only `visible` tokens are keys."""

    def __init__(
        self, plan: Plan, places: Array, visible: Array, *, causal: bool, own_attention: str, device: torch.device
    ) -> None:
        self.causal, self.own_attention, self.buckets, self.device = causal, own_attention, plan.buckets, device
        self.all_visible = bool(visible.all())
        self.slots, self.ends, self.places, self.visible = map(self.tensor, (plan.slots, plan.ends, places, visible))
        self.queries = self.tensor(np.concatenate([bucket.queries.ravel() for bucket in plan.buckets]))
        self.keys = self.tensor(np.concatenate([bucket.keys.ravel() for bucket in plan.buckets]))
        self.modules: set[Module] = set()  # those that have attended

    def tensor(self, values: Array) -> Tensor:
        return torch.from_numpy(values).to(self.device)


class Pattern:
    """One of the model's masks. `rule(batch, head, query, key)` says whether one place may see another."""

    def __init__(self, row: FlatRow, rule: Callable[..., Tensor]) -> None:
        from transformers import masking_utils

        self.row, self._rule = row, rule
        self.is_causal = rule is masking_utils.causal_mask_function
        self._sees_all = rule is getattr(masking_utils, "bidirectional_mask_function", None)
        self._masks: dict[tuple[Any, ...], list[Tensor | None]] = {}
        if row.causal and not self.is_causal:
            places = torch.arange(8, device=row.device)[None]
            if self._allows(places, places).triu(1).any():
                raise Unserved("its attention looks ahead")

    def masks(self, like: Tensor, *, eager: bool) -> list[Tensor | None]:
        """Additive, for each bucket. None where SDPA can do without."""
        key = like.dtype, like.device, eager
        if key not in self._masks:
            blocked = torch.finfo(like.dtype).min if eager else -torch.inf
            self._masks[key] = [
                None if allowed is None else _additive(allowed, blocked, like)
                for allowed in (self._allowed(bucket, eager) for bucket in self.row.buckets)
            ]
        return self._masks[key]

    def _allowed(self, bucket: Bucket, eager: bool) -> Tensor | None:
        row, width = self.row, bucket.keys.shape[1]
        hides_padding = self.is_causal or (self._sees_all and bucket.key_counts.min() == width)
        if hides_padding and bucket.whole and row.all_visible and not eager:
            return None
        queries, keys = row.tensor(bucket.queries), row.tensor(bucket.keys)
        allowed = (row.tensor(np.arange(width) < bucket.key_counts[:, None]) & row.visible[keys])[:, None]
        if not bucket.whole:
            allowed = allowed & (keys[:, None] <= queries[..., None]) & (queries[..., None] < row.ends[keys][:, None])
        if not self._sees_all:
            allowed = allowed & self._allows(row.places[queries], row.places[keys])
        return allowed[:, None]

    def _allows(self, queries: Tensor, keys: Tensor) -> Tensor:
        first = queries.new_zeros(1, 1, 1)
        allowed = self._rule(first, first, queries[..., None], keys[:, None])
        return allowed.expand(*queries.shape, keys.shape[1])


class AttentionForward(Forward):
    """Switches the config for a second pass under checkpointing, which comes after the stack's call has ended."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(value, Pattern) for value in (*args, *kwargs.values())):
            return self.plain(*args, **kwargs)
        with _switched(self.module.config):
            return self.plain(*args, **kwargs)


def has_interfaces() -> bool:
    import transformers

    return hasattr(transformers, "AttentionMaskInterface")


@contextmanager
def attending(row: FlatRow, config: Any) -> Iterator[None]:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(_NAME, _attend)
    AttentionMaskInterface.register(_NAME, _pattern)
    token = _CURRENT.set(row)
    try:
        with _switched(config):
            yield
    finally:
        _CURRENT.reset(token)


@contextmanager
def _switched(config: Any) -> Iterator[None]:
    own, config._attn_implementation_internal = config._attn_implementation_internal, _NAME
    try:
        yield
    finally:
        config._attn_implementation_internal = own


def _pattern(*, mask_function: Callable[..., Tensor], **_: Any) -> Pattern:
    return Pattern(_CURRENT.get(), mask_function)


def _attend(
    module: Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    """From [1, heads, tokens, size] to [1, tokens, heads, size], by the model's own kernel on each bucket."""
    pattern = attention_mask
    if not isinstance(pattern, Pattern):
        raise Unserved("its attention does not get the model's mask")
    row = pattern.row
    row.modules.add(module)
    options = {name: given for name, given in options.items() if name not in BY_TOKEN}  # no kernel reads them
    if others := [name for name, given in options.items() if isinstance(given, Tensor) and name != "s_aux"]:
        raise Unserved(f"its attention also takes {others[0]}")
    if {(each.shape[0], each.shape[2]) for each in (query, key, value)} != {(1, len(row.slots))}:
        raise Unserved("its attention is not over the tokens themselves")

    eager = row.own_attention == "eager"
    eager |= row.own_attention != "sdpa" and any(options.get(name) is not None for name in _NEEDS_EAGER)
    kernel = _kernel(module, eager)
    queries = _gathered(query, row.queries, [bucket.queries.shape for bucket in row.buckets])
    keys, values = (_gathered(each, row.keys, [bucket.keys.shape for bucket in row.buckets]) for each in (key, value))
    results = [
        kernel(module, *tensors, mask, **options | ({} if eager else {"is_causal": mask is None and pattern.is_causal}))
        for *tensors, mask in zip(queries, keys, values, pattern.masks(query, eager=eager), strict=True)
    ]
    joined = torch.cat([result.flatten(0, 1) for result, _ in results])
    return joined.index_select(0, row.slots.to(joined.device))[None], None


def _kernel(module: Module, eager: bool) -> Callable[..., tuple[Tensor, Any]]:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    if not eager:
        return sdpa_attention_forward
    return sys.modules[type(module).forward.__module__].eager_attention_forward


def _gathered(values: Tensor, tokens: Tensor, shapes: list[tuple[int, ...]]) -> list[Tensor]:
    """One gather for all buckets, since each gather's backward pass fills a tensor as large as `values`."""
    chosen = values.squeeze(0).transpose(0, 1).index_select(0, tokens.to(values.device))
    pieces = chosen.split([blocks * width for blocks, width in shapes])
    return [piece.unflatten(0, shape).transpose(1, 2) for piece, shape in zip(pieces, shapes, strict=True)]


def _additive(allowed: Tensor, blocked: float, like: Tensor) -> Tensor:
    return like.new_full(allowed.shape, blocked).masked_fill_(allowed.to(like.device), 0)

"""Leading a model's attention to a kernel, without a change to the model or to its config.

transformers looks its mask functions and attention functions up in two registries, and both lookups are extended once.
Within a flat call the model asks for its masks as ever, and gets a `Pattern` for each. It hands that to its layers as
their mask, also in a checkpoint's second pass. A layer with any other mask gets just the attention that it asked for.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.integrations.flash_attention import get_target_dtype

from plait._model.compact.attention import compiled
from plait._model.compact.attention.kernels import FlashKernel, Kernel, Layer, OwnKernel
from plait._model.compact.attention.masks import Rule
from plait._model.compact.calls import BY_TOKEN, LooksAhead, Unserved
from plait._model.compact.row import FlatRow

_MAKE_PATTERN: ContextVar[Callable[..., Pattern] | None] = ContextVar("plait_make_pattern", default=None)


class Pattern:
    """Stands in for one of the model's masks."""

    def __init__(self, row: FlatRow, kernel: Kernel, config: Any) -> None:
        self._kernel, self._count, self._is_causal = kernel, len(row.trie), row.causal
        self._is_flash, self._is_own = isinstance(kernel, FlashKernel), isinstance(kernel, OwnKernel)
        self._ticket = compiled.ticket_for(kernel, config)

    def __getitem__(self, index: Any) -> Pattern:
        """Gemma 4 slices its masks to the columns that it keeps, which are all."""
        if not all(isinstance(each, slice) and not each.start and each.stop is None for each in index):
            raise Unserved("it takes its mask apart")
        return self

    def attend(
        self, own: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
    ) -> tuple[Tensor, None]:
        """From [1, heads, tokens, size] to [1, tokens, heads, size], as transformers' attention functions do."""
        options = {name: given for name, given in options.items() if name not in BY_TOKEN}  # no kernel reads them
        if others := [name for name, given in options.items() if isinstance(given, Tensor) and name != "s_aux"]:
            raise Unserved(f"its attention also takes {others[0]}")
        if self._is_flash and options.get("is_causal") is None:
            options["is_causal"] = module.is_causal
        if self._is_flash and self._is_causal and not options["is_causal"]:
            raise LooksAhead
        dtype = self._dtype(module, query)
        tensors = [each.squeeze(0).transpose(0, 1).to(dtype or each.dtype) for each in (query, key, value)]
        layer = Layer(own, module, options)
        if not torch.compiler.is_dynamo_compiling():
            return self._attend(layer, *tensors)[None], None
        if self._is_own or not compiled.takes(options):
            return torch.compiler.disable(self._attend)(layer, *tensors)[None], None
        return compiled.attend(self._ticket, options, *tensors)[None], None

    def _attend(self, layer: Layer, *tensors: Tensor) -> Tensor:
        if any(each.ndim != 3 or len(each) != self._count for each in tensors):
            raise Unserved("its attention is not over the tokens themselves")
        return self._kernel.attend(layer, *tensors)

    def _dtype(self, module: Any, query: Tensor) -> torch.dtype | None:
        """What a fused kernel would cast its inputs to. Cast before they are gathered, they need not be kept twice."""
        if self._is_own or query.dtype == torch.float64:
            return None
        if torch.is_autocast_enabled(query.device.type):
            return torch.get_autocast_dtype(query.device.type)
        return get_target_dtype(query, module) if self._is_flash else None


@contextmanager
def attending(row: FlatRow, kind: type[Kernel]) -> Iterator[list[Pattern]]:
    """In this thread the model's masks are patterns over the row. Gives those that were asked for."""
    _extend_lookups()
    patterns: list[Pattern] = []

    def make_pattern(**request: Any) -> Pattern:
        patterns.append(Pattern(row, kind(row, _rule(row, **request)), request.get("config")))
        return patterns[-1]

    token = _MAKE_PATTERN.set(make_pattern)
    try:
        yield patterns
    finally:
        _MAKE_PATTERN.reset(token)


def _rule(row: FlatRow, *, mask_function: Any, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> Rule:
    """From the arguments of a mask function. With `use_vmap` the model has added a rule of its own to the window."""
    if mask_function is masking_utils.causal_mask_function:
        return Rule(causal=True)
    places = torch.arange(min(len(row.trie), 8), device=row.device)
    first = places.new_zeros(1, 1)
    looks_ahead = bool(mask_function(first, first, first, places[None]).expand(1, len(places))[0, 1:].any())
    if looks_ahead and row.causal:
        raise LooksAhead
    reach = None if use_vmap else local_size
    if mask_function is masking_utils.bidirectional_mask_function or (reach and row.places.max() < reach):
        return Rule(causal=not looks_ahead)
    return Rule(row.causal, mask_function, reach)


@cache
def _extend_lookups() -> None:
    own_mask, own_attention = AttentionMaskInterface.__getitem__, AttentionInterface.get_interface

    def mask_function(registry: Any, name: str) -> Any:
        make_pattern = None if torch.compiler.is_dynamo_compiling() else _MAKE_PATTERN.get()
        return make_pattern or own_mask(registry, name)

    def attention_function(registry: Any, *args: Any, **kwargs: Any) -> Any:
        return partial(_attend, own_attention(registry, *args, **kwargs))

    AttentionMaskInterface.__getitem__ = mask_function
    AttentionInterface.get_interface = attention_function


def _attend(own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    mask = args[4] if len(args) > 4 else kwargs.get("attention_mask")
    return mask.attend(own, *args, **kwargs) if isinstance(mask, Pattern) else own(*args, **kwargs)

"""Leading a model's attention to a kernel, without a change to the model or to its config.

transformers looks its mask functions and attention functions up in two registries, and both lookups are extended once.
Within a flat call the model asks for its masks as ever, and gets a `KernelMask` for each. It hands that to its layers
as their mask, also in a checkpoint's second pass. A layer with any other mask gets the attention that it asked for.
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
from plait._model.compact.attention.kernels import AttentionCall, FlashKernel, Kernel, ModelKernel
from plait._model.compact.attention.masks import MaskRule
from plait._model.compact.attention.ready_made import ReadyMadeMask
from plait._model.compact.calls import BY_TOKEN, LooksAhead, Unsupported
from plait._model.compact.tokens import FlatRow
from plait._model.forwards import scoped

_MAKE_MASK: ContextVar[Callable[..., KernelMask] | None] = ContextVar("plait_make_mask", default=None)


class KernelMask:
    """Stands in for one of the model's masks, and brings the kernel for that mask's rule to each layer."""

    def __init__(self, row: FlatRow, kernel: Kernel, config: Any) -> None:
        self._kernel = kernel
        self._count = len(row.trie)
        self._is_causal = row.causal
        self._is_flash = isinstance(kernel, FlashKernel)
        self._is_models_own = isinstance(kernel, ModelKernel)
        self._handle = compiled.handle_for(kernel, config)

    def __getitem__(self, index: Any) -> KernelMask:
        """Allow slices that keep everything, since Gemma 4 slices its masks to the columns that it keeps."""
        if not all(isinstance(each, slice) and not each.start and each.stop is None for each in index):
            raise Unsupported("it takes its mask apart")
        return self

    def attend(
        self, function: Any, module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
    ) -> tuple[Tensor, None]:
        """Do what the attention `function` would: from [1, heads, tokens, size] to [1, tokens, heads, size]."""
        options = {name: given for name, given in options.items() if name not in BY_TOKEN}  # no kernel reads them
        others = [name for name, given in options.items() if isinstance(given, Tensor) and name != "s_aux"]
        if others:  # `s_aux` holds the attention sinks, which have no entry for each token
            raise Unsupported(f"its attention also takes {others[0]}")
        if self._is_flash and options.get("is_causal") is None:
            options["is_causal"] = module.is_causal
        if self._is_flash and self._is_causal and not options["is_causal"]:
            raise LooksAhead
        dtype = self._dtype(module, query)
        tensors = [each.squeeze(0).transpose(0, 1).to(dtype or each.dtype) for each in (query, key, value)]
        layer = AttentionCall(function, module, options)
        if not torch.compiler.is_dynamo_compiling():
            return self._attend(layer, *tensors)[None], None
        if self._is_models_own or not compiled.supports(options):
            return torch.compiler.disable(self._attend)(layer, *tensors)[None], None
        return compiled.attend(self._handle, options, *tensors)[None], None

    def _attend(self, layer: AttentionCall, *tensors: Tensor) -> Tensor:
        if any(each.ndim != 3 or len(each) != self._count for each in tensors):
            raise Unsupported("its attention is not over the tokens themselves")
        return self._kernel.attend(layer, *tensors)

    def _dtype(self, module: Any, query: Tensor) -> torch.dtype | None:
        """Return the type that a fused kernel would cast to. Tensors cast before gathering are not kept twice."""
        if self._is_models_own or query.dtype == torch.float64:
            return None
        if torch.is_autocast_enabled(query.device.type):
            return torch.get_autocast_dtype(query.device.type)
        return get_target_dtype(query, module) if self._is_flash else None


@contextmanager
def attending(
    row: FlatRow, kernel_class: type[Kernel], ready_made: ReadyMadeMask | None = None
) -> Iterator[list[KernelMask]]:
    """Make each mask that the model asks for in this thread a `KernelMask`, and yield the growing list of them.

    Args:
        ready_made: The mask that the plain call would have been given, and would have used for all its layers.
    """
    _extend_lookups()
    masks: list[KernelMask] = []

    def make_mask(**request: Any) -> KernelMask:
        rule = _rule(row, **request) if ready_made is None else MaskRule(causal=True, ready_made=ready_made)
        masks.append(KernelMask(row, kernel_class(row, rule), request.get("config")))
        return masks[-1]

    with scoped(_MAKE_MASK, make_mask):
        yield masks


def mask_following(ready_made: ReadyMadeMask, row: FlatRow, kernel_class: type[Kernel], config: Any) -> KernelMask:
    """Return what to hand the model in place of one of its ready-made masks."""
    return KernelMask(row, kernel_class(row, MaskRule(causal=True, ready_made=ready_made)), config)


def _rule(
    row: FlatRow, *, mask_function: Any, local_size: int | None = None, use_vmap: bool = True, **_: Any
) -> MaskRule:
    """Read the rule from a request for a mask.

    With `use_vmap` the model has added a rule of its own, which may see beyond `local_size`. The defaults are the safe
    ones: a request that lacks either keyword leaves no key out.
    """
    if mask_function is masking_utils.causal_mask_function:
        return MaskRule(causal=True)
    depths = torch.arange(min(len(row.trie), 8), device=row.device)
    zero = depths.new_zeros(1, 1)  # as the batch, the head and the query
    looks_ahead = bool(mask_function(zero, zero, zero, depths[None]).expand(1, len(depths))[0, 1:].any())
    if looks_ahead and row.causal:
        raise LooksAhead
    reach = None if use_vmap else local_size
    if mask_function is masking_utils.bidirectional_mask_function or (reach and row.depths.max() < reach):
        return MaskRule(causal=not looks_ahead)
    return MaskRule(row.causal, mask_function, reach)


@cache
def _extend_lookups() -> None:
    look_up_mask, look_up_attention = AttentionMaskInterface.__getitem__, AttentionInterface.get_interface

    def mask_function(registry: Any, name: str) -> Any:
        make_mask = None if torch.compiler.is_dynamo_compiling() else _MAKE_MASK.get()
        return make_mask or look_up_mask(registry, name)

    def attention_function(registry: Any, *args: Any, **kwargs: Any) -> Any:
        return partial(_attend, look_up_attention(registry, *args, **kwargs))

    AttentionMaskInterface.__getitem__ = mask_function
    AttentionInterface.get_interface = attention_function


def _attend(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    mask = args[4] if len(args) > 4 else kwargs.get("attention_mask")
    return mask.attend(function, *args, **kwargs) if isinstance(mask, KernelMask) else function(*args, **kwargs)

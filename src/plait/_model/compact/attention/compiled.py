"""A kernel as one operation of a compiled layer's graph.

The kernel's blocks differ from batch to batch, so the graph must not see them. It gets a handle, which is a tensor like
any other input, and the operation looks the kernel up by that. The backward pass runs the kernel again.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C import (
    DispatchKey,
    _dispatch_tls_local_exclude_set,
    _dispatch_tls_local_include_set,
    _ForceDispatchKeyGuard,
)
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from plait._model.anatomy import attention_of
from plait._model.compact.attention.kernels import AttentionCall, Kernel

_OPTIONS = ("scaling", "sliding_window", "softcap", "is_causal")
_NUMBERS = itertools.count()
_KERNELS: dict[int, tuple[Kernel, Any]] = {}


def handle_for(kernel: Kernel, config: Any) -> Tensor:
    """Register the kernel for as long as anything holds the handle, such as a graph that awaits its backward pass."""
    number = next(_NUMBERS)
    _KERNELS[number] = kernel, config
    memory = np.array([number])  # which lives as long as any tensor that views it
    weakref.finalize(memory, _KERNELS.pop, number)
    return torch.from_numpy(memory)


def supports(options: Mapping[str, Any]) -> bool:
    """Tell whether the operation can take a layer's options. Dropout would draw another mask in the backward pass."""
    return not options.get("dropout") and not isinstance(options.get("sliding_window"), tuple)


def attend(handle: Tensor, options: Mapping[str, Any], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return _forward(query, key, value, options.get("s_aux"), handle, *[options.get(name) for name in _OPTIONS])


def _run(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, handle: Tensor, *options: Any) -> Tensor:
    kernel, config = _KERNELS[int(handle)]
    function = ALL_ATTENTION_FUNCTIONS[attention_of(config)]
    layer = AttentionCall(
        function, SimpleNamespace(config=config), dict(zip(_OPTIONS, options, strict=True), s_aux=sinks)
    )
    return kernel.attend(layer, query, key, value)


@torch.library.custom_op("plait::attend", mutates_args=())
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    handle: Tensor,
    scaling: float | None,
    window: int | None,
    softcap: float | None,
    is_causal: bool | None,
) -> Tensor:
    return _run(query, key, value, sinks, handle, scaling, window, softcap, is_causal).contiguous()


@torch.library.custom_op("plait::attend_backward", mutates_args=())
def _backward(
    gradient: Tensor,
    tensors: list[Tensor],
    handle: Tensor,
    scaling: float | None,
    window: int | None,
    softcap: float | None,
    is_causal: bool | None,
) -> list[Tensor]:
    """Return the gradients of the query, the key, the value and any sinks."""
    excluded = _dispatch_tls_local_exclude_set()
    for name in ("AutogradFunctionality", "ADInplaceOrView"):  # a custom operation runs with autograd switched off
        excluded = excluded.remove(getattr(DispatchKey, name))
    with _ForceDispatchKeyGuard(_dispatch_tls_local_include_set(), excluded), torch.enable_grad():
        inputs = [each.detach().requires_grad_() for each in tensors]
        query, key, value, *sinks = inputs
        result = _run(query, key, value, sinks[0] if sinks else None, handle, scaling, window, softcap, is_causal)
        return [each.contiguous() for each in torch.autograd.grad(result, inputs, gradient, materialize_grads=True)]


@_forward.register_fake
def _result_like(query: Tensor, _key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return query.new_empty(*query.shape[:2], value.shape[2])


@_backward.register_fake
def _gradients_like(_gradient: Tensor, tensors: list[Tensor], *_: Any) -> list[Tensor]:
    return [each.new_empty(each.shape) for each in tensors]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*(each for each in inputs[:5] if each is not None))
    ctx.options = inputs[5:]


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    *tensors, handle = ctx.saved_tensors
    found = _backward(gradient, tensors, handle, *ctx.options)
    without_gradient = 5 + len(_OPTIONS) - len(found)  # the handle, the options, and the sinks if there are none
    return *found, *[None] * without_gradient


_forward.register_autograd(_gradients, setup_context=_save)

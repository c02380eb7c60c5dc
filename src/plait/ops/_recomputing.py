"""Activation checkpointing around any function, also one that calls a model under DDP."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from plait._model.forwards import replaced_forward

Result = TypeVar("Result")


def recomputed(fn: Callable[..., Result]) -> Callable[..., Result]:
    """`fn`, keeping no activations. The backward pass calls it again, with the same random numbers and autocast."""

    def call(**arguments: Any) -> Result:
        def with_values(*values: Any) -> Result:
            return fn(**dict(zip(arguments, values, strict=True)))

        if not torch.is_grad_enabled():
            return fn(**arguments)
        wrappers: set[DistributedDataParallel] = set()
        contexts = _noting(wrappers), _Bypass(wrappers)
        # checkpoint finds the device, whose random state it must keep, only in positional arguments.
        return checkpoint(with_values, *arguments.values(), use_reentrant=False, context_fn=lambda: contexts)

    return call


@contextmanager
def _noting(wrappers: set[DistributedDataParallel]) -> Iterator[None]:
    def note(module: torch.nn.Module, _args: Any) -> None:
        if isinstance(module, DistributedDataParallel):
            wrappers.add(module)

    with ExitStack() as hooks:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            hooks.enter_context(register_module_forward_pre_hook(note))
        yield


class _Bypass(ExitStack):
    """DDP would take a call in the backward pass for the start of a new step. Each backward pass enters this anew."""

    def __init__(self, wrappers: set[DistributedDataParallel]) -> None:
        super().__init__()
        self._wrappers = wrappers

    def __enter__(self) -> _Bypass:
        for wrapper in self._wrappers:
            self.enter_context(replaced_forward(wrapper, partial(_call_inner, wrapper)))
        return self


def _call_inner(wrapper: DistributedDataParallel, _forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    return wrapper.module(*args, **kwargs)

"""Activation checkpointing around any function, also one that calls a model under DDP."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from plait._model.forwards import intercepting
from plait._model.ranks import has_process_group

Result = TypeVar("Result")


def recomputed(fn: Callable[..., Result], *, to_its_end: bool = False) -> Callable[..., Result]:
    """Wrap `fn` to keep no activations. The backward pass calls it again, with the same randomness and autocast.

    That call stops once it has made what the backward pass needs, unless it must run `to_its_end`.
    """

    def call(**arguments: Any) -> Result:
        def with_values(*values: Any) -> Result:
            return fn(**dict(zip(arguments, values, strict=True)))

        if not torch.is_grad_enabled():
            return fn(**arguments)
        wrappers: set[DistributedDataParallel] = set()
        contexts = _collecting_ddp(wrappers), _BypassingDDP(wrappers)
        with set_checkpoint_early_stop(False) if to_its_end else nullcontext():
            # checkpoint finds the device, whose random state it must keep, only in positional arguments.
            return checkpoint(with_values, *arguments.values(), use_reentrant=False, context_fn=lambda: contexts)

    return call


@contextmanager
def _collecting_ddp(wrappers: set[DistributedDataParallel]) -> Iterator[None]:
    """Add each DDP wrapper that is called meanwhile to `wrappers`."""

    def collect(module: torch.nn.Module, _args: Any) -> None:
        if isinstance(module, DistributedDataParallel):
            wrappers.add(module)

    with ExitStack() as hooks:
        if has_process_group():
            hooks.enter_context(register_module_forward_pre_hook(collect))
        yield


class _BypassingDDP(ExitStack):
    """Calls the modules under the wrappers directly, since DDP would take a recomputation for a new step.

    It is a class because each backward pass enters it anew, which a generator's context does not allow.
    """

    def __init__(self, wrappers: set[DistributedDataParallel]) -> None:
        super().__init__()
        self._wrappers = wrappers

    def __enter__(self) -> _BypassingDDP:
        self.enter_context(intercepting(self._wrappers, _call_inner))
        return self


def _call_inner(wrapper: DistributedDataParallel, _forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    return wrapper.module(*args, **kwargs)

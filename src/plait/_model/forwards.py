"""Standing in for one module's `forward`. Hooks would not do: PEFT and sentence-transformers call `forward` itself."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch.nn import Module

from plait._model.anatomy import parameters_of

_LOCKS: WeakKeyDictionary[Module, threading.RLock] = WeakKeyDictionary()


def lock_of(module: Module) -> threading.RLock:
    """Held while the module is in a state that other threads must not see."""
    return _LOCKS.setdefault(module, threading.RLock())


def installed(module: Module) -> Any:
    """The module's lasting stand-in, or None. Its `forward` does not tell, as other libraries may wrap that in turn."""
    return vars(module).get("_plait_forward")


class Forward:
    """A lasting stand-in, whose `__call__` takes the module first.

    The module holds it in a `partial`. Unlike a closure, that follows the module through `deepcopy`, pickling and the
    shallow copies of accelerate's regional compilation.
    """

    def __init__(self, module: Module) -> None:
        self._kind = type(module)

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def install(self, module: Any) -> None:
        module._plait_earlier = vars(module).get("forward")
        module._plait_forward = self
        module.forward = partial(self, module)

    @property
    def __signature__(self) -> inspect.Signature:
        """`generate` and trainers choose their arguments by it."""
        return inspect.signature(self._kind.forward)


def plain_forward(module: Any) -> Callable[..., Any]:
    """The `forward` that the module had before it got a lasting stand-in."""
    if not hasattr(module, "_plait_earlier"):
        return module.forward
    return partial(type(module).forward, module) if module._plait_earlier is None else module._plait_earlier


def by_name(module: Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a call that are not None."""
    named = {**dict(zip(parameters_of(module), args, strict=False)), **kwargs}
    return {name: value for name, value in named.items() if value is not None}


@contextmanager
def replaced_forward(module: Module, stand_in: Callable[..., Any]) -> Iterator[None]:
    """For a while, and in this thread, a call of the module is `stand_in(its forward, *args, **kwargs)`."""
    with lock_of(module):
        own, forward, thread = vars(module).get("forward"), module.forward, threading.get_ident()

        def replacement(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread:
                return forward(*args, **kwargs)
            return stand_in(forward, *args, **kwargs)

        vars(replacement)["__wrapped__"] = forward  # `generate` and trainers choose their arguments by its signature
        module.forward = replacement
        try:
            yield
        finally:
            if own is None:
                del module.forward
            else:
                module.forward = own

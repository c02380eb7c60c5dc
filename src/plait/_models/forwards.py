"""Standing in for one module's `forward`. Hooks would not do: PEFT and sentence-transformers call `forward` itself."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from torch.nn import Module

from plait._models.anatomy import parameters_of

_LOCKS: WeakKeyDictionary[Module, threading.RLock] = WeakKeyDictionary()


def lock_of(module: Module) -> threading.RLock:
    """Held while the module is in a state that other threads must not see."""
    return _LOCKS.setdefault(module, threading.RLock())


def installed(module: Module) -> Any:
    """The module's lasting stand-in, or None. Its `forward` does not tell, as other libraries may wrap that in turn."""
    return vars(module).get("_plait_forward")


class Forward:
    """A lasting stand-in. Unlike a closure, it follows its module through `deepcopy` and pickling."""

    def __init__(self, module: Any) -> None:
        self.module, self._earlier = module, vars(module).get("forward")

    def install(self) -> None:
        self.module.forward = self.module._plait_forward = self

    def plain(self, /, *args: Any, **kwargs: Any) -> Any:
        """The `forward` that the module had."""
        if self._earlier is None:
            return type(self.module).forward(self.module, *args, **kwargs)
        return self._earlier(*args, **kwargs)

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments that are not None."""
        named = dict(zip(parameters_of(self.module), args, strict=False)) | kwargs
        return {name: value for name, value in named.items() if value is not None}

    @property
    def __signature__(self) -> inspect.Signature:
        """`generate` and trainers choose their arguments by it."""
        return inspect.Signature(list(parameters_of(self.module).values()))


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

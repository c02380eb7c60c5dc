"""Replacing one module's `forward`. Hooks would not do, since PEFT and sentence-transformers call `forward` itself."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import Module

from plait._model.anatomy import parameters_of

T = TypeVar("T")

_LOCKS: WeakKeyDictionary[Module, threading.RLock] = WeakKeyDictionary()


def lock_of(module: Module) -> threading.RLock:
    """Return the lock to hold while the module is in a state that other threads must not see."""
    return _LOCKS.setdefault(module, threading.RLock())


def is_traced() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]


def named_arguments(module: Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return a call's arguments by name, without those that are None."""
    named = {**dict(zip(parameters_of(module), args, strict=False)), **kwargs}
    return {name: value for name, value in named.items() if value is not None}


class Forward:
    """A permanent replacement for a module's `forward`. Its `__call__` takes the module first.

    The module holds it in a `partial`. Unlike a closure, that follows the module through `deepcopy`, pickling and the
    shallow copies of accelerate's regional compilation.
    """

    def __init__(self, module: Module) -> None:
        self._module_class = type(module)

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def install(self, module: Any) -> None:
        module.plait_replaced = vars(module).get("forward")
        module.plait_forward = self
        module.forward = partial(self, module)

    @property
    def __signature__(self) -> inspect.Signature:
        """The original signature, by which `generate` and trainers choose their arguments."""
        return inspect.signature(self._module_class.forward)


def installed(module: Module) -> Any:
    """Return the module's `Forward`, or None. `module.forward` does not tell, as another library may wrap that."""
    return vars(module).get("plait_forward")


def plain_forward(module: Any) -> Callable[..., Any]:
    """Return the `forward` that the module has without its `Forward`."""
    if not hasattr(module, "plait_replaced"):
        return module.forward
    return partial(type(module).forward, module) if module.plait_replaced is None else module.plait_replaced


@contextmanager
def intercepting(modules: Iterable[Module], interceptor: Callable[..., Any], method: str = "forward") -> Iterator[None]:
    """Turn each call of the modules in this thread into `interceptor(module, its forward, *args, **kwargs)`."""
    with ExitStack() as contexts:
        for module in modules:
            contexts.enter_context(lock_of(module))
            contexts.enter_context(_intercepting_one(module, interceptor, method))
        yield


@contextmanager
def _intercepting_one(module: Module, interceptor: Callable[..., Any], method: str) -> Iterator[None]:
    own, forward = vars(module).get(method), getattr(module, method)
    thread = threading.get_ident()

    def replacement(*args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return forward(*args, **kwargs)
        return interceptor(module, forward, *args, **kwargs)

    vars(replacement)["__wrapped__"] = forward  # `generate` and trainers choose their arguments by its signature
    setattr(module, method, replacement)
    try:
        yield
    finally:
        if own is None:
            delattr(module, method)
        else:
            setattr(module, method, own)


@contextmanager
def scoped(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Set a context variable for a `with` block. That carries a fact past model code that would drop an argument."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


class TokenPositions(NamedTuple):
    """The rows and columns of some tokens in a stream of this `width`."""

    row: Tensor
    col: Tensor
    width: int

    def flat_index(self, width: int) -> Tensor:
        """Return the tokens' indices in a flattened [rows, width].

        Columns count from the right, since PEFT may put a prompt of its own in front.
        """
        return self.row * width + self.col + (width - self.width)

    def select(self, values: Tensor) -> Tensor:
        return values.flatten(0, 1).index_select(0, self.flat_index(values.shape[1]).to(values.device))


@dataclass
class WantedStates:
    """The only positions at which a caller needs a backbone's last states.

    A compacted backbone may answer with the states of its distinct tokens, as [tokens, size]. It then sets `tokens` to
    each position's index in those. A state for each position could be as large as the whole padded batch's.
    """

    positions: TokenPositions
    tokens: Tensor | None = None


WANTED_STATES: ContextVar[Mapping[Module, WantedStates]] = ContextVar("plait_wanted_states", default={})  # noqa: B039

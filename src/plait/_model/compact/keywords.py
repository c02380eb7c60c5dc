"""Which tensors among a backbone's `**kwargs` nothing reads, such as a batch's advantages or old log-probabilities.

Those are left out, so that the call can be compacted. A tensor counts as read if the backbone's code names it. Code
from elsewhere than transformers may compute the name, so it also gets a trial with a tensor that notes each use.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from types import CodeType
from typing import Any

import torch
from torch import Tensor
from transformers import modeling_utils

from plait._model.anatomy import attention_of
from plait._model.compact.calls import Backbone, Unsupported, errors_as_unsupported, options_in
from plait._model.compact.settings import ModuleScan, setting_of
from plait._model.compact.trial import ONE_ROW, RouteTrial
from plait._model.guard import unchecked
from plait._model.trials import evaluating

# Packages whose wrappers read no keyword of a model's.
_ONLY_HAND_ON = ("torch.", "plait.", "accelerate.", "bitsandbytes.", "kernels.")
_NAME_WHAT_THEY_READ = ("transformers.", "peft.", *_ONLY_HAND_ON)
_NO_USE = {"__get__", "to", "is_floating_point"}  # wrappers ask any tensor for its type, and move it to their device


class KeywordFilter:
    """Leaves the tensors that one backbone does not read out of its calls. It looks into each keyword once."""

    def __init__(self, *, in_encoder_decoder: bool) -> None:
        self._in_encoder_decoder = in_encoder_decoder
        self._is_read: dict[tuple[str, frozenset[str], str | None], bool] = {}

    def without_unread(self, backbone: Backbone, scan: ModuleScan, arguments: Mapping[str, Any]) -> dict[str, Any]:
        kept = dict(arguments)
        for name, value in options_in(arguments).items():
            if not isinstance(value, Tensor) or name in backbone.parameters:
                continue
            key = name, scan.code, attention_of(backbone.config)
            if key not in self._is_read:
                self._is_read[key] = self._reads(backbone, scan, name, value)
            if not self._is_read[key]:
                del kept[name]
        return kept

    def _reads(self, backbone: Backbone, scan: ModuleScan, name: str, value: Tensor) -> bool:
        if not _takes_any_keyword(type(backbone.module).forward):  # the plain call raises the right error
            return True
        functions = _functions_of(backbone)
        if any(name in _names_in(function.__code__) for function in functions | _helpers_of(functions)):
            return True
        origins = {*scan.code, *map(_origin_of, functions)}
        if all(origin.startswith(_NAME_WHAT_THEY_READ) for origin in origins):
            return False  # with no trial, which the ranks of a sharded model would have to make together
        setting = setting_of(backbone, scan, {}, value.device)._replace(has_gradients=False)
        try:
            with unchecked(), evaluating(backbone.module), errors_as_unsupported():
                return _uses(RouteTrial(backbone, setting, in_encoder_decoder=self._in_encoder_decoder), name, value)
        except Unsupported:
            return True


def _functions_of(backbone: Backbone) -> set[Any]:
    """Return the functions that the keywords may reach: the modules' methods, and the attention."""
    classes = {kind for module in backbone.module.modules() for kind in type(module).__mro__ if "forward" in vars(kind)}
    attention = getattr(modeling_utils, "ALL_ATTENTION_FUNCTIONS", {}).get(attention_of(backbone.config))
    return _with_keywords([attention, *(member for kind in classes for member in vars(kind).values())])


def _helpers_of(functions: set[Any]) -> set[Any]:
    """Return the functions that these may hand their keywords on to, such as a model's eager attention."""
    namespaces = {_origin_of(function): function.__globals__ for function in functions}
    return _with_keywords([member for names in namespaces.values() for member in names.values()])


def _with_keywords(members: list[Any]) -> set[Any]:
    """Return those of the members that are functions and take any keyword, also from under their decorators."""
    functions = set()
    for member in members:
        while inspect.isfunction(member):
            if _takes_any_keyword(member) and not _origin_of(member).startswith(_ONLY_HAND_ON):
                functions.add(member)
            member = getattr(member, "__wrapped__", None)
    return functions


def _takes_any_keyword(function: Callable[..., Any]) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(each.kind is each.VAR_KEYWORD or each.name == "kwargs" for each in parameters)


def _origin_of(function: Any) -> str:
    """Return the name of the module that defines a function. A decorator may have overwritten its `__module__`."""
    return str(function.__globals__.get("__name__"))


def _names_in(code: CodeType) -> Iterator[str]:
    """Yield a function's parameters, and the strings in it, as in `kwargs.get("gate")`."""
    yield from code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):
            yield constant
        elif isinstance(constant, tuple | frozenset):
            yield from (each for each in constant if isinstance(each, str))


def _uses(trial: RouteTrial, name: str, like: Tensor) -> bool:
    """Tell whether the plain call computes anything from a tensor under this keyword."""
    operations: set[str] = set()

    class Watched(Tensor):
        @classmethod
        def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            operations.add(function.__name__)
            return super().__torch_function__(function, types, args, kwargs)  # type: ignore[no-untyped-call]

    call = trial.call(ONE_ROW)
    watched = torch.ones(*call.shape, *like.shape[2:], dtype=like.dtype, device=like.device).as_subclass(Watched)
    trial.backbone.run_plain(replace(call, options={**call.options, name: watched}))
    return bool(operations - _NO_USE)

"""Checks of the arguments that users pass, and of those that a saved spec holds."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import wraps
from types import UnionType
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

from plait._core.errors import SpecError, show, suggest

Target = TypeVar("Target", bound=Callable[..., Any])


def suggests_options(target: Target) -> Target:
    """Decorate a function or a class, so that a misspelt keyword is answered with the nearest real one."""
    function = target.__init__ if isinstance(target, type) else target  # type: ignore[misc]
    known = frozenset(keywords_of(function))

    @wraps(function)
    def checked(*args: Any, **options: Any) -> Any:
        for name in options.keys() - known:
            raise SpecError(f"{target.__name__} has no option {name!r}. {suggest(name, sorted(known - {'self'}))}.")
        return function(*args, **options)

    if not isinstance(target, type):
        return cast(Target, checked)
    target.__init__ = checked  # type: ignore[misc]
    return cast(Target, target)


def keywords_of(function: Callable[..., Any]) -> list[str]:
    """List a function's parameters. For `**options: Unpack[SomeDict]`, list the keys of that dict."""
    names = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            names += typing.get_args(typing.get_type_hints(function)[parameter.name])[0].__annotations__
        else:
            names.append(parameter.name)
    return names


def require_one_of(argument: str, value: object, allowed: Collection[object]) -> None:
    if value not in tuple(allowed):
        raise SpecError(f"{argument} cannot be {show(value)}. {suggest(value, allowed)}.")


def require_count(argument: str, value: object, *, least: int = 1, optional: bool = False) -> None:
    if value is None and optional:
        return
    if not isinstance(value, int) or isinstance(value, bool) or value < least:
        raise SpecError(f"{argument} must be a whole number of at least {least}, not {show(value)}.")


def require_types(target: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
    """Raise TypeError unless the arguments have the types that `target`, a function or a dataclass, annotates."""
    hints = get_type_hints(target)
    for name, value in arguments.items():
        if name not in hints or not _conforms(value, hints[name]):
            raise TypeError(f"{name} cannot be {show(value)}")


def _conforms(value: Any, hint: Any) -> bool:
    origin, inner = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return any(_conforms(value, each) for each in inner)
    if origin is Literal:
        return value in inner
    if origin is Sequence:
        return isinstance(value, list | tuple) and all(_conforms(each, inner[0]) for each in value)
    if origin is Mapping:
        return isinstance(value, dict) and all(_conforms(each, inner[1]) for each in value.values())
    if hint is float:
        return isinstance(value, int | float)
    return hint in (Any, bool) or isinstance(value, hint)  # a bool option works with any value

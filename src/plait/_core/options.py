"""Answer a misspelt keyword argument with the nearest real one."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

from plait._core.errors import SpecError, suggest

Target = TypeVar("Target", bound=Callable[..., Any])


def suggests_options(target: Target) -> Target:
    """Decorates a function or a class."""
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
    """Its parameters, with the keys of `**options: Unpack[...]` in place of that one."""
    names = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            names += typing.get_args(typing.get_type_hints(function)[parameter.name])[0].__annotations__
        else:
            names.append(parameter.name)
    return names

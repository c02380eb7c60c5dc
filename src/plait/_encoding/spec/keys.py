"""A spec's two keys, and what tells two specs apart.

The fingerprint covers all of a spec, and goes into a loader's state. The tokens' key covers only what changes a store's
columns, so specs that agree in it can share them.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from plait._core.errors import show
from plait._core.hashing import fingerprint
from plait._encoding.fields.node import Field
from plait._encoding.spec import saving

Declaration = Mapping[str, Any]
"""The arguments of a `Spec`, and its `new_tokens`."""

_OF_THE_LAYOUT = ("padding_side",)  # among a tokenizer's traits
_BEFORE_PREPARING = ("find_classes",)  # what it finds is an option of its own, and where it finds none it has no effect
_NAMES = {"new_tokens": "for_inference(max_new_tokens)"}
_DEFAULT = object()


def fingerprint_of(declaration: Declaration, *, without: tuple[str, ...] = ()) -> str:
    """`without` names options that count as if they had their defaults."""
    return fingerprint(saving.as_json(declaration, _BEFORE_PREPARING + without))


def as_declared(declaration: Declaration) -> Any:
    return saving.plain_options(declaration, _BEFORE_PREPARING)


def as_stored(declaration: Declaration) -> Any:
    """The options that decide a store's columns. Only in inference does it matter which stream is the main one."""
    fields = {name: field._as_stored() for name, field in declaration["fields"].items()}
    main = None if declaration["new_tokens"] is None else declaration["main"]
    return saving.plain_options(
        {**declaration, "fields": fields, "main": main, "outputs": None}, _OF_THE_LAYOUT + _BEFORE_PREPARING
    )


def field_as_stored(field: Field) -> Any:
    return saving.plain_options(field._as_stored(), _OF_THE_LAYOUT)


def difference(one: Any, other: Any, path: tuple[str, ...] = ()) -> str | None:
    """The first in two specs' options, as in "passages.text.max_length is 144 in one and 256 in the other"."""
    name = ".".join(_NAMES.get(step, step) for step in path if step != "fields") or "the fields"
    if isinstance(one, list) and isinstance(other, list) and len(one) == len(other) and path[-1:] == ("takes",):
        one, other = ({str(number): take for number, take in enumerate(takes)} for takes in (one, other))
    if path[-1:] == ("fields",) and isinstance(one, dict) and isinstance(other, dict) and list(one) != list(other):
        return f"{name} are {show(list(one))} in one and {show(list(other))} in the other"
    if path[-1:] == ("tokenizer",) and one != other and one["digest"] != other["digest"]:
        return f"{name} is another in each"
    if isinstance(one, dict) and isinstance(other, dict):
        found = (difference(one.get(key, _DEFAULT), other.get(key, _DEFAULT), (*path, key)) for key in one | other)
        in_another_order = None if list(one) == list(other) else f"{name} has its entries in another order in each"
        return next(filter(None, found), in_another_order)
    if one == other:
        return None
    first, second = ("the default" if value is _DEFAULT else show(value) for value in (one, other))
    return f"{name} is {first} in one and {second} in the other"

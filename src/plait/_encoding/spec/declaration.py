"""The arguments that a spec was made with, and the ways to compare two specs by them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from plait._core.errors import show
from plait._core.hashing import fingerprint
from plait._encoding.fields.field import Field
from plait._encoding.fields.node import as_stored
from plait._encoding.spec import saving
from plait._input.adapters import Adapter

_LAYOUT_TRAITS = ("padding_side",)  # a tokenizer's traits that change no stored token
_BEFORE_PREPARING = ("find_classes",)  # what it finds is an option of its own, and where it finds none it has no effect
_SHOWN_AS = {"new_tokens": "for_inference(max_new_tokens)"}
_DEFAULT = object()


class Declaration(NamedTuple):
    """The arguments of `Spec`. Stores' keys depend on their order here.

    Attributes:
        new_tokens: The `max_new_tokens` of `for_inference`. None means that the spec is for training.
    """

    adapter: Adapter | None
    fields: Mapping[str, Field]
    keep: tuple[str, ...]
    main: str | None
    new_tokens: int | None
    outputs: Mapping[str, str] | None

    def fingerprint(self, *, without: tuple[str, ...] = ()) -> str:
        """Hash the whole spec, for a loader's state. `without` names options that count as left at their defaults."""
        description, _ = saving.describe(self._asdict(), (*_BEFORE_PREPARING, saving.MODULE, *without))
        return fingerprint(description)

    def all_options(self) -> Any:
        """Return every option as nested dicts, for `difference`."""
        return saving.plain_options(self._asdict(), _BEFORE_PREPARING)

    def stored_options(self) -> Any:
        """Return the options that decide a store's arrays. Specs that agree in these can share a store's tokens."""
        fields = {name: as_stored(field) for name, field in self.fields.items()}
        main = None if self.new_tokens is None else self.main  # only in inference does it change any tokens
        stored = self._replace(fields=fields, main=main, outputs=None)
        return saving.plain_options(stored._asdict(), _LAYOUT_TRAITS + _BEFORE_PREPARING)


def stored_options_of(field: Field) -> Any:
    """Return the options that decide one field's arrays."""
    return saving.plain_options(as_stored(field), _LAYOUT_TRAITS)


def difference(one: Any, other: Any, path: tuple[str, ...] = ()) -> str | None:
    """Name the first difference in two specs: "passages.text.max_length is 144 in one and 256 in the other"."""
    name = ".".join(_SHOWN_AS.get(step, step) for step in path if step != "fields") or "the fields"
    last = path[-1] if path else None
    if last == "takes" and isinstance(one, list) and isinstance(other, list) and len(one) == len(other):
        one, other = ({str(number): take for number, take in enumerate(takes)} for takes in (one, other))
    if not (isinstance(one, dict) and isinstance(other, dict)):
        first, second = ("the default" if value is _DEFAULT else show(value) for value in (one, other))
        return None if one == other else f"{name} is {first} in one and {second} in the other"

    if last == "fields" and list(one) != list(other):
        return f"{name} are {show(list(one))} in one and {show(list(other))} in the other"
    if last == "tokenizer" and one.get("digest") != other.get("digest"):
        return f"{name} is another in each"
    for key in one | other:
        if found := difference(one.get(key, _DEFAULT), other.get(key, _DEFAULT), (*path, key)):
            return found
    return None if list(one) == list(other) else f"{name} has its entries in another order in each"

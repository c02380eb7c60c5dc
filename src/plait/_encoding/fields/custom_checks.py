"""Checks of a user's field: of its class and its options, and of what its methods return."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields, is_dataclass, replace
from inspect import signature
from typing import Any, TypeGuard, cast

import numpy as np

from plait._core.errors import SpecError, show
from plait._core.ragged import Array, Ragged
from plait._encoding.fields.custom_arrays import ImageList, StoredValues
from plait._encoding.fields.field import BuiltInField, Field
from plait._encoding.fields.streams.stream import LAYOUT_OPTIONS
from plait._encoding.text.slot import Slot
from plait._input.images import StoredImage

_NUMBER_KINDS = "biuf"
_BEYOND_IDS = (*LAYOUT_OPTIONS, "layout", "masking", "offsets", "shift", "supervise")


def is_custom(value: object) -> TypeGuard[Field]:
    return isinstance(value, Field) and not isinstance(value, BuiltInField)


def is_users_own(value: object) -> TypeGuard[Field]:
    """Say whether a field's code is the user's. `Array` is run as such a field is, but saved and keyed by its name."""
    return is_custom(value) and not type(value).__module__.startswith("plait.")


def check_field_class(field: Field) -> None:
    """Refuse a field that cannot be saved as its options and made again from them: its cache could go stale."""
    kind = type(field)
    if not is_dataclass(kind) or options_of(field).keys() != signature(kind).parameters.keys():
        raise SpecError(
            f"{kind.__name__} must be a dataclass with no __init__ of its own, so that plait can save its options. "
            "Decorate it with @dataclass(frozen=True)."
        )
    for method in ("reads", "lay_out"):
        if getattr(kind, method) is getattr(Field, method):
            raise SpecError(f"{kind.__name__} needs a method {method}(). plait.Field's docstring shows one.")
    for name, value in options_of(field).items():
        if not _is_plain(value):
            raise SpecError(
                f"The option {name} of {kind.__name__} is saved with the spec, so it must be a Python number, a text, "
                f"a list of those, a dict of those with texts as keys, or one of plait's declarations, not "
                f"{show(value)}. For a tokenizer, hold a plait.Text and name it in reads(). For another object, hold "
                "its name, and load it in a functools.cached_property."
            )
    if options_of(replace(field)) != options_of(field):
        raise SpecError(
            f"{kind.__name__}.__post_init__() changes an option each time it runs, so a saved spec would come back "
            "as another. Work that value out in a property instead."
        )


def check_held_stream(stream: Field, name: str, holder: str) -> None:
    """Refuse the options of a stream that would have no effect, since the field that reads it gets only its ids."""
    defaults = {option.name: option.default for option in fields(cast(Any, stream))}
    chosen = [option for option in _BEYOND_IDS if option in defaults and getattr(stream, option) != defaults[option]]
    chosen += ["aligned"] if getattr(stream, "aligned", None) else []
    slots = getattr(stream, "slots", {}).values()
    chosen += [option for option in ("choices", "chunks") if any(getattr(slot, option) for slot in slots)]
    if any(slot.cut == "random" for slot in slots):
        raise SpecError(
            f"{holder!r} is given the ids of {name!r} once, so cut='random' cannot work. Crop in lay_out()."
        )
    if (tokenizer := getattr(stream, "tokenizer", None)) and tokenizer.traits.processor:
        raise SpecError(f"{holder!r} is given only the ids of {name!r}, and not its images. Pass processor.tokenizer.")
    if chosen:
        raise SpecError(
            f"{holder!r} is given only the ids of {name!r} and lays them out itself, so {chosen[0]}= would have no "
            "effect there. Leave it out."
        )


def options_of(field: Any) -> dict[str, Any]:
    return {option.name: getattr(field, option.name) for option in fields(field) if option.init}


def _is_plain(value: Any) -> bool:
    """Say whether a saved spec gives the value back as it is."""
    if type(value) in (list, tuple):
        return all(map(_is_plain, value))
    if type(value) is dict:
        return all(type(key) is str and _is_plain(inner) for key, inner in value.items())
    if is_custom(value):
        check_field_class(value)
    return value is None or type(value) in (bool, int, float, str) or isinstance(value, Field | Slot)


def checked_rows(returned: Any, count: int, method: str, *, has_images: bool) -> dict[str, StoredValues]:
    """Convert what `encode` returned into arrays and `Ragged`s with a row for each of `count` records."""
    if not isinstance(returned, Mapping) or not all(isinstance(name, str) and name.isidentifier() for name in returned):
        raise SpecError(f"{method} must return a dict whose keys are plain names, such as 'ids', not {show(returned)}.")
    stored: dict[str, StoredValues] = {}
    for name, values in returned.items():
        if has_images and _are_images(values) and len(values) == count:
            stored[name] = ImageList(values)
            continue
        rows = stored[name] = _as_rows(values)
        numbers = rows.values if isinstance(rows, Ragged) else rows
        if numbers.dtype.kind not in _NUMBER_KINDS:
            raise SpecError(
                f"{method} must return numbers for {name!r}, not {show(values)}. To store a text, return "
                "np.frombuffer(text.encode(), np.uint8)."
            )
        if not numbers.ndim or len(rows) != count:
            raise SpecError(f"{method} must return one {name!r} for each of {count} records, not {show(values)}.")
    return stored


def _are_images(values: Any) -> bool:
    return isinstance(values, list | tuple) and all(isinstance(each, StoredImage | None) for each in values)


def _as_rows(values: Any) -> Array | Ragged:
    """A list of arrays stays ragged even if these have one length, since the next records' may not."""
    if isinstance(values, Ragged):
        return values
    if isinstance(values, list | tuple) and any(np.ndim(row) for row in values):
        return Ragged.of(values)
    return np.asarray(values)


def checked_lengths(returned: Any, count: int, method: str) -> dict[str, Array]:
    if not isinstance(returned, Mapping) or not all(isinstance(name, str) and name.isidentifier() for name in returned):
        raise SpecError(f"{method} must return a dict such as {{'input_ids': lengths}}, not {show(returned)}.")
    lengths = {}
    for name, values in returned.items():
        array = np.asarray(values)
        if array.dtype.kind not in "iu" or array.shape not in ((), (count,)) or (array < 0).any():
            raise SpecError(f"{method} must return a whole number for each record in {name!r}, not {show(values)}.")
        lengths[name] = np.broadcast_to(array, count).astype(np.int32)
    return lengths


def checked_entries(returned: Any, method: str) -> Any:
    """Convert what `lay_out` returned into arrays that torch can take over, in plain dicts."""
    if isinstance(returned, Mapping):
        return {key: checked_entries(value, method) for key, value in returned.items()}
    if type(returned) in (bool, int, float):
        return returned
    if not hasattr(returned, "__array__") or np.asarray(returned).dtype.kind not in _NUMBER_KINDS:
        raise SpecError(
            f"{method} must return a NumPy array of numbers, or a dict of them, not {show(returned)}. "
            "plait.Ragged.of(rows).pad(fill) makes one of rows of unlike lengths."
        )
    return np.require(np.asarray(returned), requirements=["C", "W"])

"""What Arrow's types say of the values that come from Parquet and from `datasets`.

Arrow gives every object all the keys of its column, with nulls for those that it lacked. And it may hold a value as
JSON text. `map` sees the values as Arrow gives them, so they carry their types until both are undone after it.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

from plait._input.limits import MAX_NESTING

Typing: TypeAlias = Callable[[Any], Any]


class _Struct(dict[str, Any]):
    """An object whose nulls are Arrow's."""


class _JsonText(str):
    """The text of an `arrow.json` value."""

    __slots__ = ()


def typings(schema: Any, *, structs: bool, json_text: bool) -> dict[str, Typing]:
    """For each column that needs it, a function that gives its Python values their types."""
    return {field.name: typing for field in schema if (typing := _typing(field, structs, json_text))}


def typed(record: dict[str, Any], columns: Mapping[str, Typing]) -> dict[str, Any]:
    for name, typing in columns.items():
        if record.get(name) is not None:
            record[name] = typing(record[name])
    return record


def restored(record: Mapping[str, Any], as_text: Collection[str]) -> dict[str, Any]:
    """The nested columns without Arrow's nulls, and with JSON text parsed: of those read `as_text`, only a string."""
    found = {}
    for name, value in record.items():
        if isinstance(value, _JsonText) and name in as_text and not value.startswith('"'):
            continue
        if isinstance(value, list | dict | _JsonText):
            found[name] = _restored(value)
    return found


def filled(column: Any) -> list[str | bool | None]:
    """Each text, which may turn out to be a copy of another, and True for any other value. None for an empty one."""
    import pyarrow as pa
    import pyarrow.compute as pc

    kind = column.type
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        there = pc.greater(pc.list_value_length(column), 0)
    elif pa.types.is_string(kind) or pa.types.is_large_string(kind):
        there = column
    else:
        there = pc.invert(pc.is_null(column, nan_is_null=pa.types.is_floating(kind)))
    return [value or None for value in there.to_pylist()]


def _typing(field: Any, structs: bool, json_text: bool) -> Typing | None:
    import pyarrow as pa

    kind = field.type
    # An older pyarrow does not know the extension, and leaves its name in the field's metadata.
    extension = getattr(kind, "extension_name", None) or (field.metadata or {}).get(b"ARROW:extension:name")
    if extension in ("arrow.json", b"arrow.json"):
        return _JsonText if json_text else None
    if pa.types.is_struct(kind):
        inner, make = typings(kind, structs=structs, json_text=json_text), _Struct if structs else dict
        if not (structs or inner):
            return None
        return lambda value: typed(make(value), inner) if isinstance(value, dict) else value  # or else a decoded image
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    if is_list and (item := _typing(kind.value_field, structs, json_text)):
        return lambda values: [None if value is None else item(value) for value in values]
    return None


def _restored(value: Any) -> Any:
    if isinstance(value, _JsonText):
        try:
            value = json.loads(value)
        except ValueError:
            return value
        except RecursionError:  # no parser reads it, so it gives way to a value that the limit on nesting refuses
            value = json.loads("[" * MAX_NESTING + "]" * MAX_NESTING)
        return value
    if isinstance(value, list):
        return [_restored(inner) for inner in value]
    if not isinstance(value, dict):
        return value
    kept = {key: inner for key, inner in value.items() if inner is not None or not isinstance(value, _Struct)}
    return {key: _restored(inner) for key, inner in kept.items()}

"""Values that come from Arrow, through Parquet or `datasets`, as the user wrote them.

Arrow gives every object all the keys of its column, with nulls for the keys that it lacked, and it may hold a value as
JSON text. `map` sees the values as Arrow gives them. So they are first `marked` with their types, and `restored` later.

A ClassLabel column holds numbers, whose meaning differs between copies of a data set. So records gain the names.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

from plait._input.limits import MAX_NESTING
from plait._input.reading.source import ReadRequest

TypeMarker: TypeAlias = Callable[[Any], Any]
"""A function that wraps a value's objects in `_Struct` and its JSON texts in `_JsonText`."""

LabelNames: TypeAlias = dict[str, dict[int, str]]
"""For each ClassLabel column, the name of each number."""


class _Name(str):
    """A label's name that plait added. It remembers the label's `number`."""

    number: int


class _Names(list[str | None]):
    """The same for a list of labels."""

    numbers: list[Any]


class _Struct(dict[str, Any]):
    """An object whose nulls were added by Arrow."""


class _JsonText(str):
    """The text of an `arrow.json` value."""

    __slots__ = ()


def type_markers(schema: Any, *, structs: bool, json_text: bool) -> dict[str, TypeMarker]:
    """Return a marker for each column that holds objects (with `structs`) or JSON text (with `json_text`)."""
    return {field.name: marker for field in schema if (marker := _type_marker(field, structs, json_text))}


def marked(record: dict[str, Any], columns: Mapping[str, TypeMarker]) -> dict[str, Any]:
    """Mark the record's values in place, and return the record."""
    for name, marker in columns.items():
        if record.get(name) is not None:
            record[name] = marker(record[name])
    return record


def restored(record: Mapping[str, Any], as_text: Collection[str]) -> dict[str, Any]:
    """Return the record's nested columns, without the nulls that Arrow added and with JSON text parsed.

    In the columns that are read `as_text`, JSON text is parsed only if it is a string.
    """
    found = {}
    for name, value in record.items():
        if isinstance(value, _JsonText) and name in as_text and not value.startswith('"'):
            continue
        if isinstance(value, list | dict | _JsonText):
            found[name] = _restored(value)
    return found


def filled_cells(column: Any) -> list[str | bool | None]:
    """Return None for each empty cell of an Arrow column, and True for the others.

    A text is returned itself, since an adapter may find that it only repeats another column.
    """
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


def _type_marker(field: Any, structs: bool, json_text: bool) -> TypeMarker | None:
    import pyarrow as pa

    kind = field.type
    # An older pyarrow does not know the extension, and leaves its name in the field's metadata.
    extension = getattr(kind, "extension_name", None) or (field.metadata or {}).get(b"ARROW:extension:name")
    if extension in ("arrow.json", b"arrow.json"):
        return _JsonText if json_text else None
    if pa.types.is_struct(kind):
        inner = type_markers(kind, structs=structs, json_text=json_text)
        make = _Struct if structs else dict
        if not (structs or inner):
            return None
        # `datasets` may have decoded the object, as it does an image.
        return lambda value: marked(make(value), inner) if isinstance(value, dict) else value
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    if is_list and (item := _type_marker(kind.value_field, structs, json_text)):
        return lambda values: [None if value is None else item(value) for value in values]
    return None


def _restored(value: Any) -> Any:
    if isinstance(value, _JsonText):
        try:
            value = json.loads(value)
        except ValueError:
            return value
        except RecursionError:  # too deep to parse, so put a value here that the limit on nesting will refuse
            value = json.loads("[" * MAX_NESTING + "]" * MAX_NESTING)
        return value
    if isinstance(value, list):
        return [_restored(inner) for inner in value]
    if not isinstance(value, dict):
        return value
    kept = {key: inner for key, inner in value.items() if inner is not None or not isinstance(value, _Struct)}
    return {key: _restored(inner) for key, inner in kept.items()}


def label_names(features: Mapping[str, Any], request: ReadRequest) -> LabelNames:
    """Return the names of the wanted ClassLabels among `features`, unless a column `<column>_name` exists."""
    return {
        column: {number: _name(name, number) for number, name in enumerate(names)}
        for column, feature in features.items()
        if (names := _names_in(feature))
        and f"{column}_name" not in features
        and (request.wants(column) or request.wants(f"{column}_name"))
    }


def with_label_names(record: dict[str, Any], labels: LabelNames) -> dict[str, Any]:
    """Add each label's name to the record, in place. An unlabelled record, whose label is -1, gains nothing.

    {"label": 0} gains "label_name": "entailment", and {"tags": [1, -1]} gains "tags_name": ["B-PER", None].
    """
    for column, names in labels.items():
        label = record.get(column)
        if isinstance(label, list):
            record[f"{column}_name"] = own = _Names(map(names.get, label))
            own.numbers = list(label)
        elif isinstance(label, int) and label in names:
            record[f"{column}_name"] = names[label]
    return record


def has_added_names(record: Mapping[str, Any], column: str) -> bool:
    """Tell whether `<column>_name` comes from `with_label_names`, and is no column of the user's."""
    return isinstance(record.get(f"{column}_name"), _Name | _Names)


def without_outdated_names(record: dict[str, Any]) -> dict[str, Any]:
    """Remove each added name whose label `map` has changed, or it would overrule the new label."""
    for key, name in list(record.items()):
        if isinstance(name, _Name | _Names) and (column := str(key).removesuffix("_name")) != key and column in record:
            label = record[column].tolist() if hasattr(record[column], "tolist") else record[column]
            if label != (name.number if isinstance(name, _Name) else name.numbers):
                del record[key]
    return record


def class_lists(features: Mapping[str, Any]) -> list[list[str]]:
    """Return the names of each ClassLabel column, in the order of their numbers."""
    return list(filter(None, map(_names_in, features.values())))


def _name(text: str, number: int) -> _Name:
    name = _Name(text)
    name.number = number
    return name


def _names_in(feature: Any) -> list[str] | None:
    """Return the class names of a ClassLabel, or of a list of them, and None for any other feature.

    `datasets` has written such a list as [feature], Sequence, List and LargeList.
    """
    if isinstance(feature, list) and feature:
        feature = feature[0]
    elif isinstance(feature, dict) and feature.get("_type") in ("Sequence", "List", "LargeList"):
        feature = feature.get("feature")
    return feature.get("names") if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" else None

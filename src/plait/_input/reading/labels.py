"""The names behind a Hugging Face ClassLabel column, whose numbers mean different things in different copies."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

from plait._input.reading.source import Request

LabelNames: TypeAlias = dict[str, dict[int, str]]


class _Name(str):
    number: int


class _Names(list[str | None]):
    numbers: list[Any]


def label_names(features: Mapping[str, Any], request: Request) -> LabelNames:
    """From features in their JSON form. A real column called `<column>_name` is left as it is."""
    return {
        column: {number: _name(name, number) for number, name in enumerate(names)}
        for column, feature in features.items()
        if (names := _names_in(feature))
        and f"{column}_name" not in features
        and (request.wants(column) or request.wants(f"{column}_name"))
    }


def with_label_names(record: dict[str, Any], labels: LabelNames) -> dict[str, Any]:
    """{"label": 0} gains "label_name": "entailment", and {"tags": [1, -1]} gains "tags_name": ["B-PER", None].

    An unlabelled record, whose label is -1, gains nothing.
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
    """Whether `<column>_name` comes from `with_label_names`, and is no column of the user's."""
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
    """The names of each ClassLabel column, in the order of their numbers."""
    return list(filter(None, map(_names_in, features.values())))


def _name(text: str, number: int) -> _Name:
    name = _Name(text)
    name.number = number
    return name


def _names_in(feature: Any) -> list[str] | None:
    """Of a ClassLabel or a list of them. `datasets` has written a list as [feature], Sequence, List and LargeList."""
    if isinstance(feature, list) and feature:
        feature = feature[0]
    elif isinstance(feature, dict) and feature.get("_type") in ("Sequence", "List", "LargeList"):
        feature = feature.get("feature")
    return feature.get("names") if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" else None

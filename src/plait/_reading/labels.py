"""The names behind a Hugging Face ClassLabel column, whose numbers mean different things in different copies."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

from plait._reading.source import Request

LabelNames: TypeAlias = dict[str, dict[int, str]]


def label_names(features: Mapping[str, Any], request: Request) -> LabelNames:
    """From features in their JSON form. A real column called `<column>_name` is left as it is."""
    return {
        column: dict(enumerate(feature.get("names") or ()))
        for column, feature in features.items()
        if isinstance(feature, dict)
        and feature.get("_type") == "ClassLabel"
        and f"{column}_name" not in features
        and (request.wants(column) or request.wants(f"{column}_name"))
    }


def with_label_names(record: dict[str, Any], labels: LabelNames) -> dict[str, Any]:
    """{"label": 0} gains "label_name": "entailment". An unlabelled record, whose label is -1, gains nothing."""
    for column, names in labels.items():
        label = record.get(column)
        if isinstance(label, int) and label in names:
            record[f"{column}_name"] = names[label]
    return record

"""The classes that a spec leaves to be found in the data."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from plait._fields.classes import LabelsSeen
from plait._fields.node import Field
from plait._spec.compiled import Compiled
from plait._spec.encoders import rows_of

Found = Mapping[str, Sequence[Any]]
"""By a field's name: its classes, and whether a record has several. It survives JSON."""


def find_classes(fields: Mapping[str, Field], compiled: Compiled, chunks: Iterable[Sequence[Any]]) -> Found:
    """For the fields whose labels are not plain numbers, which the first chunk of records decides."""
    nodes = [node for node in compiled.nodes if node.finds_classes]
    surveys, given = (
        {node.name: LabelsSeen() for node in nodes},
        {name: _own_classes(each) for name, each in fields.items()},
    )
    for number, records in enumerate(chunks if nodes else ()):
        rows = rows_of(records, compiled.adapter and compiled.adapter.function(inference=compiled.inference))
        for node in nodes:
            node.survey(rows, surveys[node.name])
        if number == 0:
            nodes = [
                node
                for node in nodes
                if (surveys[node.name].has_lists if given[node.name] else surveys[node.name].has_only_names)
            ]
        if all(given[node.name] for node in nodes):
            break
    return {
        node.name: (given[node.name] or sorted(surveys[node.name].names), surveys[node.name].has_lists)
        for node in nodes
    }


def classes_held(fields: Mapping[str, Field]) -> Found:
    """What `find_classes` gave for the data of a spec that has these fields."""
    held = {name: field for name, field in fields.items() if _own_classes(field)}
    return {name: (_own_classes(field), getattr(field, "multi_label", False)) for name, field in held.items()}


def settled(fields: Mapping[str, Field], compiled: Compiled, found: Found) -> dict[str, Field]:
    seeking = {node.name for node in compiled.nodes if node.finds_classes} & found.keys()
    return {
        name: field._with_classes(_own_classes(field) or found[name][0], found[name][1]) if name in seeking else field
        for name, field in fields.items()
    }


def _own_classes(field: Field) -> Any:
    return getattr(field, "classes", None)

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
    seen = {node.name: LabelsSeen() for node in nodes}
    given = {name: _own_classes(each) for name, each in fields.items()}

    def is_open(name: str) -> bool:
        return seen[name].has_lists if given[name] else seen[name].has_only_names

    for number, records in enumerate(chunks if nodes else ()):
        rows = rows_of(records, compiled.adapter and compiled.adapter.function(inference=compiled.inference))
        for node in nodes:
            node.survey(rows, seen[node.name])
        if number == 0:
            nodes = [node for node in nodes if is_open(node.name)]
        if all(given[node.name] for node in nodes):
            break
    names = [node.name for node in nodes]
    return {name: (given[name] or seen[name].classes(name), seen[name].has_lists) for name in names}


def classes_held(fields: Mapping[str, Field]) -> Found:
    """What `find_classes` gave for the data of a spec that has these fields."""
    held = {name: field for name, field in fields.items() if _own_classes(field)}
    return {name: (_own_classes(field), getattr(field, "multi_label", False)) for name, field in held.items()}


def settled(fields: Mapping[str, Field], compiled: Compiled, found: Found) -> dict[str, Field]:
    """A field for which none were found seeks no further, or another split could number its own."""
    done = dict(fields)
    for name in (node.name for node in compiled.nodes if node.finds_classes):
        if name in found:
            classes, several = found[name]
            done[name] = fields[name]._with_classes(_own_classes(fields[name]) or classes, several)
        elif not compiled.inference:
            done[name] = fields[name]._with_classes(_own_classes(fields[name]), False)
    return done


def _own_classes(field: Field) -> Any:
    return getattr(field, "classes", None)

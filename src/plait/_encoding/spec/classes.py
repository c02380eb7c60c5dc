"""The classes that a spec leaves to be found in the data."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from plait._core.errors import SpecError, show
from plait._encoding.fields.classes import class_name
from plait._encoding.fields.node import Field, Node
from plait._encoding.fields.survey import LabelCounts
from plait._encoding.spec.compiled import CompiledSpec
from plait._encoding.spec.encoders import rows_of

Found = Mapping[str, Sequence[Any]]
"""By a field's name: its classes, and whether a record has several. It survives JSON."""


def find_classes(
    fields: Mapping[str, Field],
    compiled: CompiledSpec,
    chunks: Iterable[Sequence[Any]],
    class_lists: Callable[[], Iterable[Sequence[str]]] = list,
) -> Found:
    """For the fields whose labels are not plain numbers, which the first chunk of records decides.

    `class_lists` gives those of the source's ClassLabel columns.
    """
    nodes = [node for node in compiled.nodes if node.finds_classes]
    surveys = {node.name: LabelCounts() for node in nodes}
    given = {name: _own_classes(each) for name, each in fields.items()}

    def is_open(node: Node) -> bool:
        survey = surveys[node.name]
        if given[node.name]:
            return survey.has_lists
        return survey.has_only_names or survey.has_only_named_numbers

    def classes_of(node: Node) -> Sequence[Any]:
        survey = surveys[node.name]
        if given[node.name]:
            return list(given[node.name]) if survey.has_lists else []
        if survey.named:
            return survey.listed_classes(node.name, class_lists()) if survey.has_only_named_numbers else []
        return survey.sorted_classes(node.name) if node.may_be_classes(survey) else []

    for number, records in enumerate(chunks if nodes else ()):
        rows = rows_of(records, compiled.adapter and compiled.adapter.function(inference=compiled.inference))
        for node in nodes:
            node.survey(rows, surveys[node.name])
        if number == 0:
            nodes = list(filter(is_open, nodes))
        if all(given[node.name] for node in nodes):
            break
    return {node.name: [classes, surveys[node.name].has_lists] for node in nodes if (classes := classes_of(node))}


def as_before(found: Found, before: Found) -> Found:
    """Refuse other classes than a spec found `before`. The same ones in another order get their earlier numbers."""
    for name in found.keys() & before.keys():
        if set(map(class_name, found[name][0])) != set(map(class_name, before[name][0])):
            raise SpecError(
                f"This spec found the classes {show(before[name][0])} for {name!r} in other data, and this data has "
                f"{show(found[name][0])}, which would get other numbers. For another split of the same task, use the "
                "first dataset's own spec, data.spec, or list all classes in classes=. For another task, make a new "
                "spec."
            )
    return {name: before.get(name, own) for name, own in found.items()}


def classes_held(fields: Mapping[str, Field]) -> Found:
    """What `find_classes` gave for the data of a spec that has these fields."""
    held = {name: field for name, field in fields.items() if _own_classes(field)}
    return {name: (_own_classes(field), getattr(field, "multi_label", False)) for name, field in held.items()}


def settled(fields: Mapping[str, Field], compiled: CompiledSpec, found: Found) -> dict[str, Field]:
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

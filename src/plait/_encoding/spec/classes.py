"""The classes that a spec leaves to be found in the data."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from plait._core.errors import SpecError, show
from plait._encoding.fields.field import Field
from plait._encoding.fields.labels.classes import ClassNode, LabelCounts, class_name
from plait._encoding.fields.labels.tags import Tags
from plait._encoding.fields.labels.value import Value
from plait._encoding.spec.compiled import CompiledSpec
from plait._encoding.spec.encoders import adapted_items

FoundClasses = Mapping[str, Sequence[Any]]
"""By a field's name: its classes, and whether a record has several. It survives JSON."""


def find_classes(
    compiled: CompiledSpec,
    chunks: Iterable[Sequence[Any]],
    class_lists: Callable[[], Iterable[Sequence[str]]] = list,
) -> FoundClasses:
    """Find the classes of the fields whose labels are not plain numbers. The first chunk decides which those are.

    `class_lists` gives the classes of the source's ClassLabel columns.
    """
    nodes = _seekers(compiled)
    if not nodes:
        return {}
    label_counts = {node.name: LabelCounts() for node in nodes}
    given = {name: _own_classes(each) for name, each in compiled.declaration.fields.items()}

    def is_open(node: ClassNode) -> bool:
        counts = label_counts[node.name]
        if given[node.name]:
            return counts.has_lists
        return counts.has_only_names or counts.has_only_named_numbers

    def classes_of(node: ClassNode) -> Sequence[Any]:
        counts = label_counts[node.name]
        if given[node.name]:
            return list(given[node.name]) if counts.has_lists else []
        if counts.named:
            return counts.listed_classes(node.name, class_lists()) if counts.has_only_named_numbers else []
        return counts.sorted_classes(node.name) if node.may_be_classes(counts) else []

    for number, records in enumerate(chunks):
        items = adapted_items(compiled, records)
        for node in nodes:
            node.count_labels(items, label_counts[node.name])
        if number == 0:
            nodes = list(filter(is_open, nodes))
        if all(given[node.name] for node in nodes):
            break
    return {node.name: [classes, label_counts[node.name].has_lists] for node in nodes if (classes := classes_of(node))}


def as_before(found: FoundClasses, before: FoundClasses) -> FoundClasses:
    """Refuse other classes than a spec found `before`. The same classes in another order get their earlier numbers."""
    for name in found.keys() & before.keys():
        if set(map(class_name, found[name][0])) != set(map(class_name, before[name][0])):
            raise SpecError(
                f"This spec found the classes {show(before[name][0])} for {name!r} in other data, and this data has "
                f"{show(found[name][0])}, which would get other numbers. For another split of the same task, use the "
                "first dataset's own spec, data.spec, or list all classes in classes=. For another task, make a new "
                "spec."
            )
    return {name: before.get(name, own) for name, own in found.items()}


def classes_held(fields: Mapping[str, Field]) -> FoundClasses:
    """Return the classes that these fields hold, in the form that `find_classes` gives."""
    held = {name: field for name, field in fields.items() if _own_classes(field)}
    return {name: (_own_classes(field), getattr(field, "multi_label", False)) for name, field in held.items()}


def with_classes(compiled: CompiledSpec, found: FoundClasses) -> CompiledSpec:
    """Give the fields the classes that were found. One that got none seeks no more, or each split could find others."""
    if not _seekers(compiled):
        return compiled
    fields = dict(compiled.declaration.fields)
    for node in _seekers(compiled):
        given = _own_classes(fields[node.name])
        if node.name in found:
            classes, multi_label = found[node.name]
            fields[node.name] = node.field_with(given or classes, multi_label)
        elif not compiled.inference:
            fields[node.name] = node.field_with(given, False)
    return CompiledSpec(compiled.declaration._replace(fields=fields))


def with_found_classes(compiled: CompiledSpec) -> CompiledSpec:
    """Give the fields the classes that an earlier `prepare` found for this spec, if there was one."""
    return with_classes(compiled, compiled.found_classes) if compiled.found_classes else compiled


def _seekers(compiled: CompiledSpec) -> list[ClassNode]:
    return [node for node in compiled.nodes if isinstance(node, ClassNode) and node.finds_classes]


def _own_classes(field: Field) -> Any:
    return field.classes if isinstance(field, Value | Tags) else None

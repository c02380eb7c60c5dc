"""From what a user gives `with_values` to a value for each record, or for each of a group's candidates."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from plait._core.errors import Error, show, suggest
from plait._core.ragged import Array, offsets_of
from plait._data.dataset.members import by_sizes, candidate_counts, check_covered
from plait._data.dataset.provenance import CandidateIdentity, collected_of, refuse_per_token, require_same_records
from plait._data.dataset.record_set import RecordSet
from plait._encoding.fields.groups.group import GroupNode
from plait._encoding.fields.labels.value import ValueNode
from plait._encoding.spec.added import Added, AddedName, AddedValues


def read_added(records: RecordSet, given: Mapping[str, Any], group: str | None) -> Added:
    groups = {node.name: node for node in records.compiled.groups}
    if group is not None and group not in groups:
        raise Error(f"The spec has no group {show(group)}. {suggest(group, groups) if groups else 'Leave it out'}.")
    added = {}
    for name, values in given.items():
        if (collected := collected_of(values)) and collected.labels:
            raise Error(f"{name!r} was collected for each label. Pass per='label' here too.")
        if isinstance(values, str | tuple | Mapping) or _length(values) != records.count:
            found = f"{_length(values):,}" if isinstance(values, list) or hasattr(values, "ndim") else show(values)
            raise Error(
                f"{name!r} must have an entry for each of the {records.count:,} records, skipped ones included, as "
                f"collect gives. It has {found}."
            )
        require_same_records(records, name, values, "list(outputs)")
        refuse_per_token(name, values)
        read = (
            _of_records(records, name, values) if group is None else _of_members(records, groups[group], name, values)
        )
        added[AddedName(group, name)] = read
    return added


def _length(values: Any) -> int:
    return len(values) if hasattr(values, "__len__") and getattr(values, "ndim", None) != 0 else 0


def check_added(records: RecordSet) -> None:
    """Refuse a name that is neither free nor a `Value`'s, and values that some batch would lack."""
    compiled = records.compiled
    top_level: set[str] = set()
    for (group, name), added in records.added.items():
        nodes = compiled.nodes if group is None else compiled.group(group).nodes
        if compiled.outputs is not None:  # such a batch has no groups, so all values stand at its top
            taken, top_level = {*compiled.outputs, *top_level}, top_level | {name}
        else:
            taken = set(compiled.entries if group is None else compiled.group(group).member_entries)
            taken -= {node.name for node in nodes if isinstance(node, ValueNode)}
        if name in taken:
            raise Error(f"The batch holds {name!r} already, and only a Value can be replaced. Choose another name.")
        if group is not None:
            _check_order(compiled.group(group), name)
            check_covered(records, compiled.group(group), name, added.present, added.offsets)


def _check_order(group: GroupNode, name: str) -> None:
    replaced = (node.field.column for node in group.nodes if isinstance(node, ValueNode) and node.name == name)
    if set(replaced) & {picker.sort_column for picker in group.pickers}:
        raise Error(
            f"The members of {group.name!r} were sorted by {name!r} when they were prepared, and would not be in the "
            "order of the new values. Give those another name, or put them in the records and prepare again."
        )


def _of_records(records: RecordSet, name: str, given: Any) -> AddedValues:
    if hasattr(given, "ndim"):
        values = as_array(name, given)[records.usable]
    else:
        values = _joined(name, [entry[None] for entry in _entries(records, name, given)])
    return _placed(name, values, records.usable, np.arange(records.count + 1))


def _of_members(records: RecordSet, group: GroupNode, name: str, given: Any) -> AddedValues:
    entries = _entries(records, name, given)
    if any(not entry.ndim for entry in entries):
        raise Error(f"{name!r} must have a list for each record, with a value for each member of {group.name!r}.")
    if hasattr(given, "ndim"):
        entries = list(map(_without_fill, entries))
    counts, sizes = candidate_counts(records, group), np.array(list(map(len, entries)))
    collected = collected_of(given)
    if collected is None or collected.candidates is None or collected.drawn is None:
        drawn = by_sizes(records, group, name, sizes)
    elif not collected.candidates.match(own := CandidateIdentity.of(records, group)):
        raise Error(
            f"{name!r} was collected from other members than those of {group.name!r}: from the lists "
            f"{show(collected.candidates.lists)}, where these come from {show(own.lists)}, or from lists of other "
            "sizes. Collect it from these, or pass list(outputs) if you know that they line up."
        )
    elif not np.array_equal((drawn := collected.drawn).lengths, sizes):
        raise Error(f"{name!r} has changed in length since it was collected. Keep a value for each member.")
    offsets = offsets_of(counts)
    return _placed(name, _joined(name, entries), offsets[records.usable].repeat(sizes) + drawn.values, offsets)


def _entries(records: RecordSet, name: str, given: Any) -> list[Array]:
    """Return the entries of the usable records, as arrays."""
    given = as_array(name, given) if hasattr(given, "ndim") else list(given)
    if missing := [number for number in records.usable.tolist() if given[number] is None]:
        raise Error(f"{name!r} has None for record {missing[0]}, which was not skipped. Give it a value.")
    return [as_array(name, given[number]) for number in records.usable.tolist()]


def as_array(name: str, values: Any) -> Array:
    """Convert values. Arrays and tensors keep their type, but for bfloat16. Python's floats become float32."""
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        return (values.float() if str(values.dtype) == "torch.bfloat16" else values).numpy()
    try:
        array = np.asarray(values)
    except ValueError:
        array = np.array(None)
    if array.dtype.kind not in "biuf" or isinstance(values, tuple):
        raise Error(f"{name!r} must hold numbers, or vectors of one size, not {show(values)}. Add each under a name.")
    if array.dtype != np.float64 or hasattr(values, "dtype"):
        return array
    if (np.isfinite(array) & (abs(array) > np.finfo(np.float32).max)).any():
        raise Error(f"{name!r} holds {show(values)}, which is too large for float32. Pass an array of float64.")
    return array.astype(np.float32)


def _without_fill(row: Array) -> Array:
    """Remove the NaN, or the -100, with which `Outputs.stack` ends a short row."""
    is_fill = np.isnan(row) if row.dtype.kind == "f" else row.astype(np.int64) == -100
    filled = np.flatnonzero(~is_fill.all(axis=tuple(range(1, row.ndim))))
    return row[: filled[-1] + 1 if len(filled) else 0]


def _joined(name: str, entries: Sequence[Array]) -> Array:
    entries = [entry for entry in entries if len(entry)] or entries[:1]
    if len(shapes := {entry.shape[1:] for entry in entries}) > 1:
        raise Error(
            f"{name!r} must hold values of one shape, not {show(sorted(shapes))}. Reduce or pad them, or pass "
            "per='label' if they are for each label."
        )
    floats = [entry.dtype for entry in entries if entry.dtype.kind == "f"]
    return np.concatenate(entries, dtype=np.result_type(*set(floats)) if floats else None)  # 1 beside 0.5 is no float64


def _placed(name: str, values: Array, rows: Array, offsets: Array) -> AddedValues:
    is_nan = (values != values).any(axis=tuple(range(1, values.ndim)))
    if is_nan.any():
        record = offsets.searchsorted(rows[is_nan.argmax()], "right") - 1
        raise Error(f"{name!r} is NaN for record {record}. Give it a number, or leave the record out with select().")
    added = AddedValues(np.zeros((offsets[-1], *values.shape[1:]), values.dtype), np.zeros(offsets[-1], bool), offsets)
    added.values[rows], added.present[rows] = values, True
    return added

"""Records that have the same value under some name, which a split or a loader then keeps together."""

from __future__ import annotations

import json

import numpy as np

from plait._core.arrays import RECORD_KEYS
from plait._core.errors import SpecError, show, suggest
from plait._core.hashing import row_keys
from plait._core.ragged import Array, Ragged
from plait._data.dataset.record_set import RecordSet
from plait._encoding.fields.groups.ids import id_keys
from plait._encoding.spec.added import AddedName
from plait._encoding.spec.assembling import kept_columns

_BLOCK = 8192  # kept columns that are parsed at a time


def family_names(records: RecordSet) -> list[str]:
    """List the added values, fields, subjects and kept columns that records can be grouped by."""
    nothing = np.zeros(0, np.int64)
    fields = [node.name for node in records.compiled.nodes if node.content_keys(records.arrays, nothing) is not None]
    subjects = [name for node in records.compiled.nodes for name in node.subject_names]
    return [*(name for group, name in records.added if group is None), *fields, *subjects, *records.compiled.keep]


def family_keys(records: RecordSet, name: str) -> Array:
    """Hash each usable record's value under one of the `family_names`."""
    compiled, stored = records.compiled, records.locate(records.usable)
    if added := records.added.get(AddedName(None, name)):
        values = added.values[added.rows_of(records.usable)]
        return row_keys(Ragged(values, np.arange(len(values) + 1)))
    for node in compiled.nodes:
        if node.name == name and (found := node.content_keys(records.arrays, stored)) is not None:
            return found
    if (found := compiled.subject_keys(records.arrays, stored, name)) is not None:
        return np.where(found, found, records.arrays[RECORD_KEYS].take(stored))  # those with none are no family
    column, keys = list(compiled.keep).index(name), []
    for start in range(0, len(stored), _BLOCK):
        kept = kept_columns(records.arrays, stored[start : start + _BLOCK])
        keys.append(id_keys([_as_text(values[column]) for values in kept]))
    return np.concatenate(keys)


def require_family_name(datasets: list[RecordSet], name: object, argument: str) -> None:
    """Refuse a name that none of the datasets can be grouped by."""
    names = [each for records in datasets for each in family_names(records)]
    if name not in names:
        raise SpecError(
            f"{argument} must name a stream, a value or a kept column, not {show(name)}. "
            f"{suggest(name, names)}. Spec(keep=...) keeps a column."
        )


def families_of_rows(records: RecordSet, name: str | None) -> Array:
    """Return, for each row, the first row of its family. Without that name, each record is a family by itself."""
    keys = family_keys(records, name) if name and name in family_names(records) else records.usable
    if records.row_counts is not None:
        keys = keys.repeat(records.row_counts)
    _, firsts, numbers = np.unique(keys, return_index=True, return_inverse=True)
    return firsts[numbers]


def _as_text(value: object) -> str:
    """Spell 7, 7.0 and "7" alike, as ids are, since formats differ in which they give."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)

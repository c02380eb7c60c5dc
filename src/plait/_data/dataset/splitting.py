"""Which records a split holds out."""

from __future__ import annotations

import json
from numbers import Real
from typing import Literal

import numpy as np

from plait._core.arguments import require_count
from plait._core.arrays import QUERY_KEYS, RECORD_KEYS
from plait._core.errors import Error, show, suggest
from plait._core.hashing import row_keys
from plait._core.ragged import Array, Ragged
from plait._core.randomness import hash_with, salt
from plait._data.dataset.record_set import RecordSet
from plait._encoding.fields.table import id_keys
from plait._encoding.spec.added import AddedName
from plait._encoding.spec.assembling import kept_columns

_BLOCK = 8192  # kept columns that are parsed at a time


def held_out(records: RecordSet, fraction: float, seed: int, by: str | Literal[False] | None) -> Array:
    """A mask over the usable records. Each gets a random lot from its key and the seed, and the lowest are held out."""
    if isinstance(fraction, bool) or not isinstance(fraction, Real) or not 0 < fraction < 1:
        raise Error(f"fraction is the share to hold out, between 0 and 1, not {show(fraction)}.")
    require_count("seed", seed, least=0)
    lots = hash_with(_keys(records, by), salt("split", seed))
    wanted = min(max(round(fraction * len(lots)), 1), max(len(lots) - 1, 1))
    last = np.partition(lots, wanted - 1)[wanted - 1]
    # The records that drew the last lot stay together, on whichever side comes nearer to the fraction.
    sizes = ((mask, int(np.count_nonzero(mask))) for mask in (lots <= last, lots < last))
    masks = [(abs(size - wanted), mask) for mask, size in sizes if 0 < size < len(lots)]
    if not masks:
        raise Error(f"The dataset cannot be split, since {_why_inseparable(records, by)}.")
    return min(masks, key=lambda each: each[0])[1]


def _why_inseparable(records: RecordSet, by: str | Literal[False] | None) -> str:
    if by:
        return f"all its records have the same {show(by)}"
    if by is False or len(records.usable) == 1:
        return "it has one record"
    shared = "query" if records.compiled.query else "tokens"
    return f"all its records have the same {shared}. To split it all the same, pass by=False"


def _keys(records: RecordSet, by: str | Literal[False] | None) -> Array:
    """Records with equal keys fall on one side. By default, one without copies has the key that `by=False` gives it."""
    stored = records.locate(records.usable)
    if by is False:
        return stored
    return _first_copies(_contents(records, stored), stored) if by is None else _named_keys(records, by)


def _contents(records: RecordSet, stored: Array) -> Array:
    """A hash of each record's query if it has one, or else of its tokens, or else of its values."""
    compiled, columns = records.compiled, records.columns
    if isinstance(compiled.query, str):
        if QUERY_KEYS not in columns:
            raise Error(
                "An earlier release prepared this dataset, and did not store which records share a query. "
                "Prepare it again, or pass by=False to split it by records, as that release did."
            )
        return columns[QUERY_KEYS].take(stored)
    if compiled.query:
        return np.asarray(compiled.query.content_keys(columns, stored))
    keys = columns[RECORD_KEYS].take(stored)
    for node in () if compiled.all_streams else compiled.nodes:
        if (own := node.content_keys(columns, stored)) is not None:
            keys = hash_with(keys, own)
    return keys


def _first_copies(contents: Array, stored: Array) -> Array:
    """For each record, the lowest stored row among the records with its content."""
    ordered = np.sort(contents)  # several times faster than argsort, which data without copies does not need
    is_first = np.append(True, ordered[1:] != ordered[:-1])
    if is_first.all():
        return stored
    order, firsts = contents.argsort(), np.empty_like(stored)
    firsts[order] = np.minimum.reduceat(stored[order], is_first.nonzero()[0])[is_first.cumsum() - 1]
    return firsts


def _named_keys(records: RecordSet, by: str) -> Array:
    compiled, stored = records.compiled, records.locate(records.usable)
    if isinstance(by, str) and (added := records.added.get(AddedName(None, by))):
        values = added.values[added.rows_of(records.usable)]
        return row_keys(Ragged(values.ravel(), np.arange(len(values) + 1) * values[0].size))
    fields = {node.name: node for node in compiled.nodes if node.content_keys(records.columns, stored[:0]) is not None}
    if isinstance(by, str) and by in fields:
        return np.asarray(fields[by].content_keys(records.columns, stored))
    if by not in compiled.keep:
        raise Error(
            f"by must name a stream, a value or a kept column, or be False, not {show(by)}. "
            f"{suggest(by, [*fields, *compiled.keep])}. Spec(keep=...) keeps a column."
        )
    column, keys = list(compiled.keep).index(by), []
    for start in range(0, len(stored), _BLOCK):
        kept = kept_columns(records.columns, stored[start : start + _BLOCK])
        keys.append(id_keys([_as_text(values[column]) for values in kept]))
    return np.concatenate(keys)


def _as_text(value: object) -> str:
    """As with ids, 7, 7.0 and "7" are one value: files of unlike formats give each."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)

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
from plait._encoding.fields.groups.ids import id_keys
from plait._encoding.spec.added import AddedName
from plait._encoding.spec.assembling import kept_columns

_BLOCK = 8192  # kept columns that are parsed at a time


def held_out(records: RecordSet, fraction: float, seed: int, by: str | Literal[False] | None) -> Array:
    """Return a mask over the usable records. Each gets a random key from the seed, and the lowest are held out."""
    if isinstance(fraction, bool) or not isinstance(fraction, Real) or not 0 < fraction < 1:
        raise Error(f"fraction is the share to hold out, between 0 and 1, not {show(fraction)}.")
    require_count("seed", seed, least=0)
    random_keys = hash_with(_keys(records, by), salt("split", seed))
    wanted = min(max(round(fraction * len(random_keys)), 1), max(len(random_keys) - 1, 1))
    last = np.partition(random_keys, wanted - 1)[wanted - 1]
    # The records whose key is at the boundary stay together, on whichever side comes nearer to the fraction.
    sizes = ((mask, int(np.count_nonzero(mask))) for mask in (random_keys <= last, random_keys < last))
    masks = [(abs(size - wanted), mask) for mask, size in sizes if 0 < size < len(random_keys)]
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
    """Return keys that are equal for records that stay together. One without copies gets its key under by=False."""
    stored = records.locate(records.usable)
    if by is False:
        return stored
    return _first_copies(_contents(records, stored), stored) if by is None else _named_keys(records, by)


def _contents(records: RecordSet, stored: Array) -> Array:
    """Hash each record's query if it has one, or else its tokens, or else its values."""
    compiled, arrays = records.compiled, records.arrays
    if isinstance(compiled.query, str):
        if QUERY_KEYS not in arrays:
            raise Error(
                "An earlier release prepared this dataset, and did not store which records share a query. "
                "Prepare it again, or pass by=False to split it by records, as that release did."
            )
        return arrays[QUERY_KEYS].take(stored)
    if compiled.query:
        return np.asarray(compiled.query.content_keys(arrays, stored))
    keys = arrays[RECORD_KEYS].take(stored)
    if not any(node.has_tokens(arrays) for node in compiled.nodes):
        for node in compiled.nodes:
            if (own := node.content_keys(arrays, stored)) is not None:
                keys = hash_with(keys, own)
    return keys


def _first_copies(contents: Array, stored: Array) -> Array:
    """Return, for each record, the lowest stored row among the records with its content."""
    ordered = np.sort(contents)  # several times faster than argsort, which data without copies does not need
    is_first = np.append(True, ordered[1:] != ordered[:-1])
    if is_first.all():
        return stored
    order, firsts = contents.argsort(), np.empty_like(stored)
    firsts[order] = np.minimum.reduceat(stored[order], is_first.nonzero()[0])[is_first.cumsum() - 1]
    return firsts


def _named_keys(records: RecordSet, by: str) -> Array:
    """Hash each record's added value, field or kept column of this name."""
    compiled, stored = records.compiled, records.locate(records.usable)
    if isinstance(by, str) and (added := records.added.get(AddedName(None, by))):
        values = added.values[added.rows_of(records.usable)]
        return row_keys(Ragged(values, np.arange(len(values) + 1)))
    fields = {node.name: node for node in compiled.nodes if node.content_keys(records.arrays, stored[:0]) is not None}
    if isinstance(by, str) and by in fields:
        return np.asarray(fields[by].content_keys(records.arrays, stored))
    if by not in compiled.keep:
        raise Error(
            f"by must name a stream, a value or a kept column, or be False, not {show(by)}. "
            f"{suggest(by, [*fields, *compiled.keep])}. Spec(keep=...) keeps a column."
        )
    column, keys = list(compiled.keep).index(by), []
    for start in range(0, len(stored), _BLOCK):
        kept = kept_columns(records.arrays, stored[start : start + _BLOCK])
        keys.append(id_keys([_as_text(values[column]) for values in kept]))
    return np.concatenate(keys)


def _as_text(value: object) -> str:
    """Spell 7, 7.0 and "7" alike, as ids are, since formats differ in which they give."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True)

"""Which records a split holds out."""

from __future__ import annotations

from numbers import Real
from typing import Literal

import numpy as np

from plait._core.arguments import require_count
from plait._core.arrays import QUERY_KEYS, RECORD_KEYS
from plait._core.errors import Error, show
from plait._core.ragged import Array
from plait._core.randomness import hash_with, salt
from plait._data.dataset.families import family_keys, require_family_name
from plait._data.dataset.record_set import RecordSet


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
    if any(keys.any() for keys in _subjects(records, records.locate(records.usable))):
        shared += " or image as another"
    return f"all its records have the same {shared}. To split it all the same, pass by=False"


def _keys(records: RecordSet, by: str | Literal[False] | None) -> Array:
    """Return keys that are equal for records that stay together. One without copies gets its key under by=False."""
    own_keys = records.split_keys(records.usable)
    if by is False:
        return own_keys
    if by is None:
        stored = records.locate(records.usable)
        contents = _contents(records, stored)
        subjects = [np.where(keys, keys, contents) for keys in _subjects(records, stored)]
        return _first_linked([contents, *subjects], own_keys)
    require_family_name([records], by, "by")
    return family_keys(records, by)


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


def _subjects(records: RecordSet, stored: Array) -> list[Array]:
    return [keys for node in records.compiled.nodes for keys in node.subjects(records.arrays, stored).values()]


def _first_linked(links: list[Array], stored: Array) -> Array:
    """Return, for each record, the lowest stored row that a chain of records, each equal in some link, leads to."""
    if len(links) == 1:
        return _first_copies(links[0], stored)
    order = stored.argsort()
    firsts = np.arange(len(stored))  # records go by their place in that order
    links = [_first_copies(link[order], firsts) for link in links]
    while any((firsts != firsts[link]).any() for link in links):
        for link in links:
            one, other = firsts, firsts[link]
            np.minimum.at(firsts, np.maximum(one, other), np.minimum(one, other))
            while ((further := firsts[firsts]) != firsts).any():  # so a long chain takes few rounds
                firsts = further
    linked = np.empty_like(stored)
    linked[order] = stored[order][firsts]
    return linked


def _first_copies(contents: Array, stored: Array) -> Array:
    """Return, for each record, the lowest stored row among the records with its content."""
    ordered = np.sort(contents)  # several times faster than argsort, which data without copies does not need
    is_first = np.append(True, ordered[1:] != ordered[:-1])
    if is_first.all():
        return stored
    order, firsts = contents.argsort(), np.empty_like(stored)
    firsts[order] = np.minimum.reduceat(stored[order], is_first.nonzero()[0])[is_first.cumsum() - 1]
    return firsts

"""Keeping a positive from counting as a negative: within its own record, and in other records with its query."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

import numpy as np

from plait._core.arrays import Arrays
from plait._core.errors import Fault
from plait._core.notes import Note
from plait._core.ragged import Array, Ragged, owners, ranges
from plait._core.randomness import hash_with
from plait._encoding.fields.groups.candidates import Candidates
from plait._encoding.fields.items import RecordItems
from plait._encoding.fields.node import ContentKeys


class KnownPositives:
    """Finds all positives that a dataset has for a query, by two arrays of sorted pairs: query key and positive key.

    The arrays are not stored. Each worker makes them for itself, so they hold only queries that several records have.
    """

    def __init__(self, group: str) -> None:
        self._queries, self._positives = f"{group}.known.queries", f"{group}.known.positives"

    def index(self, queries: Array, positives_of: Callable[[Array], Ragged]) -> dict[str, Array]:
        """Make the arrays from each record's query. `positives_of` takes some indices into `queries`."""
        ordered = np.sort(queries)
        repeated = ordered[1:][ordered[1:] == ordered[:-1]]
        # np.isin would sort both together, and leave each worker with several times the memory.
        shared = (repeated.searchsorted(queries) < repeated.searchsorted(queries, "right")).nonzero()[0]
        positives = positives_of(shared)
        pairs = _unique_pairs(queries[shared].repeat(positives.lengths), positives.values)
        return dict(zip((self._queries, self._positives), pairs, strict=True))

    def lay_out(self, arrays: Arrays, queries: Array, own: Ragged) -> dict[str, Array]:
        """Return each record's positives: its `own`, and those of the other records with its query."""
        starts = arrays[self._queries].searchsorted(queries)
        sizes = arrays[self._queries].searchsorted(queries, "right") - starts
        records, keys = _unique_pairs(
            np.concatenate([owners(own.lengths), owners(sizes)]),
            np.concatenate([own.values, arrays[self._positives].take(ranges(starts, sizes))]),
        )
        return {"key": keys.view(np.int64), "sizes": np.bincount(records, minlength=len(queries))}


def _unique_pairs(firsts: Array, seconds: Array) -> tuple[Array, Array]:
    """Sort the pairs, and keep each once."""
    order = np.lexsort((seconds, firsts))
    firsts, seconds = firsts[order], seconds[order]
    is_new = np.ones(len(order), np.bool_)
    is_new[1:] = (firsts[1:] != firsts[:-1]) | (seconds[1:] != seconds[:-1])
    return firsts[is_new], seconds[is_new]


_POSITIVE_AGAIN = Note(
    "a negative repeats a positive of its record, and is never drawn", "Remove it from the negatives", in_summary=True
)


def leave_out_repeats(
    items: RecordItems, keys: Array | None, candidates: Candidates, arrays: Arrays
) -> dict[str, Array]:
    """Return the arrays that keep a member from being drawn if it has the key of one in its record's first Take."""
    if keys is None:
        return candidates.leave_out(arrays, np.zeros(0, np.int64))
    records, roles = np.divmod(owners(np.diff(arrays[candidates.offsets])), len(candidates.pickers))
    in_record = hash_with(keys, records)
    repeats = ((roles > 0) & np.isin(in_record, in_record[roles == 0])).nonzero()[0]
    for (record, role), count in Counter(zip(records[repeats].tolist(), roles[repeats].tolist(), strict=True)).items():
        items.note(record, _POSITIVE_AGAIN)
        picker = candidates.pickers[role]
        left = candidates.of_role(arrays, np.array([record]), role)[1][0] - count
        if picker.take.short == "error" and left < picker.needed:
            problem = f"without those that repeat a positive, it has {left} of the {picker.needed} members needed"
            cure = "Add more, or skip it with on_error='skip'"
            items.fail(record, Fault("too few members", picker.columns[0], problem, cure))
    return candidates.leave_out(arrays, repeats)


def refuse_equal_after_cut(items: RecordItems, by_record: Array, members: ContentKeys, texts: Array) -> None:
    """Fail a record whose members only the cut made equal. `texts` is equal for members that were so before."""
    keys, whole = Ragged(members.keys, by_record), Ragged(texts, by_record)
    for record in Ragged(members.cut, by_record).reduce(np.logical_or).nonzero()[0].tolist():
        if len(set(keys[record].tolist())) < len(set(whole[record].tolist())):
            problem = "the cut leaves no difference between two of its members"
            items.fail(record, Fault("equal after the cut", None, problem, "Raise max_length"))

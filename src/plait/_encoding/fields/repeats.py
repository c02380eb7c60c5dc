"""Members of one record that have the same tokens, where that would teach a contradiction."""

from __future__ import annotations

from collections import Counter

import numpy as np

from plait._core.arrays import Arrays
from plait._core.errors import Fault
from plait._core.notes import Note
from plait._core.ragged import Array, Ragged, owners
from plait._core.randomness import hash_with
from plait._encoding.fields.drawing import Candidates
from plait._encoding.fields.node import RowKeys
from plait._encoding.fields.rows import RecordRows

_POSITIVE_AGAIN = Note(
    "a negative repeats a positive of its record, and is never drawn", "Remove it from the negatives", in_summary=True
)


def leave_out_repeats(
    rows: RecordRows, keys: Array | None, candidates: Candidates, columns: Arrays
) -> dict[str, Array]:
    """The columns that keep a member from being drawn if it has the key of one in its record's first Take."""
    if keys is None:
        return candidates.leave_out(columns, np.zeros(0, np.int64))
    records, roles = np.divmod(owners(np.diff(columns[candidates.offsets])), len(candidates.takes))
    in_record = hash_with(keys, records)
    repeats = ((roles > 0) & np.isin(in_record, in_record[roles == 0])).nonzero()[0]
    for (record, role), count in Counter(zip(records[repeats].tolist(), roles[repeats].tolist(), strict=True)).items():
        rows.note(record, _POSITIVE_AGAIN)
        take, left = candidates.takes[role], candidates.of_role(columns, np.array([record]), role)[1][0] - count
        if take.short == "error" and left < take._needed:
            problem = f"without those that repeat a positive, it has {left} of the {take._needed} members needed"
            cure = "Add more, or skip it with on_error='skip'"
            rows.fail(record, Fault("too few members", take._columns[0], problem, cure))
    return candidates.leave_out(columns, repeats)


def refuse_equal_after_cut(rows: RecordRows, by_record: Array, members: RowKeys, texts: Array) -> None:
    """`texts` has a number for each member, which is equal for those that were equal before the cut."""
    keys, whole = Ragged(members.keys, by_record), Ragged(texts, by_record)
    for row in Ragged(members.cut, by_record).reduce(np.logical_or).nonzero()[0].tolist():
        if len(set(keys[row].tolist())) < len(set(whole[row].tolist())):
            problem = "the cut leaves no difference between two of its members"
            rows.fail(row, Fault("equal after the cut", None, problem, "Raise max_length"))

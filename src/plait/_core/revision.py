"""The revision of plait's encoding: the rules by which records become columns.

A mended rule gets a new revision. That is part of a store's key, so `prepare` builds afresh, and `load` lays an older
store out by the rules that it was made with.

A loader's state from revision 1 does not say which plan it is a place in. So code that departs from revision 1 leaves
one of the notes below on the record. They reach no user: the store keeps the gravest, to know which plans still hold.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Literal

from plait._core.notes import Note

REVISION = 2

OTHER_TOKENS = Note("other tokens than in revision 1", "Plan afresh", warns=False)
OTHER_VERDICT = Note("other tokens than in revision 1, or usable in only one of them", "Plan afresh", warns=False)
OTHER_RECORDS = Note("not among the usable records of revision 1", "Plan afresh", warns=False)
DEPARTURES = frozenset({OTHER_TOKENS, OTHER_VERDICT, OTHER_RECORDS})

Change = Literal["records", "tokens"] | None


def change_since_revision_1(notes: Collection[Note], *, skips_bad_records: bool) -> Change:
    """What may differ. Where a bad record stops `prepare`, every store that exists has all the records."""
    if OTHER_RECORDS in notes or (OTHER_VERDICT in notes and skips_bad_records):
        return "records"
    return "tokens" if OTHER_TOKENS in notes or OTHER_VERDICT in notes else None

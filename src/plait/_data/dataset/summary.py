"""What became of every record."""

from __future__ import annotations

import io
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from plait._core.notes import CountedNote, NoteCounts
from plait._core.ragged import Array


class Skipped(NamedTuple):
    """A record that `on_error="skip"` left out. `number` counts the source's records from 0; a table's row has None."""

    number: int | None
    where: str
    field: str | None
    reason: str
    message: str


@dataclass(frozen=True)
class Summary:
    """Each record of the source is `kept` whole, `cut` to fit, or `skipped`, and `reasons` counts the skipped ones.

    `dropped` counts the input for which the source's `map` returned nothing, which never became a record. `notes`
    counts the records in which something was left out: an unread `label`, say, or what `allow_dropped` names.
    """

    kept: int
    cut: int
    skipped: int
    dropped: int
    reasons: dict[str, int]
    _listing: Array | Callable[[], Array] = field(repr=False, compare=False)
    _all_notes: Sequence[CountedNote] = field(default=(), repr=False, compare=False)
    notes: dict[str, int] = field(init=False)

    def __post_init__(self) -> None:
        notes: Counter[str] = Counter()
        for note, total, _ in self._all_notes:
            if note.in_summary:
                notes[note.kind] += total
        object.__setattr__(self, "notes", dict(notes))

    def skipped_records(self) -> Iterator[Skipped]:
        """Yield the skipped records in source order, then the skipped rows of tables."""
        return read_listing(self._listing() if callable(self._listing) else self._listing)

    def __str__(self) -> str:
        text = f"{self.kept + self.cut + self.skipped:,} records: {self.kept:,} kept whole, {self.cut:,} cut"
        text += f", {self.skipped:,} skipped"
        if self.reasons:
            text += f" ({', '.join(f'{reason}: {count:,}' for reason, count in self.reasons.items())})"
        return text + (f"; map dropped {self.dropped:,} more" if self.dropped else "")


def added_up(summaries: Sequence[Summary], first_records: Sequence[int]) -> Summary:
    """Join the summaries of several datasets, whose records count on from these numbers."""
    skipped, notes = list[Skipped](), NoteCounts()
    for first, summary in zip(first_records, summaries, strict=True):
        skipped += renumbered(summary.skipped_records(), first)
        for note, total, records in summary._all_notes:
            notes.add(note, total, records, first)
    counts = {name: sum(getattr(each, name) for each in summaries) for name in ("kept", "cut", "skipped", "dropped")}
    reasons = sum((Counter(summary.reasons) for summary in summaries), Counter[str]())
    skipped.sort(key=lambda record: record.number is None)  # the rows of tables come last
    return Summary(**counts, reasons=dict(reasons.most_common()), _listing=listing_of(skipped), _all_notes=list(notes))


def renumbered(records: Iterable[Skipped], records_before: int) -> Iterator[Skipped]:
    return (each if each.number is None else each._replace(number=records_before + each.number) for each in records)


def listing_of(records: Iterable[Skipped]) -> Array:
    """Write skipped records as the bytes of a JSON Lines file."""
    return np.frombuffer(b"".join(json.dumps(record._asdict()).encode() + b"\n" for record in records), np.uint8)


def read_listing(listing: Array) -> Iterator[Skipped]:
    return (Skipped(**json.loads(line)) for line in io.BytesIO(listing.data))

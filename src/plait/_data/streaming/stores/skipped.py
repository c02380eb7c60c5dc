"""Finding some records in a store's listing of skipped ones, which is in their order and has no index."""

from __future__ import annotations

import json
import sys
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from itertools import islice, takewhile

from plait._data.dataset.stored import LISTING
from plait._data.dataset.summary import Skipped, renumbered
from plait._data.store.paged import PageReader

_BLOCK_BYTES = 1 << 16


def count_reasons(reader: PageReader, start: int, stop: int, skipped: int) -> dict[str, int]:
    """Count by their reasons the `skipped` records that lie from `start` up to `stop`."""
    if not skipped:
        return {}
    if len(reasons := reader.store.manifest.about["summary"]["reasons"]) == 1:
        return dict.fromkeys(reasons, skipped)
    return Counter(record.reason for record in skipped_between(reader, start, stop))


def skipped_between(reader: PageReader, start: int, stop: int) -> list[Skipped]:
    """List a run's skipped records, numbered from its start."""

    def first_place(position: int) -> int:
        return _place(next(_records_after(reader, position), None))

    # The last block whose first whole line is before the run, or else the first block.
    blocks = range(_BLOCK_BYTES, reader.store.manifest.files[LISTING].size, _BLOCK_BYTES)
    records = _records_after(reader, bisect_left(blocks, start, key=first_place) * _BLOCK_BYTES)
    before_stop = takewhile(lambda record: _place(record) < stop, records)
    return list(renumbered((record for record in before_stop if _place(record) >= start), -start))


def _place(record: Skipped | None) -> int:
    """The rows of tables have no number, and are listed last."""
    return sys.maxsize if record is None or record.number is None else record.number


def _records_after(reader: PageReader, position: int) -> Iterator[Skipped]:
    """Yield the records from this byte on, without the one whose line it is in, unless it is the file's first."""
    for line in islice(_lines_from(reader, position), 1 if position else 0, None):
        try:
            yield Skipped(**json.loads(line))
        except (ValueError, TypeError):
            raise reader.store.damaged(LISTING, "cannot be read") from None


def _lines_from(reader: PageReader, position: int) -> Iterator[bytes]:
    begun = b""
    for start in range(position, reader.store.manifest.files[LISTING].size, _BLOCK_BYTES):
        *lines, begun = (begun + reader.read(LISTING, start, start + _BLOCK_BYTES)).split(b"\n")
        yield from lines

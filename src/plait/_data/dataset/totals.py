"""What the parts of a build add up to: their counts, their arrays and their listings of skipped records."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from plait._core.arrays import IS_CUT, IS_USABLE
from plait._core.errors import RecordError
from plait._data.dataset import tables
from plait._data.dataset.encoding import SKIPPED
from plait._data.dataset.stored import ROWS
from plait._data.dataset.summary import listing_of, read_listing, renumbered
from plait._data.store.files import Bytes
from plait._data.store.joining import StreamedArray, join
from plait._data.store.parts import PartFile
from plait._input.reading import Scan


def first_records(parts: Sequence[PartFile]) -> list[int]:
    return list(accumulate((part.about["records"] for part in parts), initial=0))[:-1]


def skip_reasons(parts: Sequence[PartFile]) -> Counter[str]:
    return sum((Counter(part.about["reasons"]) for part in parts), Counter())


def _usable_count(parts: Sequence[PartFile]) -> int:
    return sum(part.about["records"] for part in parts) - skip_reasons(parts).total()


def summary_of(parts: Sequence[PartFile], dropped: int) -> dict[str, Any]:
    reasons, cut = skip_reasons(parts), sum(int(np.count_nonzero(part[IS_CUT] & part[IS_USABLE])) for part in parts)
    counts = {"kept": _usable_count(parts) - cut, "cut": cut, "skipped": reasons.total(), "dropped": dropped}
    return counts | {"reasons": dict(reasons.most_common())}


def joined_arrays(table_rows: Sequence[PartFile], parts: Sequence[PartFile]) -> dict[str, StreamedArray]:
    """Join the tables' arrays and the parts'. The tables come first, since records point at their rows by number."""
    files = [*table_rows, *parts]
    names = (name for file in files for name in file if not tables.is_of_the_table_alone(name))
    usable = (first + np.flatnonzero(part[IS_USABLE]) for first, part in zip(first_records(parts), parts, strict=True))
    return {**join(files, names), ROWS: StreamedArray(np.dtype(np.int64), (_usable_count(parts),), usable)}


def joined_listing(table_rows: Sequence[PartFile], parts: Sequence[PartFile]) -> Iterator[Bytes]:
    for first, part in zip(first_records(parts), parts, strict=True):
        yield listing_of(renumbered(read_listing(part[SKIPPED]), first)).data
    for table in table_rows:
        yield listing_of(record._replace(number=None) for record in read_listing(table[SKIPPED])).data


def require_usable(parts: Sequence[PartFile], scan: Scan, name: str) -> None:
    if not parts and scan.dropped:
        raise RecordError(name, None, f"map returned nothing for all {scan.dropped:,} records", "Return the record")
    if not parts:
        raise RecordError(name, None, "holds no records", "Give a source with at least one")
    if not _usable_count(parts):
        first, records = next(read_listing(parts[0][SKIPPED])), skip_reasons(parts).total()
        raise RecordError(name, None, f"all {records:,} records were skipped", f"The first: {first.message[:-1]}")

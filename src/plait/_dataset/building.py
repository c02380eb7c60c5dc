"""The driver's work: the tables' parts, then the records' parts, then their join."""

from __future__ import annotations

import datetime
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate, islice

import numpy as np

from plait._core.errors import Origin, RecordError, show
from plait._core.hashing import fingerprint
from plait._core.notes import Tally
from plait._core.revision import DEPARTURES, REVISION, change_since_revision_1
from plait._dataset.dataset import LISTING, ROWS, SPEC
from plait._dataset.encoding import SKIPPED, Job, JoinedTable
from plait._dataset.progress import progress
from plait._dataset.running import run
from plait._dataset.succession import Predecessor, is_still_needed
from plait._dataset.summary import read_listing
from plait._fields.table import index_table
from plait._reading import Scan
from plait._spec import Spec
from plait._spec.encoders import SAMPLE, poolable
from plait._store.folder import Draft
from plait._store.joining import Streamed, join
from plait._store.manifest import VERSION
from plait._store.parts import Part, write_part


@dataclass(frozen=True)
class Build:
    """One call of `prepare`, with its inputs scanned."""

    spec: Spec
    spec_fingerprint: str
    name: str
    source: Scan
    tables: Mapping[str, Scan]
    skip: bool
    part_records: int
    executor: Executor | None
    fast: bool
    today: datetime.date

    @property
    def key(self) -> str:
        """Of all that decides the store's bytes, which `executor` and `fast` do not."""
        return fingerprint(VERSION, REVISION, self._date, self._fingerprints, self.skip, self.part_records)

    @cached_property
    def _date(self) -> str | None:
        return self.today.isoformat() if self.spec._compiled.reads_today else None

    @property
    def _fingerprints(self) -> dict[str, str]:
        return {"data": fingerprint(self.source.digest, self._table_digests), "spec": self.spec_fingerprint}

    @property
    def _table_digests(self) -> dict[str, str]:
        return {name: table.digest for name, table in self.tables.items()}

    def write(self, draft: Draft) -> None:
        self.spec.save_pretrained(draft.staging / SPEC)
        key, saved_spec = fingerprint(VERSION, REVISION, self._date, self.spec_fingerprint), draft.staging / SPEC
        job = Job(key, draft.parts, self.spec, saved_spec, self.spec_fingerprint, self.skip, self.fast, self.today)
        tally = Tally()
        tables = {name: self._table(job, name, tally) for name in self.tables}
        job = replace(job, key=fingerprint(key, self._table_digests, self.part_records), tables=tables)
        parts = self._parts(job, self.source, self.name, tally)
        with progress("Writing the store"):
            self._publish(draft, [table.rows for table in tables.values()], parts, tally)

    def _parts(self, job: Job, scan: Scan, name: str, tally: Tally) -> list[Part]:
        with progress(f"Tokenizing {name}", scan.size) as advance:
            parts = run(job, scan.slices(), self.executor, advance)
        _count_notes(parts, job.table, tally)
        parts = [part for part in parts if part.notes["records"]]
        _check_usable(parts, scan, name)
        return parts

    def _table(self, job: Job, name: str, tally: Tally) -> JoinedTable:
        scan = self.tables[name]
        records = (record for piece in scan.slices() for chunk in piece.chunks() for record in chunk.records)
        pooled = poolable(self.spec._compiled, name, list(islice(records, SAMPLE)))
        job = replace(job, key=fingerprint(job.key, name, pooled), table=name, pooled=pooled)
        parts = self._parts(job, scan, f"the table {show(name)}", tally)

        stem = job.parts / fingerprint(job.key, scan.digest, self.part_records)
        with progress(f"Indexing the table {show(name)}"):
            rows = write_part(stem.with_suffix(".rows"), join(parts, parts[0]), {"skipped": _reasons(parts).total()})
            lookup, twins = index_table(dict(rows))
            if twins:
                first, second = (_origin(scan, row) for row in sorted(twins))
                raise RecordError(str(second), None, f"has the same id as {first}", "Give each row its own id")
            columns = {column: Streamed.of(values) for column, values in lookup.items()}
            return JoinedTable(rows, write_part(stem.with_suffix(".lookup"), columns), pooled)

    def _publish(self, draft: Draft, tables: Sequence[Part], parts: Sequence[Part], tally: Tally) -> None:
        pieces = [*tables, *parts]
        names = (name for piece in pieces for name in piece if name != SKIPPED and not name.startswith("/table"))
        bases = list(accumulate((part.notes["records"] for part in parts), initial=0))
        reasons = _reasons(parts)
        usable = bases.pop() - reasons.total()
        rows = (base + np.flatnonzero(part["/record.usable"]) for base, part in zip(bases, parts, strict=True))
        cut = sum(int(np.count_nonzero(part["/record.cut"] & part["/record.usable"])) for part in parts)
        summary = {
            "kept": usable - cut,
            "cut": cut,
            "skipped": reasons.total(),
            "dropped": self.source.dropped,
            "reasons": dict(reasons.most_common()),
        }
        predecessor = self._predecessor(tally)
        about = {
            "revision": REVISION,
            "date": self._date,
            "predecessor": predecessor,
            "noted": [noted for noted in tally if noted.note not in DEPARTURES],
            "fingerprints": self._fingerprints,
            "summary": summary,
            "skipped_in_tables": sum(table.notes["skipped"] for table in tables),
        }
        columns = {**join(pieces, names), ROWS: Streamed(np.dtype(np.int64), (usable,), rows)}
        files = {LISTING: _listing(tables, parts, bases)}
        draft.publish(self.key, about, columns, files, keeps=partial(is_still_needed, predecessor=predecessor))

    def _predecessor(self, tally: Tally) -> Predecessor:
        tables = {name: table.digest_in_revision_1 for name, table in self.tables.items()}
        data = fingerprint(self.source.digest_in_revision_1, tables)
        fingerprints = {"data": data, "spec": self.spec._fingerprint_in_revision_1()}
        change = change_since_revision_1({noted.note for noted in tally}, skips_bad_records=self.skip)
        keys = [fingerprint(VERSION, fingerprints, skip, self.part_records) for skip in (self.skip, not self.skip)]
        return Predecessor(keys=keys, fingerprints=fingerprints, change=change)


def _count_notes(parts: Sequence[Part], table: str | None, tally: Tally) -> None:
    """A table's rows are no records, so their notes come without examples."""
    first_record = 0
    for part in parts:
        for note, total, records in Tally(part.notes["noted"]):
            if table is None or note in DEPARTURES:
                tally.add(note, total, records, first_record)
            else:
                tally.add(note._replace(kind=f"{note.kind}, in the table {show(table)}"), total, [])
        first_record += part.notes["records"]


def _reasons(parts: Sequence[Part]) -> Counter[str]:
    return sum((Counter(part.notes["reasons"]) for part in parts), Counter())


def _listing(tables: Sequence[Part], parts: Sequence[Part], bases: Sequence[int]) -> Iterator[bytes]:
    for base, part in zip(bases, parts, strict=True):
        for record in read_listing(part[SKIPPED]):
            yield record._replace(number=base + (record.number or 0))._line()
    for table in tables:
        for record in read_listing(table[SKIPPED]):
            yield record._replace(number=None)._line()


def _check_usable(parts: Sequence[Part], scan: Scan, name: str) -> None:
    if not parts and scan.dropped:
        raise RecordError(name, None, f"map returned nothing for all {scan.dropped:,} records", "Return the record")
    if not parts:
        raise RecordError(name, None, "holds no records", "Give a source with at least one")
    records = sum(part.notes["records"] for part in parts)
    if _reasons(parts).total() == records:
        first = next(read_listing(parts[0][SKIPPED]))
        raise RecordError(name, None, f"all {records:,} records were skipped", f"The first: {first.message[:-1]}")


def _origin(scan: Scan, row: int) -> Origin:
    for piece in scan.slices():
        for chunk in piece.chunks():
            if row < len(chunk.records):
                return chunk.origin(row)
            row -= len(chunk.records)
    raise IndexError(row)

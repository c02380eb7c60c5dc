"""The driver's work: the tables' parts, then the records' parts, then their join. What another store holds is taken."""

from __future__ import annotations

import datetime
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, islice
from typing import Any

import numpy as np

from plait._core.arrays import IS_CUT, IS_USABLE
from plait._core.errors import Origin, RecordError, show
from plait._core.hashing import fingerprint
from plait._core.notes import NoteCounts
from plait._data.dataset import tables
from plait._data.dataset.encoding import SKIPPED, Job, JoinedTable
from plait._data.dataset.progress import progress
from plait._data.dataset.record_set import RecordSet
from plait._data.dataset.running import run
from plait._data.dataset.stored import LISTING, ROWS, SPEC
from plait._data.dataset.summary import listing_of, read_listing, renumbered
from plait._data.store.files import Bytes
from plait._data.store.folder import StagedSnapshot
from plait._data.store.joining import Streamed, join
from plait._data.store.manifest import REVISION, VERSION
from plait._data.store.parts import PartFile, write_part
from plait._data.store.reuse import find_store, offer
from plait._encoding.fields.table import index_table
from plait._encoding.spec import Spec, keys, saving
from plait._encoding.spec.classes import Found, find_classes
from plait._encoding.spec.encoders import SAMPLE, raw_columns, table_streams
from plait._encoding.spec.one_stream import field_at
from plait._encoding.spec.spec import compiled_of, declaration_of, with_classes
from plait._encoding.spec.split_columns import refuse_mixed_records
from plait._input.reading import Scan


@dataclass(frozen=True)
class Build:
    """One call of `prepare`, with its inputs scanned. A table is a source, or a prepared dataset."""

    spec: Spec
    name: str
    source: Scan
    tables: Mapping[str, Scan | RecordSet]
    skip: bool
    part_records: int
    executor: Executor | None
    fast: bool
    today: datetime.date

    @cached_property
    def key(self) -> str:
        """Of all that decides the store's bytes, which `executor` and `fast` do not."""
        return fingerprint(self._columns_key, self._fingerprints)

    @cached_property
    def classes(self) -> Found:
        """Finding them reads the whole source, which only a new store needs."""
        return self._find_classes(self._chunks())

    def _find_classes(self, chunks: Iterator[Sequence[Any]]) -> Found:
        return find_classes(self.spec.fields, compiled_of(self.spec), chunks, self.source.class_lists)

    def _chunks(self) -> Iterator[Sequence[Any]]:
        """The first is small, since every call of `prepare` reads it."""
        for piece in self.source.slices():
            for chunk in piece.chunks():
                yield from filter(None, [chunk.records[:SAMPLE], chunk.records[SAMPLE:]])

    @cached_property
    def _columns_key(self) -> str:
        """Of all that decides its columns, which the options that draw or lay out do not."""
        stored = keys.as_stored(declaration_of(self.spec))
        first_classes = self._find_classes(islice(self._chunks(), 1))  # a Dataset's records do not show all its classes
        options = self.skip, self.part_records, *first_classes.items()
        return fingerprint(VERSION, REVISION, self._date, self._data_fingerprint, stored, *options)

    @cached_property
    def _date(self) -> str | None:
        return self.today.isoformat() if compiled_of(self.spec).reads_today else None

    @cached_property
    def _fingerprints(self) -> dict[str, str]:
        return {"data": self._data_fingerprint, "spec": keys.fingerprint_of(declaration_of(self.spec))}

    @property
    def _data_fingerprint(self) -> str:
        return fingerprint(self.source.digest, self._table_digests)

    @property
    def _table_digests(self) -> dict[str, str]:
        return {name: _digest(table) for name, table in self.tables.items()}

    def write(self, staged: StagedSnapshot) -> None:
        other = find_store(self._columns_key, staged.folder, other_than=self.key)
        classes = other.manifest.about.get("classes", {}) if other else self.classes
        spec = with_classes(self.spec, classes)
        saving.save(declaration_of(spec), staged.staging / SPEC)
        if other:
            columns = {name: Streamed.of(values) for name, values in other.columns.items()}
            self._publish(staged, other.manifest.about, columns, [other.mapped(LISTING).data])
        else:
            self._encode(staged, spec, classes)

    def _encode(self, staged: StagedSnapshot, spec: Spec, classes: Found) -> None:
        """`spec` has the `classes` that were found."""
        spec_key = keys.fingerprint_of(declaration_of(spec))
        key, saved_spec = fingerprint(VERSION, REVISION, self._date, spec_key), staged.staging / SPEC
        job = Job(key, staged.parts, spec, saved_spec, spec_key, self.skip, self.fast, self.today)
        joined = {name: self._table(job, name, staged) for name in self.tables}
        job = replace(job, key=fingerprint(key, self._table_digests, self.part_records), tables=joined)
        parts, noted = self._parts(job, self.source, self.name)
        refuse_mixed_records(self.name, noted)

        tally = NoteCounts()
        for name, table in joined.items():
            _add_notes_of_table(tally, name, NoteCounts(table.rows.notes["noted"]))
        for note, total, records in noted:
            tally.add(note, total, records)
        rows, reusable = [table.rows for table in joined.values()], [each for each in joined.values() if each.key]
        about = {
            "revision": REVISION,
            "date": self._date,
            "choices": compiled_of(spec).choice_tokens,
            "noted": list(tally),
            "summary": _summary(parts, self.source.dropped),
            "skipped_in_tables": sum(table.notes["skipped"] for table in rows),
            "holds": [self._columns_key, *(table.key for table in reusable)],
            "tables": {table.key: tables.entry_to_keep(table.rows) for table in reusable},
            **({"classes": classes} if classes else {}),
        }
        columns = _joined_columns(rows, parts)
        for table in reusable:
            columns |= tables.columns_to_keep(table.key, table.rows)
        self._publish(staged, about, columns, _listing(rows, parts))

    def _parts(self, job: Job, scan: Scan, name: str) -> tuple[list[PartFile], NoteCounts]:
        with progress(f"Tokenizing {name}", scan.size) as advance:
            parts = run(job, scan.slices(), self.executor, advance)
        tally = NoteCounts()
        for first_record, part in zip(_first_records(parts), parts, strict=True):
            for note, total, records in NoteCounts(part.notes["noted"]):
                tally.add(note, total, records, first_record)
        parts = [part for part in parts if part.notes["records"]]
        _check_usable(parts, scan, name)
        return parts, tally

    def _table(self, job: Job, name: str, staged: StagedSnapshot) -> JoinedTable:
        table, key = self.tables[name], ""
        if isinstance(table, RecordSet):
            streams = tables.streams_held(self.spec, name, table)
            found = tables.prepared_rows(self.spec, name, table, streams)
        else:
            records = (record for piece in table.slices() for chunk in piece.chunks() for record in chunk.records)
            streams = table_streams(compiled_of(self.spec), name, list(islice(records, SAMPLE)))
            key = self._table_key(name, table, streams) if streams else ""  # with no tokens, none is worth keeping
            if other := key and find_store(key, staged.folder, other_than=self.key):
                found = tables.kept_rows(other, key)
            else:
                job = replace(job, key=fingerprint(job.key, name, streams), table=name, streams=streams)
                parts, noted = self._parts(job, table, f"the table {show(name)}")
                notes = {"skipped": _reasons(parts).total(), "noted": list(noted)}
                found = tables.TableRows(join(parts, parts[0]), notes)

        stem = staged.parts / fingerprint(job.key, name, _digest(table), self.part_records)
        with progress(f"Indexing the table {show(name)}"):
            rows = write_part(stem.with_suffix(".rows"), *found)
            lookup, twins = index_table(dict(rows))
            if twins:
                first, second = (_origin(table, name, row) for row in sorted(twins))
                raise RecordError(str(second), None, f"has the same id as {first}", "Give each row its own id")
            columns = {column: Streamed.of(values) for column, values in lookup.items()}
            return JoinedTable(rows, write_part(stem.with_suffix(".lookup"), columns), streams, key)

    def _table_key(self, name: str, table: Scan, streams: tuple[str, ...]) -> str:
        """Of all that decides the table's rows, which the records and their own fields do not."""
        compiled, declaration = compiled_of(self.spec), declaration_of(self.spec)
        nodes = {path: compiled.all_streams[path.replace("/", ".")] for path in streams}
        fields = {
            path: [
                keys.field_as_stored(field_at(declaration, path.replace("/", "."))),
                node.where.new_tokens if node.is_prompt else None,
            ]
            for path, node in nodes.items()
        }
        groups = [group.name for group in compiled.groups if group.table == name]
        reading = compiled.adapter and compiled.adapter.name, groups, raw_columns(compiled, name, streams)
        return fingerprint(VERSION, REVISION, "table", table.digest, fields, reading, self.skip)

    def _publish(
        self,
        staged: StagedSnapshot,
        about: dict[str, Any],
        columns: Mapping[str, Streamed],
        listing: Iterator[Bytes] | list[Bytes],
    ) -> None:
        spec_key = keys.fingerprint_of(declaration_of(with_classes(self.spec, about.get("classes", {}))))
        about = about | {"fingerprints": self._fingerprints | {"spec": spec_key}}
        with progress("Writing the store"):
            staged.publish(self.key, about, columns, {LISTING: listing})
        offer(staged.folder, about["holds"])


def _digest(table: Scan | RecordSet) -> str:
    if isinstance(table, Scan):
        return table.digest
    return fingerprint(table.fingerprints["data"], keys.as_stored(declaration_of(table.spec)))


def _add_notes_of_table(tally: NoteCounts, table: str, noted: NoteCounts) -> None:
    """A table's rows are no records, so their notes come without examples."""
    for note, total, _ in noted:
        tally.add(note._replace(kind=f"{note.kind}, in the table {show(table)}"), total, [])


def _first_records(parts: Sequence[PartFile]) -> list[int]:
    return list(accumulate((part.notes["records"] for part in parts), initial=0))[:-1]


def _reasons(parts: Sequence[PartFile]) -> Counter[str]:
    return sum((Counter(part.notes["reasons"]) for part in parts), Counter())


def _usable_count(parts: Sequence[PartFile]) -> int:
    return sum(part.notes["records"] for part in parts) - _reasons(parts).total()


def _summary(parts: Sequence[PartFile], dropped: int) -> dict[str, Any]:
    reasons, cut = _reasons(parts), sum(int(np.count_nonzero(part[IS_CUT] & part[IS_USABLE])) for part in parts)
    counts = {"kept": _usable_count(parts) - cut, "cut": cut, "skipped": reasons.total(), "dropped": dropped}
    return counts | {"reasons": dict(reasons.most_common())}


def _joined_columns(table_rows: Sequence[PartFile], parts: Sequence[PartFile]) -> dict[str, Streamed]:
    """The tables come first, since the records point at their rows by number."""
    pieces = [*table_rows, *parts]
    names = (name for piece in pieces for name in piece if not tables.is_of_the_table_alone(name))
    usable = (first + np.flatnonzero(part[IS_USABLE]) for first, part in zip(_first_records(parts), parts, strict=True))
    return {**join(pieces, names), ROWS: Streamed(np.dtype(np.int64), (_usable_count(parts),), usable)}


def _listing(table_rows: Sequence[PartFile], parts: Sequence[PartFile]) -> Iterator[Bytes]:
    for first, part in zip(_first_records(parts), parts, strict=True):
        yield listing_of(renumbered(read_listing(part[SKIPPED]), first)).data
    for table in table_rows:
        yield listing_of(record._replace(number=None) for record in read_listing(table[SKIPPED])).data


def _check_usable(parts: Sequence[PartFile], scan: Scan, name: str) -> None:
    if not parts and scan.dropped:
        raise RecordError(name, None, f"map returned nothing for all {scan.dropped:,} records", "Return the record")
    if not parts:
        raise RecordError(name, None, "holds no records", "Give a source with at least one")
    if not _usable_count(parts):
        first, records = next(read_listing(parts[0][SKIPPED])), _reasons(parts).total()
        raise RecordError(name, None, f"all {records:,} records were skipped", f"The first: {first.message[:-1]}")


def _origin(table: Scan | RecordSet, name: str, row: int) -> Origin:
    if isinstance(table, RecordSet):
        return Origin(f"the table {show(name)}", "record", row)
    for piece in table.slices():
        for chunk in piece.chunks():
            if row < len(chunk.records):
                return chunk.origin(row)
            row -= len(chunk.records)
    raise IndexError(row)

"""Building a store: the tables' parts, the records' parts, then their join. What another store holds is reused."""

from __future__ import annotations

import datetime
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

from plait._core.errors import Origin, RecordError, show
from plait._core.hashing import array_fingerprint, fingerprint
from plait._core.notes import NoteCounts
from plait._data.dataset import tables, totals
from plait._data.dataset.encoding import Job, JoinedTable
from plait._data.dataset.record_set import RecordSet
from plait._data.dataset.running import progress, run
from plait._data.dataset.stored import LISTING, SPEC
from plait._data.store.cache import find_store, offer
from plait._data.store.files import Bytes
from plait._data.store.folder import StagedSnapshot
from plait._data.store.joining import StreamedArray, join
from plait._data.store.manifest import REVISION, VERSION
from plait._data.store.parts import PartFile, write_part
from plait._encoding.fields.groups.table import index_table
from plait._encoding.spec import saving
from plait._encoding.spec.classes import FoundClasses, find_classes, with_classes
from plait._encoding.spec.compiled import CompiledSpec
from plait._encoding.spec.custom_code import code_digest
from plait._encoding.spec.custom_probe import PROBE_RECORDS, Probe, check_rules, probe_encoding
from plait._encoding.spec.declaration import stored_options_of
from plait._encoding.spec.encoders import SAMPLE, raw_columns, table_streams
from plait._encoding.spec.unread import refuse_mixed_records
from plait._input.reading import Scan


@dataclass(frozen=True)
class Build:
    """One call of `prepare`, with its inputs scanned. A table is a source, or a prepared dataset."""

    compiled: CompiledSpec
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
        """A hash of all that decides the store's bytes, which `executor` and `fast` do not."""
        return fingerprint(self._arrays_key, self._fingerprints)

    @cached_property
    def classes(self) -> FoundClasses:
        """The classes in the data. Finding them reads the whole source, which only a new store needs."""
        return self._find_classes(self._chunks())

    def _find_classes(self, chunks: Iterator[Sequence[Any]]) -> FoundClasses:
        return find_classes(self.compiled, chunks, self.source.class_lists)

    def _chunks(self) -> Iterator[Sequence[Any]]:
        """Yield the records in lists. The first list is short, since every call of `prepare` reads it."""
        for slice_ in self.source.slices():
            for chunk in slice_.chunks():
                yield from filter(None, [chunk.records[:SAMPLE], chunk.records[SAMPLE:]])

    @cached_property
    def _arrays_key(self) -> str:
        """A hash of all that decides the store's arrays, which the options that draw or lay out do not."""
        stored = self.compiled.declaration.stored_options()
        first_classes = self._find_classes(islice(self._chunks(), 1))  # a Dataset's records do not show all its classes
        options = self.skip, self.part_records, *first_classes.items(), *self._custom_digests, *self._named_files
        return fingerprint(VERSION, REVISION, self._date, self._data_fingerprint, stored, *options)

    @property
    def _named_files(self) -> list[str]:
        """Hashes of the files that records name, with their paths, which a store holds."""
        scans = [self.source, *(table for table in self.tables.values() if isinstance(table, Scan))]
        return [own for scan in scans for own in scan.named_files]

    @cached_property
    def _custom_digests(self) -> list[str]:
        """Hashes that change when one of the user's own fields would store something else."""
        if not self.compiled.custom_nodes:
            return []
        check_rules(self.compiled, self._probe_records, self.today)
        # After that trial, since a field may fill a cache of its own when it first runs.
        return [*self._probe.results, *(code_digest(kind, with_state=True) for kind in self._probe.code)]

    @cached_property
    def _probe_records(self) -> Sequence[Any]:
        """The records that the user's own fields are tried on."""
        records = next(self._chunks(), [])[:PROBE_RECORDS] if self.compiled.custom_nodes else []
        return [record for record in records if isinstance(record, Mapping)]

    @cached_property
    def _probe(self) -> Probe:
        return probe_encoding(self.compiled, self._probe_records, self.today)

    @cached_property
    def _date(self) -> str | None:
        return self.today.isoformat() if self.compiled.reads_today else None

    @cached_property
    def _fingerprints(self) -> dict[str, str]:
        return {"data": self._data_fingerprint, "spec": self.compiled.declaration.fingerprint()}

    @property
    def _data_fingerprint(self) -> str:
        return fingerprint(self.source.digest, self._table_digests)

    @property
    def input_fingerprint(self) -> str:
        """A hash of the input that is the same whether a table is given as its file, or was prepared from that."""
        tables = {
            name: fingerprint(table.digest, {}) if isinstance(table, Scan) else table.input_fingerprint
            for name, table in self.tables.items()
        }
        return fingerprint(self.source.digest, tables)

    @property
    def _table_digests(self) -> dict[str, str]:
        return {name: _digest(table) for name, table in self.tables.items()}

    def write(self, staged: StagedSnapshot) -> None:
        """Copy the arrays of a store that has the same ones under another spec, or else encode the source."""
        other = find_store(self._arrays_key, staged.folder, other_than=self.key)
        classes = other.manifest.about.get("classes", {}) if other else self.classes
        compiled = with_classes(self.compiled, classes)
        saving.save(compiled.declaration._asdict(), staged.staging / SPEC)
        if other:
            arrays = {name: StreamedArray.of(values) for name, values in other.arrays.items()}
            self._publish(staged, other.manifest.about, arrays, [other.mapped(LISTING).data])
        else:
            self._encode(staged, compiled, classes)

    def _encode(self, staged: StagedSnapshot, compiled: CompiledSpec, classes: FoundClasses) -> None:
        """Encode the tables and the records, and publish the store. `compiled` has the `classes` that were found."""
        digests = *self._custom_digests, *self._named_files
        key = fingerprint(VERSION, REVISION, self._date, compiled.declaration.fingerprint(), *digests)
        job = self._job(staged, compiled, key)
        joined = {name: self._table(job, name, staged) for name in self.tables}
        job = replace(job, key=fingerprint(key, self._table_digests, self.part_records), tables=joined)
        parts, noted = self._parts(job, self.source, self.name)
        refuse_mixed_records(self.name, noted)

        counts = NoteCounts()
        for name, table in joined.items():
            _add_notes_of_table(counts, name, NoteCounts(table.rows.about["noted"]))
        for note, total, records in noted:
            counts.add(note, total, records)
        rows, reusable = [table.rows for table in joined.values()], [each for each in joined.values() if each.key]
        about = {
            "revision": REVISION,
            "date": self._date,
            "choices": compiled.choice_tokens,
            "noted": list(counts),
            "summary": totals.summary_of(parts, self.source.dropped),
            "skipped_in_tables": sum(table.about["skipped"] for table in rows),
            "holds": [self._arrays_key, *(table.key for table in reusable)],  # `find_store` looks for these
            "tables": {table.key: tables.entry_to_keep(table.rows) for table in reusable},
            **({"classes": classes} if classes else {}),
            **({"own_fields": self._own_fields(parts)} if compiled.custom_nodes else {}),
        }
        arrays = totals.joined_arrays(rows, parts)
        for table in reusable:
            arrays |= tables.arrays_to_keep(table.key, table.rows)
        self._publish(staged, about, arrays, totals.joined_listing(rows, parts))

    def _job(self, staged: StagedSnapshot, compiled: CompiledSpec, key: str) -> Job:
        return Job(
            key=key,
            parts=staged.parts,
            compiled=compiled,
            saved_spec=staged.staging / SPEC,
            spec_fingerprint=compiled.declaration.fingerprint(),
            skip=self.skip,
            fast=self.fast,
            today=self.today,
            probe_records=self._probe_records,
            probe=self._probe,
        )

    def _own_fields(self, parts: Sequence[PartFile]) -> dict[str, Any]:
        """Hash the code of the user's fields, and the content that it stored, which the input alone does not decide."""
        names = sorted(
            {name for part in parts for name in part for node in self.compiled.custom_nodes if node.owns(name)}
        )
        planned_by = [name for name in names if name.endswith((".key", ".lengths"))]
        content = array_fingerprint(*(part[name] for name in planned_by for part in parts if name in part))
        return {"code": list(self._probe.code.values()), "content": content}

    def _parts(self, job: Job, scan: Scan, name: str) -> tuple[list[PartFile], NoteCounts]:
        """Run the job on every slice. Return the parts that have records, and the notes of all."""
        with progress(f"Tokenizing {name}", scan.size) as advance:
            parts = run(job, scan.slices(), self.executor, advance)
        counts = NoteCounts()
        for first_record, part in zip(totals.first_records(parts), parts, strict=True):
            for note, total, records in NoteCounts(part.about["noted"]):
                counts.add(note, total, records, first_record)
        parts = [part for part in parts if part.about["records"]]
        totals.require_usable(parts, scan, name)
        return parts, counts

    def _table(self, job: Job, name: str, staged: StagedSnapshot) -> JoinedTable:
        """Find or encode a table's rows, and index them by id."""
        table, key = self.tables[name], ""
        if isinstance(table, RecordSet):
            streams = tables.streams_held(self.compiled, name, table)
            found = tables.prepared_rows(self.compiled, name, table, streams)
        else:
            records = (record for slice_ in table.slices() for chunk in slice_.chunks() for record in chunk.records)
            streams = table_streams(self.compiled, name, list(islice(records, SAMPLE)))
            key = self._table_key(name, table, streams) if streams else ""  # with no tokens, none is worth keeping
            if other := key and find_store(key, staged.folder, other_than=self.key):
                found = tables.kept_rows(other, key)
            else:
                job = replace(job, key=fingerprint(job.key, name, streams), table=name, streams=streams)
                parts, noted = self._parts(job, table, f"the table {show(name)}")
                about = {"skipped": totals.skip_reasons(parts).total(), "noted": list(noted)}
                found = tables.TableRows(join(parts, parts[0]), about)

        stem = staged.parts / fingerprint(job.key, name, _digest(table), self.part_records)
        with progress(f"Indexing the table {show(name)}"):
            rows = write_part(stem.with_suffix(".rows"), *found)
            lookup, same_id = index_table(dict(rows))
            if same_id:
                first, second = (_origin(table, name, row) for row in sorted(same_id))
                raise RecordError(str(second), None, f"has the same id as {first}", "Give each row its own id")
            arrays = {array: StreamedArray.of(values) for array, values in lookup.items()}
            return JoinedTable(rows, write_part(stem.with_suffix(".lookup"), arrays), streams, key)

    def _table_key(self, name: str, table: Scan, streams: tuple[str, ...]) -> str:
        """Hash all that decides the table's rows, which the records and their own fields do not."""
        compiled, fields = self.compiled, {}
        for path in streams:
            node = compiled.all_streams[path.replace("/", ".")]
            fields[path] = [stored_options_of(node.field), node.where.new_tokens if node.is_prompt else None]
        groups = [group.name for group in compiled.groups if group.table == name]
        adapter = compiled.adapter.name if compiled.adapter else None
        reading = adapter, groups, raw_columns(compiled, name, streams)
        return fingerprint(VERSION, REVISION, "table", table.digest, fields, reading, self.skip, *table.named_files)

    def _publish(
        self,
        staged: StagedSnapshot,
        about: dict[str, Any],
        arrays: Mapping[str, StreamedArray],
        listing: Iterator[Bytes] | list[Bytes],
    ) -> None:
        spec_key = with_classes(self.compiled, about.get("classes", {})).declaration.fingerprint()
        fingerprints = self._fingerprints | {"spec": spec_key}
        if "own_fields" in about:  # so that a loader's state fits no store with other lengths
            fingerprints["data"] = fingerprint(fingerprints["data"], about["own_fields"]["content"])
        about = about | {"fingerprints": fingerprints, "input": self.input_fingerprint}
        with progress("Writing the store"):
            staged.publish(self.key, about, arrays, {LISTING: listing})
        offer(staged.folder, about["holds"])


def _digest(table: Scan | RecordSet) -> str:
    if isinstance(table, Scan):
        return table.digest
    return fingerprint(table.fingerprints["data"], table.spec._compiled.declaration.stored_options())


def _add_notes_of_table(counts: NoteCounts, table: str, noted: NoteCounts) -> None:
    """Count a table's notes without examples, since its rows are no records."""
    for note, total, _ in noted:
        counts.add(note._replace(kind=f"{note.kind}, in the table {show(table)}"), total, [])


def _origin(table: Scan | RecordSet, name: str, row: int) -> Origin:
    if isinstance(table, RecordSet):
        return Origin(f"the table {show(name)}", "record", row)
    for slice_ in table.slices():
        for chunk in slice_.chunks():
            if row < len(chunk.records):
                return chunk.origins[row]
            row -= len(chunk.records)
    raise IndexError(row)

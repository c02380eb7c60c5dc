"""From one slice of the input to its arrays, and a worker's job, which writes those as one part on disk."""

from __future__ import annotations

import datetime
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from plait._core.arrays import concatenate
from plait._core.errors import Origin, RecordError, SourceFault, StoreError
from plait._core.hashing import fingerprint
from plait._core.notes import NoteCounts
from plait._core.ragged import Array
from plait._data.dataset.stored import read_spec
from plait._data.dataset.summary import Skipped, listing_of
from plait._data.store.joining import StreamedArray
from plait._data.store.parts import PartFile, read_part, write_part
from plait._encoding.fields.groups.table import StoredTable
from plait._encoding.spec.compiled import CompiledSpec
from plait._encoding.spec.custom_probe import Probe, probe_encoding
from plait._encoding.spec.encoders import Encoder, TableEncoder
from plait._input.reading import Chunk, Slice

SKIPPED = "/skipped"  # a part's own listing, whose numbers count from the part's first record


class BadRecord(NamedTuple):
    """A record that is skipped. Its `error` does not yet say where it is."""

    number: int
    origin: Origin
    reason: str
    error: RecordError

    def skipped(self, origin: Origin) -> Skipped:
        error = RecordError(str(origin), self.error.field, self.error.problem, self.error.cure)
        return Skipped(self.number, error.where, error.field, self.reason, str(error))


class EncodedChunks(NamedTuple):
    """The arrays of a slice's records, and what became of those. `start` says where the first one is."""

    arrays: dict[str, Array]
    records: int
    start: str | None
    bad: list[BadRecord]
    notes: NoteCounts


def encode_chunks(
    encoder: Encoder | TableEncoder,
    chunks: Iterable[Chunk],
    *,
    skip: bool,
    locate: Callable[[Origin], Origin] | None = None,
    advance: Callable[[int], None] = lambda size: None,
) -> EncodedChunks:
    """Encode a slice's chunks with a new encoder. `locate` completes the origin of a record that stops the run."""
    arrays, bad, counts = [], list[BadRecord](), NoteCounts()
    records, start = 0, None
    for chunk in chunks:
        encoded = encoder.encode(chunk.records)
        for index, fault in encoded.faults.items():
            origin = chunk.origins[index]
            if isinstance(fault, SourceFault) or not (skip or fault.expected):
                raise fault.at(locate(origin) if locate else origin)
            error = fault.at("", search=not bad)  # once a slice, for a misspelt column
            bad.append(BadRecord(records + index, origin, fault.reason, error))
        for index, note in chunk.notes:
            counts.add(note, 1, [index] if chunk.records else [], records)
        for note, indices in encoded.notes.items():
            counts.add(note, len(indices), indices, records)
        if chunk.records:
            start = start or str(chunk.origins[0])
        arrays.append(encoded.arrays)
        records += len(chunk.records)
        advance(chunk.size)
    return EncodedChunks(concatenate(arrays or [encoder.encode([]).arrays]), records, start, bad, counts)


class JoinedTable(NamedTuple):
    rows: PartFile
    lookup: PartFile
    streams: tuple[str, ...]
    key: str  # under which a store keeps the rows for the next, or "" if it does not


@dataclass(frozen=True)
class Job:
    """What all parts of one input share.

    Attributes:
        key: A hash of everything but the slice that decides a part's content.
        parts: The folder that they are written to.
        probe: What the user's own fields make of the `probe_records` in the main process.
        table, streams: The table that the input is, if it is one, and the streams to encode from it.
    """

    key: str
    parts: Path
    compiled: CompiledSpec | None
    saved_spec: Path
    spec_fingerprint: str
    skip: bool
    fast: bool
    today: datetime.date
    probe_records: Sequence[Any]
    probe: Probe
    table: str | None = None
    streams: tuple[str, ...] = ()
    tables: Mapping[str, JoinedTable] = field(default_factory=dict)

    def for_sending(self) -> Job:
        """Leave out the spec. Its tokenizers are megabytes, so each other process reads it from disk, once."""
        return replace(self, compiled=None)

    def run(self, number: int, slice_: Slice, advance: Callable[[int], None] = lambda size: None) -> PartFile:
        """Encode one slice into a part, unless an earlier run has left that part."""
        if not self.parts.is_dir():
            raise StoreError(
                f"A worker cannot see {self.parts}. Give out a folder that all workers share, under the same path."
            )
        path = self.parts / f"{number}-{fingerprint(self.key, slice_.digest)}.part"
        part = read_part(path)
        if part is None or not self._may_reuse(part, slice_):
            return self._encode(slice_, path, advance)
        advance(slice_.size)
        return part

    def _may_reuse(self, part: PartFile, slice_: Slice) -> bool:
        if not part.about["reasons"]:
            return True
        # Its listing names files and lines, which are no part of the content and may have changed.
        first_chunk = next(chunk for chunk in slice_.chunks() if chunk.records)
        return self.skip and part.about["start"] == str(first_chunk.origins[0])

    def _encode(self, slice_: Slice, path: Path, advance: Callable[[int], None]) -> PartFile:
        encoded = encode_chunks(self._encoder(), slice_.chunks(), skip=self.skip, advance=advance)
        arrays = encoded.arrays | {SKIPPED: listing_of(record.skipped(record.origin) for record in encoded.bad)}
        reasons = Counter(record.reason for record in encoded.bad)
        about = {"records": encoded.records, "start": encoded.start, "reasons": reasons, "noted": list(encoded.notes)}
        return write_part(path, {name: StreamedArray.of(array) for name, array in arrays.items()}, about)

    def _encoder(self) -> Encoder | TableEncoder:
        compiled = self.compiled or self._spec_in_a_worker()
        if self.table is not None:
            return TableEncoder(compiled, self.table, self.streams, fast=self.fast)
        tables = {
            name: StoredTable({**table.rows, **table.lookup}, table.streams) for name, table in self.tables.items()
        }
        return Encoder(compiled, tables, self.today, fast=self.fast)

    def _spec_in_a_worker(self) -> CompiledSpec:
        compiled = _read_spec(self.saved_spec, self.spec_fingerprint, tuple(self.probe.code))
        if difference := self.probe.difference(probe_encoding(compiled, self.probe_records, self.today)):
            raise StoreError(f"{difference}. If the code has changed, restart the workers.")
        return compiled


@lru_cache(maxsize=2)
def _read_spec(folder: Path, expected: str, custom_classes: tuple[type, ...]) -> CompiledSpec:
    """Read a spec once for each process, and again if one of its classes has been defined anew."""
    compiled = read_spec(folder)._compiled
    if compiled.declaration.fingerprint() != expected:  # or this task has outlived its run, and another spec is saved
        raise StoreError(f"A worker reads the spec in {folder} differently. Install the same plait on all workers.")
    return compiled

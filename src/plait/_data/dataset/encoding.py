"""A worker's job: from one slice of the input to one part on disk."""

from __future__ import annotations

import datetime
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from plait._core.arrays import concatenate
from plait._core.errors import SourceFault, StoreError
from plait._core.hashing import fingerprint
from plait._core.notes import NoteCounts
from plait._data.dataset.summary import Skipped, listing_of
from plait._data.store.joining import Streamed
from plait._data.store.parts import PartFile, read_part, write_part
from plait._encoding.fields.table import StoredTable
from plait._encoding.spec import Spec
from plait._encoding.spec.encoders import Encoder, TableEncoder
from plait._encoding.spec.keys import fingerprint_of
from plait._encoding.spec.spec import compiled_of, declaration_of, hold_tokenizers
from plait._input.reading import Slice

SKIPPED = "/skipped"  # a part's own listing, whose numbers count from the part's first record


class JoinedTable(NamedTuple):
    rows: PartFile
    lookup: PartFile
    streams: tuple[str, ...]
    key: str  # under which a store keeps the rows for the next, or "" if it does not


@dataclass(frozen=True)
class Job:
    """What all parts of one input share. `key` covers everything but the slice that decides a part's content."""

    key: str
    parts: Path
    spec: Spec | None
    saved_spec: Path
    spec_fingerprint: str
    skip: bool
    fast: bool
    today: datetime.date
    table: str | None = None
    streams: tuple[str, ...] = ()
    tables: Mapping[str, JoinedTable] = field(default_factory=dict)

    def for_sending(self) -> Job:
        """Tokenizers are megabytes, so other processes read the spec from disk, once each."""
        return replace(self, spec=None)

    def run(self, number: int, piece: Slice, advance: Callable[[int], None] = lambda size: None) -> PartFile:
        if not self.parts.is_dir():
            raise StoreError(
                f"A worker cannot see {self.parts}. Give out a folder that all workers share, under the same path."
            )
        path = self.parts / f"{number}-{fingerprint(self.key, piece.digest)}.part"
        part = read_part(path)
        if part is None or not self._may_reuse(part, piece):
            return self._encode(piece, path, advance)
        advance(piece.size)
        return part

    def _may_reuse(self, part: PartFile, piece: Slice) -> bool:
        if not part.notes["reasons"]:
            return True
        # Its listing names files and lines, which are no part of the content and may have changed.
        return self.skip and part.notes["start"] == str(
            next(chunk for chunk in piece.chunks() if chunk.records).origin(0)
        )

    def _encode(self, piece: Slice, path: Path, advance: Callable[[int], None]) -> PartFile:
        encoder = self._encoder()
        chunks, skipped, tally = [], list[Skipped](), NoteCounts()
        records, start = 0, None
        for chunk in piece.chunks():
            encoded = encoder.encode(chunk.records)
            for index, fault in encoded.faults.items():
                if isinstance(fault, SourceFault) or not (self.skip or fault.expected):
                    raise fault.at(chunk.origin(index))
                error = fault.at(chunk.origin(index), search=not skipped)  # once a part, for a misspelt column
                skipped.append(Skipped(records + index, error.where, fault.field, fault.reason, str(error)))
            for index, note in chunk.notes:
                tally.add(note, 1, [index] if chunk.records else [], records)
            for note, indices in encoded.notes.items():
                tally.add(note, len(indices), indices, records)
            if chunk.records:
                start = start or str(chunk.origin(0))
            chunks.append(encoded.columns)
            records += len(chunk.records)
            advance(chunk.size)
        columns = concatenate(chunks or [encoder.encode([]).columns])
        columns[SKIPPED] = listing_of(skipped)
        reasons = Counter(record.reason for record in skipped)
        notes = {"records": records, "start": start, "reasons": reasons, "noted": list(tally)}
        return write_part(path, {name: Streamed.of(column) for name, column in columns.items()}, notes)

    def _encoder(self) -> Encoder | TableEncoder:
        spec = self.spec or _read_spec(self.saved_spec, self.spec_fingerprint)
        if self.table is not None:
            return TableEncoder(compiled_of(spec), self.table, self.streams, fast=self.fast)
        tables = {
            name: StoredTable({**table.rows, **table.lookup}, table.streams) for name, table in self.tables.items()
        }
        return Encoder(compiled_of(spec), tables, self.today, fast=self.fast)


@lru_cache(maxsize=2)
def _read_spec(folder: Path, expected: str) -> Spec:
    spec = Spec.from_pretrained(folder)
    hold_tokenizers(spec)
    if (
        fingerprint_of(declaration_of(spec)) != expected
    ):  # or this task has outlived its run, and the next has saved another spec
        raise StoreError(f"A worker reads the spec in {folder} differently. Install the same plait on all workers.")
    return spec

"""Raw files as shards: each slice is parsed and tokenized when a loader comes to it."""

from __future__ import annotations

import datetime
from collections import Counter
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any

from plait._core.errors import Origin
from plait._core.ragged import Array
from plait._data.dataset.encoding import BadRecord, encode_chunks
from plait._data.dataset.summary import Skipped
from plait._data.streaming.shards import EncodedSlice, Shard, Shards
from plait._encoding.spec import Spec
from plait._encoding.spec.encoders import Encoder
from plait._input.reading import SourceLike
from plait._input.reading.files.finding import find_files
from plait._input.reading.files.ranges import RangedFile
from plait._input.reading.sections import Access, FileSlice, LineOffset
from plait._input.reading.source import ReadRequest, Source


class FileShards(Shards):
    needs_workers = True

    def __init__(self, source: SourceLike, spec: Spec, *, skip: bool, fast: bool, slice_bytes: int) -> None:
        import os
        from pathlib import Path

        self.spec, self._skip, self._fast, self._slice_bytes = spec, skip, fast, slice_bytes
        self._source = source if isinstance(source, Source) else Source(source)  # type: ignore[arg-type]
        given: Any = self._source.path
        found = find_files([given] if isinstance(given, str | os.PathLike) else given, self._request, Path())
        self._files = [
            RangedFile(each.name, each.path, partition=each.partition, size=Path(each.path).stat().st_size)
            for each in found
        ]
        self._access: dict[int, Access] = {}
        self.options = {"on_error": "skip" if skip else "raise", "slice_bytes": slice_bytes}
        counts = [max(1, -(-file.size // slice_bytes)) for file in self._files]
        self.shards = [
            Shard(file.name, file.size, "", 1 if file.compression else count, count, bool(file.compression))
            for file, count in zip(self._files, counts, strict=True)
        ]

    @property
    def compiled(self) -> Any:  # type: ignore[override]
        return self.spec._compiled

    @property
    def _request(self) -> ReadRequest:
        return ReadRequest(self._source, self.compiled.source_columns(), 4096, self._slice_bytes)

    def read(self, shard: int, section: int, sections: int) -> Generator[Any, None, None]:
        file = self._files[shard]
        if shard not in self._access:
            self._access[shard] = Access.of(file, self._request)
        yield from self._access[shard].slices(file, self._request, section, sections)

    def encode(self, raw: FileSlice, today: datetime.date) -> EncodedSlice:
        chunks, dropped = raw.parse(self._request)
        encoder = Encoder(self.compiled, {}, today, fast=self._fast)
        encoded = encode_chunks(encoder, chunks, skip=self._skip, locate=raw.offset.moved if raw.offset else None)
        origins = [origin for chunk in chunks for origin in chunk.origins]
        places = _Places(origins, raw.offset, encoded.bad)
        reasons = Counter(record.reason for record in encoded.bad)
        return EncodedSlice(encoded.arrays, places.origins, None, reasons, dropped, list(encoded.notes), places.skipped)


@dataclass(frozen=True)
class _Places:
    listed: Sequence[Origin]
    offset: LineOffset | None
    bad: Sequence[BadRecord]

    def origins(self, records: Array) -> list[Origin]:
        return [self._moved(self.listed[record]) for record in records.tolist()]

    def skipped(self) -> list[Skipped]:
        return [record.skipped(self._moved(record.origin)) for record in self.bad]

    def _moved(self, origin: Origin) -> Origin:
        return self.offset.moved(origin) if self.offset else origin

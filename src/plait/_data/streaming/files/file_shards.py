"""Reading the slices of raw files, and encoding them in memory."""

from __future__ import annotations

import datetime
import pickle
from collections import Counter
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from plait._core.errors import Origin, RecordError, SpecError
from plait._core.ragged import Array
from plait._data.dataset.encoding import BadRecord, encode_chunks
from plait._data.dataset.summary import Skipped
from plait._data.dataset.table_store import TableStore
from plait._data.streaming.files.sample import OwnFieldTrial
from plait._data.streaming.files.table_rows import with_table_rows
from plait._data.streaming.shards import EncodedSlice, Shard, Shards
from plait._encoding.spec import Spec
from plait._encoding.spec.encoders import Encoder
from plait._input.reading import Chunk, Source
from plait._input.reading.files.names import TOKEN_SUFFIXES
from plait._input.reading.listing import ListedFile
from plait._input.reading.sections import Access, FileSlice, LineOffset, read_request


class FileShards(Shards):
    """Each file is a shard. A raw slice is the number of its shard and a `FileSlice`."""

    def __init__(
        self,
        spec: Spec,
        sources: Sequence[Source],
        files: Sequence[ListedFile],
        tables: Mapping[str, TableStore],
        own_fields: OwnFieldTrial,
        options: Mapping[str, Any],
        *,
        skip: bool,
        fast: bool,
        slice_bytes: int,
    ) -> None:
        self.spec, self.compiled, self.options = spec, spec._compiled, options
        self.shards = [
            Shard(file.name, file.size, digest, sections, slices, slices > sections)
            for file, _, digest, (sections, slices) in files
        ]
        self.needs_workers = not all(each.file.suffix in TOKEN_SUFFIXES for each in files)
        self._sources, self._files, self._table_stores, self._own_fields = sources, files, tables, own_fields
        self._skip, self._fast, self._slice_bytes = skip, fast, slice_bytes
        self._requests = [read_request(source, self.compiled.source_columns(), slice_bytes) for source in sources]
        self._tables = {name: store.table() for name, store in tables.items()}
        self._access: dict[int, Access] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        for source in self._sources:
            _require_sendable(source)
        arguments = self.spec, self._sources, self._files, self._table_stores, self._own_fields, self.options
        make = partial(FileShards, *arguments, skip=self._skip, fast=self._fast, slice_bytes=self._slice_bytes)
        return _unpickled, (self.spec, self._own_fields, make)

    def read(self, shard: int, section: int, sections: int) -> Generator[tuple[int, FileSlice], None, None]:
        file, request = self._files[shard].file, self._requests[self._files[shard].source]
        try:
            if shard not in self._access:
                self._access[shard] = Access.of(file, request)
            for slice_ in self._access[shard].slices(file, request, section, sections):
                yield shard, slice_
        except OSError as error:
            problem = f"the file cannot be read ({str(error.strerror).lower()})"
            raise RecordError(file.name, None, problem, "Check the file and its disk, and run again") from error

    def encode(self, raw: tuple[int, FileSlice], today: datetime.date) -> EncodedSlice:
        listed, slice_ = self._files[raw[0]], raw[1]
        chunks, dropped = slice_.parse(self._requests[listed.source])
        encoder = Encoder(self.compiled, self._tables, today, fast=self._fast)
        encoded = encode_chunks(encoder, chunks, skip=self._skip, locate=slice_.offset.moved if slice_.offset else None)
        places = _Places.of(listed.file.name, chunks, slice_.offset, encoded.bad)
        return EncodedSlice(
            with_table_rows(self.compiled, encoded.arrays, self._tables),
            places.origins,
            reasons=Counter(record.reason for record in encoded.bad),
            dropped=dropped,
            notes=list(encoded.notes),
            skipped=places.skipped,
        )


@dataclass(frozen=True)
class _Places:
    """Where a slice's records stand in their file: their origins as two columns, which pickle quickly."""

    file: str
    units: Sequence[str]
    numbers: Array
    offset: LineOffset | None
    bad: Sequence[BadRecord]

    @classmethod
    def of(cls, file: str, chunks: Sequence[Chunk], offset: LineOffset | None, bad: Sequence[BadRecord]) -> _Places:
        origins = [origin for chunk in chunks for origin in chunk.origins]
        numbers = np.array([origin.number for origin in origins], np.int64)
        return cls(file, [origin.unit for origin in origins], numbers, offset, bad)

    def origins(self, records: Array) -> list[Origin]:
        return [self._origin(record) for record in records.tolist()]

    def skipped(self) -> list[Skipped]:
        return [record.skipped(self._origin(record.number)) for record in self.bad]

    def _origin(self, record: int) -> Origin:
        origin = Origin(self.file, self.units[record], int(self.numbers[record]))
        return self.offset.moved(origin) if self.offset else origin


def _unpickled(spec: Spec, own_fields: OwnFieldTrial, make: Callable[[], FileShards]) -> FileShards:
    own_fields.require_same(spec._compiled)
    return make()


def _require_sendable(source: Source) -> None:
    try:
        pickle.dumps(source.map)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise SpecError(
            f"With streaming=True, map runs in the loader's workers, and it cannot be sent there ({error}). "
            "Define it with def at the top level of a module, or use no workers."
        ) from error

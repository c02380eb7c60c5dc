"""Parquet. A worker reads its own row groups, and only the columns that are wanted."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from plait._core.errors import Origin, RecordError
from plait._core.hashing import fingerprint
from plait._input.limits import MAX_RECORD_BYTES, too_large
from plait._input.reading.arrow import filled, restored, typed, typings
from plait._input.reading.decoded import size_of, tables_of
from plait._input.reading.files import File
from plait._input.reading.labels import LabelNames, label_names, with_label_names
from plait._input.reading.records import within_nesting
from plait._input.reading.slices import CHUNK_BYTES, SLICE_BYTES, Chunk, Piece, RecordOrFault
from plait._input.reading.source import Request


@dataclass(frozen=True)
class _RowGroup:
    """Of the `columns`, the `watched` are only told to be filled or not, and the `typed` get their Arrow types.

    Those are undone at once, unless the records are `for_map`.
    """

    file: File
    index: int
    first_row: int
    columns: list[str]
    labels: LabelNames
    batch_rows: int
    most_records: int
    watched: list[str]
    typed: list[str]
    as_text: frozenset[str]
    has_chats: bool
    for_map: bool

    def digest(self, stream: IO[bytes], table: Any) -> str:
        state = xxhash.xxh3_128(fingerprint(self.first_row, table.schema_arrow.to_string(), self.labels).encode())
        for column in _stored_columns(table, self.index, self.columns):
            stream.seek(min(column.data_page_offset, column.dictionary_page_offset or column.data_page_offset))
            for left in range(column.total_compressed_size, 0, -CHUNK_BYTES):
                state.update(stream.read(min(left, CHUNK_BYTES)))
        return state.hexdigest()

    def batches(self, table: Any) -> Iterator[tuple[int, Any]]:
        row = self.first_row
        batches = table.iter_batches(self.batch_rows, [self.index], self.columns, use_threads=False)
        for batch in tables_of(batches, self.most_records):
            yield row, batch
            row += batch.num_rows

    def chunk(self, first_row: int, batch: Any, names: list[str]) -> list[Chunk]:
        origins = [Origin(self.file.name, "row", first_row + row) for row in range(batch.num_rows)]
        if batch.nbytes > MAX_RECORD_BYTES:
            if batch.num_rows == 1:
                return [Chunk([too_large()], origins)]
            alone = (self.chunk(first_row + row, batch.slice(row, 1), names) for row in range(batch.num_rows))
            return list(chain.from_iterable(alone))
        unread = dict.fromkeys(names)  # so that a misspelt column can be told the nearest real one
        with _explained(self.file):
            read = batch.select([name for name in batch.schema.names if name not in self.watched])
            rows = read.to_pylist() if read.num_columns else [{} for _ in range(batch.num_rows)]
            for name in self.watched:
                for row, is_filled in zip(rows, filled(batch.column(name)), strict=True):
                    row[name] = is_filled
        fields = [field for field in batch.schema if field.name in self.typed]
        if types := typings(fields, structs=self.has_chats, json_text=True):
            for row in rows:
                typed(row, types)
                row |= {} if self.for_map else restored({name: row[name] for name in types}, self.as_text)
        records: list[RecordOrFault] = [with_label_names(unread | row, self.labels) for row in rows]
        return [Chunk(within_nesting(records), origins, weight=batch.nbytes)]

    def read(self, digest: str) -> Iterator[Chunk]:
        with self.file.open() as stream, _explained(self.file):
            table = _open(stream)
            if self.index >= table.num_row_groups or self.digest(stream, table) != digest:
                raise self.file.changed()
            for row, batch in self.batches(table):
                yield from self.chunk(row, batch, table.schema_arrow.names)


def pieces(file: File, stored: IO[bytes], request: Request) -> Iterator[Piece]:
    with file.as_bytes(stored) as stream, _explained(file):
        size, table = stream.seek(0, 2), _open(stream)
        names = table.schema_arrow.names
        labels = label_names(_features(table.schema_arrow), request)
        wanted = [name for name in names if request.wants(name) or name in labels]
        watched = [name for name in names if name not in wanted and request.watches(name)]
        columns, for_map = [*wanted, *watched] or names[:1], request.wanted is None
        with_types = [name for name in wanted if for_map or name not in request.in_source.as_given]
        first_row = 0
        for index in range(table.num_row_groups):
            rows = table.metadata.row_group(index).num_rows
            if not rows:
                continue
            weight, batch_rows = size_of(stream, table.metadata, index, _stored_columns(table, index, columns))
            group = _RowGroup(
                file,
                index,
                first_row,
                columns,
                labels,
                min(batch_rows, request.most_records),
                request.most_records,
                watched,
                with_types,
                request.in_source.as_text,
                request.by_spec.has_chats,
                for_map,
            )
            digest, share = group.digest(stream, table), size / table.metadata.num_rows
            if file.sliceable and rows <= request.most_records and weight <= SLICE_BYTES:
                yield Piece(partial(group.read, digest), digest, rows, weight, int(rows * share), False)
            else:  # Parquet cannot seek to a row, so each worker would decode this group from its start
                for row, batch in group.batches(table):
                    read, count = partial(group.chunk, row, batch, names), batch.num_rows
                    yield Piece(read, fingerprint(digest, row, count), count, batch.nbytes, int(count * share), True)
            first_row += rows


def features_in(file: File) -> dict[str, Any]:
    """What `datasets` noted of the columns, if it wrote the file."""
    with file.open() as stored, file.as_bytes(stored) as stream, _explained(file):
        return _features(_open(stream).schema_arrow)


def _open(stream: IO[bytes]) -> Any:
    return pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)  # or it holds a whole row group


def _features(schema: Any) -> dict[str, Any]:
    try:
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    except (TypeError, LookupError, ValueError):
        return {}


def _stored_columns(table: Any, index: int, names: list[str]) -> list[Any]:
    """A nested column is stored as one column a leaf."""
    group = table.metadata.row_group(index)
    prefixes = tuple(f"{name}." for name in names)
    leaves = map(group.column, range(group.num_columns))
    return [leaf for leaf in leaves if f"{leaf.path_in_schema}.".startswith(prefixes)]


@contextmanager
def _explained(file: File) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        problem = f"the file cannot be read as Parquet ({str(error).strip().rstrip('.')})"
        raise RecordError(file.name, None, problem, "Copy it again, or give it the ending of its format") from error

"""Parquet. A worker reads its own row groups, and only the columns that are wanted."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import xxhash

from plait._core.errors import Origin, RecordError
from plait._core.hashing import fingerprint
from plait._input.limits import MAX_RECORD_BYTES, too_large
from plait._input.reading.files.opening import File
from plait._input.reading.formats.arrow import (
    LabelNames,
    filled_cells,
    label_names,
    marked,
    restored,
    type_markers,
    with_label_names,
)
from plait._input.reading.json_text import within_nesting
from plait._input.reading.number_arrays import arrow_cells
from plait._input.reading.slices import CHUNK_BYTES, CHUNK_RECORDS, SLICE_BYTES, Chunk, Piece, RecordOrFault, runs
from plait._input.reading.source import ReadRequest

_VALUE_BYTES = 8
_ROWS_OF_UNKNOWN_SIZE = 8


@dataclass(frozen=True)
class _RowGroup:
    """One row group of a file, and how to read it.

    Attributes:
        columns: The columns to read.
        batch_rows: How many rows to decode at once.
        watched: The columns of which it only matters whether they have a value.
        with_types: The columns whose values are marked with their Arrow types.
        as_arrays: The columns whose lists of numbers become NumPy arrays.
        for_map: Whether the records go to `map`. If not, marked values are restored at once.
    """

    file: File
    index: int
    first_row: int
    columns: list[str]
    labels: LabelNames
    batch_rows: int
    most_records: int
    watched: list[str]
    with_types: list[str]
    as_text: frozenset[str]
    has_chats: bool
    for_map: bool
    as_arrays: list[str]

    def digest(self, stream: IO[bytes], parquet: Any) -> str:
        """Hash the stored bytes of the columns, without decoding them."""
        state = xxhash.xxh3_128(fingerprint(self.first_row, parquet.schema_arrow.to_string(), self.labels).encode())
        for column in _stored_columns(parquet, self.index, self.columns):
            stream.seek(min(column.data_page_offset, column.dictionary_page_offset or column.data_page_offset))
            for left in range(column.total_compressed_size, 0, -CHUNK_BYTES):
                state.update(stream.read(min(left, CHUNK_BYTES)))
        return state.hexdigest()

    def batches(self, parquet: Any) -> Iterator[tuple[int, Any]]:
        """Decode the group in batches, each with the number of its first row."""
        row = self.first_row
        batches = parquet.iter_batches(self.batch_rows, [self.index], self.columns, use_threads=False)
        for batch in _joined_batches(batches, self.most_records):
            yield row, batch
            row += batch.num_rows

    def chunk(self, first_row: int, batch: Any, names: list[str]) -> list[Chunk]:
        """Turn a batch into records. `names` are all the file's columns."""
        origins = [Origin(self.file.name, "row", first_row + row) for row in range(batch.num_rows)]
        if batch.nbytes > MAX_RECORD_BYTES:
            if batch.num_rows == 1:
                return [Chunk([too_large()], origins)]
            alone = (self.chunk(first_row + row, batch.slice(row, 1), names) for row in range(batch.num_rows))
            return list(chain.from_iterable(alone))
        unread = dict.fromkeys(names)  # so that an error can suggest the nearest real column
        with explained(self.file):
            read = batch.select([name for name in batch.schema.names if name not in (*self.watched, *self.as_arrays)])
            rows = read.to_pylist() if read.num_columns else [{} for _ in range(batch.num_rows)]
            for name in self.watched:
                for row, is_filled in zip(rows, filled_cells(batch.column(name)), strict=True):
                    row[name] = is_filled
            for name in self.as_arrays:
                for row, cell in zip(rows, arrow_cells(batch.column(name)), strict=True):
                    row[name] = cell
        fields = [field for field in batch.schema if field.name in self.with_types]
        if types := type_markers(fields, structs=self.has_chats, json_text=True):
            for row in rows:
                marked(row, types)
                if not self.for_map:
                    row |= restored({name: row[name] for name in types}, self.as_text)
        records: list[RecordOrFault] = [with_label_names(unread | row, self.labels) for row in rows]
        return [Chunk(within_nesting(records), origins, weight=batch.nbytes)]

    def read(self, digest: str) -> Iterator[Chunk]:
        """Read the group in a worker. Refuse it if it differs from what the driver hashed."""
        with self.file.open() as stream, explained(self.file):
            parquet = open_parquet(stream)
            if self.index >= parquet.num_row_groups or self.digest(stream, parquet) != digest:
                raise self.file.changed()
            for row, batch in self.batches(parquet):
                yield from self.chunk(row, batch, parquet.schema_arrow.names)


def pieces(file: File, stored: IO[bytes], request: ReadRequest) -> Iterator[Piece]:
    with file.as_bytes(stored) as stream, explained(file):
        size = stream.seek(0, os.SEEK_END)
        parquet = open_parquet(stream)
        names = parquet.schema_arrow.names
        for group, rows, weight in row_groups(file, stream, parquet, request, range(parquet.num_row_groups)):
            digest = group.digest(stream, parquet)
            share = size / parquet.metadata.num_rows
            if file.sliceable and rows <= request.most_records and weight <= SLICE_BYTES:
                yield Piece(partial(group.read, digest), digest, rows, weight, int(rows * share), False)
            else:  # Parquet cannot seek to a row, so each worker would decode this group from its start
                for row, batch in group.batches(parquet):
                    read = partial(group.chunk, row, batch, names)
                    count = batch.num_rows
                    yield Piece(read, fingerprint(digest, row, count), count, batch.nbytes, int(count * share), True)


def row_groups(
    file: File, stream: IO[bytes], parquet: Any, request: ReadRequest, indices: range
) -> Iterator[tuple[_RowGroup, int, int]]:
    """Yield each of these row groups that has rows, with their number and their likely bytes once decoded."""
    names, metadata = parquet.schema_arrow.names, parquet.metadata
    labels = label_names(features_of_schema(parquet.schema_arrow), request)
    wanted = [name for name in names if request.wants(name) or name in labels]
    watched = [name for name in names if name not in wanted and request.watches(name)]
    columns = [*wanted, *watched] or names[:1]
    for_map = request.wanted is None
    with_types = [name for name in wanted if for_map or name not in request.in_source.as_given]
    as_arrays = [name for name in wanted if name in request.in_source.as_arrays and not for_map]
    first_row = sum(metadata.row_group(index).num_rows for index in range(indices.start))
    for index in indices:
        rows = metadata.row_group(index).num_rows
        if not rows:
            continue
        weight, batch_rows = _decoded_size(stream, metadata, index, _stored_columns(parquet, index, columns))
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
            as_arrays,
        )
        yield group, rows, weight
        first_row += rows


def features_in(file: File) -> dict[str, Any]:
    """Return the features that `datasets` saved in the file, if that library wrote it."""
    with file.open() as stored, file.as_bytes(stored) as stream, explained(file):
        return features_of_schema(open_parquet(stream).schema_arrow)


def open_parquet(stream: IO[bytes], metadata: Any = None) -> Any:
    # With its defaults, pyarrow would hold a whole row group.
    return pq.ParquetFile(stream, metadata=metadata, buffer_size=1 << 20, pre_buffer=False)


def features_of_schema(schema: Any) -> dict[str, Any]:
    try:
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    except (TypeError, LookupError, ValueError):
        return {}


def _stored_columns(parquet: Any, index: int, names: list[str]) -> list[Any]:
    """Return the metadata of these columns in a row group. A nested column has an entry for each of its leaves."""
    group = parquet.metadata.row_group(index)
    prefixes = tuple(f"{name}." for name in names)
    leaves = map(group.column, range(group.num_columns))
    return [leaf for leaf in leaves if f"{leaf.path_in_schema}.".startswith(prefixes)]


@contextmanager
def explained(file: File) -> Iterator[None]:
    """Turn pyarrow's errors into a RecordError that names the file."""
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeError) as error:
        problem = f"the file cannot be read as Parquet ({str(error).strip().rstrip('.')})"
        raise RecordError(file.name, None, problem, "Copy it again, or give it the ending of its format") from error


def _decoded_size(stream: IO[bytes], metadata: Any, index: int, leaves: Sequence[Any]) -> tuple[int, int]:
    """Return a row group's likely bytes once decoded, and how many of its rows are always safe to decode at once.

    Parquet stores a repeated value once, so the decoded size may be thousands of times the stored size.
    """
    likely = most = sum(max(leaf.total_uncompressed_size, _VALUE_BYTES * leaf.num_values) for leaf in leaves)
    texts = [leaf for leaf in leaves if leaf.physical_type == "BYTE_ARRAY"]
    for leaf in texts:
        if leaf.has_dictionary_page and leaf.num_values * leaf.total_uncompressed_size > CHUNK_BYTES:
            lengths = _dictionary_lengths(stream, metadata, index, leaf.path_in_schema)
            likely = max(likely, int(leaf.num_values * (pc.mean(lengths).as_py() or 0)))
            most += leaf.num_values * (pc.max(lengths).as_py() or 0)
    rows = min(CHUNK_RECORDS, metadata.row_group(index).num_rows * CHUNK_BYTES // max(most, 1))
    if any("DELTA_BYTE_ARRAY" in leaf.encodings for leaf in texts):  # a value may repeat all of the value before it
        rows = min(rows, _ROWS_OF_UNKNOWN_SIZE)
    return likely, max(rows, 1)


def _joined_batches(batches: Iterator[Any], most_records: int) -> Iterator[Any]:
    """Join small batches into tables of up to a chunk's size."""
    plain = map(_without_dictionaries, batches)
    for run in runs(plain, lambda batch: (batch.num_rows, batch.nbytes), min(most_records, CHUNK_RECORDS), CHUNK_BYTES):
        yield pa.Table.from_batches(run)


def _dictionary_lengths(stream: IO[bytes], metadata: Any, index: int, path: str) -> Any:
    """Return the lengths of a column's dictionary entries. The first row with a value brings the whole dictionary."""
    file = pq.ParquetFile(stream, metadata=metadata, read_dictionary=[path], buffer_size=1 << 20, pre_buffer=False)
    for batch in file.iter_batches(_ROWS_OF_UNKNOWN_SIZE, [index], [path], use_threads=False):
        for values in (values for column in batch.columns for values in _dictionaries(column)):
            if len(values):
                return pc.binary_length(values)
    return pa.array([0])


def _dictionaries(array: Any) -> Iterator[Any]:
    if isinstance(array, pa.DictionaryArray):
        yield array.dictionary
    elif isinstance(array, pa.StructArray):
        yield from (values for inner in array.flatten() for values in _dictionaries(inner))
    elif hasattr(array, "values"):
        yield from _dictionaries(array.values)


def _without_dictionaries(batch: Any) -> Any:
    """Decode the columns of categories, which hold each value once and so hide their size."""
    if not any(pa.types.is_dictionary(field.type) for field in batch.schema):
        return batch
    columns = [each.dictionary_decode() if isinstance(each, pa.DictionaryArray) else each for each in batch.columns]
    fields = [field.with_type(column.type) for field, column in zip(batch.schema, columns, strict=True)]
    return pa.RecordBatch.from_arrays(columns, schema=pa.schema(fields))

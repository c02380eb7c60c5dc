"""Parquet by its decoded size, which may be thousands of times what the file holds."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from plait._input.reading.slices import CHUNK_BYTES, CHUNK_RECORDS, runs

_VALUE_BYTES = 8
_ROWS_OF_UNKNOWN_SIZE = 8


class Size(NamedTuple):
    """A row group's `likely` bytes, and how many `rows` can be decoded at once, whichever values they repeat."""

    likely: int
    rows: int


def size_of(stream: IO[bytes], metadata: Any, index: int, leaves: Sequence[Any]) -> Size:
    likely = most = sum(max(leaf.total_uncompressed_size, _VALUE_BYTES * leaf.num_values) for leaf in leaves)
    texts = [leaf for leaf in leaves if leaf.physical_type == "BYTE_ARRAY"]
    for leaf in texts:
        if leaf.has_dictionary_page and leaf.num_values * leaf.total_uncompressed_size > CHUNK_BYTES:
            lengths = _dictionary_lengths(stream, metadata, index, leaf.path_in_schema)
            likely = max(likely, int(leaf.num_values * (pc.mean(lengths).as_py() or 0)))
            most += leaf.num_values * (pc.max(lengths).as_py() or 0)
    rows = min(CHUNK_RECORDS, metadata.row_group(index).num_rows * CHUNK_BYTES // max(most, 1))
    if any("DELTA_BYTE_ARRAY" in leaf.encodings for leaf in texts):  # each value repeats any part of the one before
        rows = min(rows, _ROWS_OF_UNKNOWN_SIZE)
    return Size(likely, max(rows, 1))


def tables_of(batches: Iterator[Any], most_records: int) -> Iterator[Any]:
    """Small batches, joined up to a chunk's size."""
    plain = map(_without_dictionaries, batches)
    for run in runs(plain, lambda batch: (batch.num_rows, batch.nbytes), min(most_records, CHUNK_RECORDS), CHUNK_BYTES):
        yield pa.Table.from_batches(run)


def _dictionary_lengths(stream: IO[bytes], metadata: Any, index: int, path: str) -> Any:
    """The first row that has a value brings the whole dictionary."""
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
    """A column of categories has each value once, and so hides its size."""
    if not any(pa.types.is_dictionary(field.type) for field in batch.schema):
        return batch
    columns = [each.dictionary_decode() if isinstance(each, pa.DictionaryArray) else each for each in batch.columns]
    fields = [field.with_type(column.type) for field, column in zip(batch.schema, columns, strict=True)]
    return pa.RecordBatch.from_arrays(columns, schema=pa.schema(fields))

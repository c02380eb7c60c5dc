"""Parquet for streaming: a section is some row groups, and a large row group gives several pieces."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from plait._input.reading.files.opening import File
from plait._input.reading.files.ranges import RangedFile
from plait._input.reading.formats.arrow import class_lists
from plait._input.reading.formats.parquet import explained, features_of_schema, open_parquet, row_groups
from plait._input.reading.slices import Piece
from plait._input.reading.source import ReadRequest


def pieces(file: RangedFile, request: ReadRequest, section: int, sections: int) -> Iterator[Piece]:
    """Yield a section's rows, decoded. Sizes are estimates from the file, since pyarrow's own differ by version."""
    with _opened(file) as (stream, parquet):
        groups, names = parquet.num_row_groups, parquet.schema_arrow.names
        indices = range(groups * section // sections, groups * (section + 1) // sections)
        named = File(file.name, "")  # a piece needs no more, and a file system may be slow to unpickle
        for group, rows, weight in row_groups(named, stream, parquet, request, indices):
            most = min(_rows_in_piece(rows, weight, request), request.most_records)
            limited = replace(group, batch_rows=min(group.batch_rows, most), most_records=most)
            for row, batch in limited.batches(parquet):
                share = weight * batch.num_rows // rows
                yield Piece(partial(limited.chunk, row, batch, names), "", batch.num_rows, share, 0, True)


def groups_and_pieces(file: RangedFile, request: ReadRequest) -> tuple[int, float]:
    """Return the number of row groups, and about how many full pieces they make, going by the first group."""
    with _opened(file) as (stream, parquet):
        for _, rows, weight in row_groups(file, stream, parquet, request, range(parquet.num_row_groups)):
            most = min(_rows_in_piece(rows, weight, request), request.most_records)
            return parquet.num_row_groups, parquet.metadata.num_rows / most
    return 1, 1


def declared_classes(file: RangedFile) -> list[list[str]]:
    with _opened(file) as (_, parquet):
        return class_lists(features_of_schema(parquet.schema_arrow))


def _rows_in_piece(rows: int, weight: int, request: ReadRequest) -> int:
    return max(1, rows * request.most_bytes // max(weight, 1))


@contextmanager
def _opened(file: RangedFile) -> Iterator[tuple[Any, Any]]:
    with file.open_seekable() as stream, explained(file):
        footer = _footer_of(file)
        parquet = open_parquet(stream, footer[0] if footer else None)
        footer[:] = [parquet.metadata]
        yield stream, parquet


@lru_cache(maxsize=32)
def _footer_of(file: RangedFile) -> list[Any]:
    """Return the list that holds the file's metadata once it has been read."""
    return []

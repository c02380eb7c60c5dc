"""A reader for each format, and the choice among them. A reader turns an open file into pieces of records.

json_files   JSON Lines, and JSON arrays.
csv_files    CSV and TSV. `csv_headers` finds their delimiter and their header.
parquet      Parquet. `arrow` handles the types that it shares with `datasets`.
             `parquet_sections` reads it for streaming.
conll        A word and its tags on each line. `conll_columns` tells which cell is which.
text_files   A document on each line.
tokens/      Token ids, in Megatron's files or in flat arrays.
objects      Lists, datasets and the results of `map`, which are no files.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from typing import IO

from plait._core.errors import RecordError
from plait._core.hashing import fingerprint
from plait._input.reading.files.names import FORMATS, Partition
from plait._input.reading.files.opening import File
from plait._input.reading.formats import conll, csv_files, json_files, text_files, tokens
from plait._input.reading.slices import Chunk, Piece
from plait._input.reading.source import ReadRequest

Reader = Callable[[File, IO[bytes], ReadRequest], Iterator[Piece]]

_BINARY_SUFFIXES = {
    *("arrow", "avro", "feather", "npz", "ods", "orc", "pickle", "pkl", "pt", "xls", "xlsx"),
    *("7z", "br", "lz4", "lzma", "rar", "snappy", "tar", "tgz", "zip"),
}
_OPENS_JSON = re.compile(r'(\[\s*)?\{\s*"')


def file_pieces(file: File, size: int, request: ReadRequest) -> Generator[Piece, None, None]:
    """Read a file into pieces, whose sizes add up to `size`."""
    reader = reader_of(file, request)
    with file.open() as stored:
        previous = None  # held back, since the last piece takes all that is left of `size`
        done = 0
        for piece in reader(file, stored, request):
            if previous:
                yield previous
                done += previous.size
            piece = in_partition(piece, file)
            own_size = stored.tell() - done if file.compression else piece.size
            previous = piece._replace(size=max(0, min(own_size, size - done)))
        if previous:
            yield previous._replace(size=size - done)


def in_partition(piece: Piece, file: File) -> Piece:
    if not file.partition:
        return piece
    read = partial(_with_partition, piece.read, file.partition)
    return piece._replace(read=read, digest=fingerprint(piece.digest, file.partition))


def _with_partition(read: Callable[[], Iterable[Chunk]], partition: Partition) -> Iterator[Chunk]:
    """Give each record the columns of its file's partition that it lacks."""
    for chunk in read():
        for record in chunk.records:
            if isinstance(record, dict):
                record |= {name: value for name, value in partition if record.get(name) is None}
        yield chunk


def reader_of(file: File, request: ReadRequest) -> Reader:
    """Choose a reader by the file's ending, the layout that the spec reads, and the file's start."""
    kind = FORMATS.get(file.suffix)
    if tokens.holds_tokens(file, request):
        return tokens.pieces
    if file.suffix in _BINARY_SUFFIXES:
        cure = "Save it as JSON Lines, CSV or Parquet, or load it yourself and pass the records"
        raise RecordError(file.name, None, f"plait does not read .{file.suffix} files", cure)
    if request.source.columns is not None and kind in ("json", "parquet"):
        problem = "columns= names the cells of a CSV or TSV file, but this file names its own columns"
        raise RecordError(file.name, None, problem, "Leave it out, and give columns other names with rename=")
    if kind == "parquet":
        from plait._input.reading.formats import parquet  # pyarrow takes long to import

        return parquet.pieces
    if kind != "json" and (reader := _headerless_reader(file, request)):
        return reader
    if kind in ("delimited", "conll") or request.source.columns is not None:
        return csv_files.pieces
    head = file.head(request.source.encoding)
    if kind is None and not head.lstrip().startswith(("{", "[")):
        return csv_files.pieces
    return json_files.line_pieces if json_files.is_json_lines(head) else json_files.value_pieces


def _headerless_reader(file: File, request: ReadRequest) -> Reader | None:
    """Return the reader of CoNLL or of plain text, or None if the file is a table or JSON."""
    wanted = request.in_source
    has_names = request.source.columns is not None
    if FORMATS.get(file.suffix) == "conll" and (wanted.layout == "conll" or not has_names):
        return conll.pieces
    if wanted.layout not in ("lines", "conll") or file.suffix == "csv":
        return None
    head = file.head(request.source.encoding).lstrip()
    if _OPENS_JSON.match(head):
        return None
    if wanted.layout == "lines":
        return None if has_names or file.suffix in FORMATS else text_files.pieces
    return None if not has_names and conll.is_table(head, wanted) else conll.pieces

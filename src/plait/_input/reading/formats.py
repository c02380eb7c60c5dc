"""Which reader a file gets."""

from __future__ import annotations

import re
from collections.abc import Callable, Generator, Iterator
from typing import IO

from plait._core.errors import RecordError
from plait._input.reading import conll, delimited, json_lines, json_values, lines
from plait._input.reading.endings import FORMATS
from plait._input.reading.files import File
from plait._input.reading.partitions import with_partition
from plait._input.reading.slices import Piece
from plait._input.reading.source import Request

Reader = Callable[[File, IO[bytes], Request], Iterator[Piece]]

_BINARY_SUFFIXES = {
    *("arrow", "avro", "feather", "npy", "npz", "ods", "orc", "pickle", "pkl", "pt", "xls", "xlsx"),
    *("7z", "br", "lz4", "lzma", "rar", "snappy", "tar", "tgz", "zip"),
}
_OPENS_JSON = re.compile(r'(\[\s*)?\{\s*"')


def file_pieces(file: File, size: int, request: Request) -> Generator[Piece, None, None]:
    """The file's pieces, whose sizes add up to `size`."""
    reader = _reader(file, request)
    with file.open() as stored:
        held, given = None, 0
        for piece in reader(file, stored, request):
            if held:
                yield held
                given += held.size
            if file.partition:
                piece = with_partition(piece, file.partition)
            held = piece._replace(
                size=max(0, min(stored.tell() - given if file.compression else piece.size, size - given))
            )
        if held:
            yield held._replace(size=size - given)


def _reader(file: File, request: Request) -> Reader:
    kind = FORMATS.get(file.suffix)
    if file.suffix in _BINARY_SUFFIXES:
        cure = "Save it as JSON Lines, CSV or Parquet, or load it yourself and pass the records"
        raise RecordError(file.name, None, f"plait does not read .{file.suffix} files", cure)
    if request.source.columns is not None and kind in ("json", "parquet"):
        problem = "columns= names the cells of a CSV or TSV file, but this file names its own columns"
        raise RecordError(file.name, None, problem, "Leave it out, and give columns other names with rename=")
    if kind == "parquet":
        from plait._input.reading import parquet  # pyarrow takes long to import

        return parquet.pieces
    if kind != "json" and (plain := _plain_reader(file, request)):
        return plain
    if kind in ("delimited", "conll") or request.source.columns is not None:
        return delimited.pieces
    head = file.head(request.source.encoding)
    if kind is None and not head.lstrip().startswith(("{", "[")):
        return delimited.pieces
    return json_lines.pieces if json_values.is_one_a_line(head) else json_values.pieces


def _plain_reader(file: File, request: Request) -> Reader | None:
    """For the files without a header that the recipe reads. Any other with such a name is a table, or JSON."""
    wanted, has_names = request.in_source, request.source.columns is not None
    if FORMATS.get(file.suffix) == "conll" and (wanted.layout == "conll" or not has_names):
        return conll.pieces
    if wanted.layout not in ("lines", "conll") or file.suffix == "csv":
        return None
    head = file.head(request.source.encoding).lstrip()
    if _OPENS_JSON.match(head):
        return None
    if wanted.layout == "lines":
        return None if has_names or file.suffix in FORMATS else lines.pieces
    return None if not has_names and conll.is_table(head, wanted) else conll.pieces

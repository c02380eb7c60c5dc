"""Files of token ids. Each document becomes a record whose text is a `TokenDocument`.

arrays      Ids in a file, and their type: from a header, or from the ids themselves.
flat        Documents that end at the tokenizer's end token.
megatron    Documents that an index file lists.
documents   From some documents' ids to a chunk of records.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import IO

from plait._core.errors import RecordError
from plait._input.reading.files.names import TOKEN_SUFFIXES
from plait._input.reading.files.opening import File
from plait._input.reading.files.ranges import RangedFile
from plait._input.reading.formats.tokens.arrays import HEAD_BYTES, flat_array, is_text
from plait._input.reading.formats.tokens.flat import FlatTokens
from plait._input.reading.formats.tokens.megatron import MegatronTokens
from plait._input.reading.slices import CHUNK_RECORDS, Piece
from plait._input.reading.source import ReadRequest

TokenFile = FlatTokens | MegatronTokens
"""Its `section` yields the documents of one section, in runs of about so many bytes."""

_MOST_BYTES_WITHOUT_RANGES = 16 << 20  # since each range then takes all the bytes before it


def holds_tokens(file: File, request: ReadRequest) -> bool:
    """Tell whether a file is meant as token ids. A file of text may end in .bin too."""
    if file.suffix == "idx" and request.by_spec.vocabulary:
        cure = f"Pass {file.name.rpartition('.')[0]}.bin, whose index plait finds by itself"
        raise RecordError(file.name, None, "this is an index, which holds no records", cure)
    if file.suffix != "bin" or file.index:
        return file.suffix in TOKEN_SUFFIXES
    with file.open() as stored, file.as_bytes(stored) as stream:
        return not is_text(stream.read(HEAD_BYTES))


def open_tokens(file: File, request: ReadRequest) -> TokenFile:
    """Read the file's header or its index's, and refuse what the request cannot take."""
    vocabulary, source = request.by_spec.vocabulary, request.source
    if vocabulary is None:
        problem = f"this spec does not read .{file.suffix} files. Only recipes.pretraining does, as token ids"
        cure = "Save it as JSON Lines, CSV or Parquet, or load it yourself and pass the records"
        raise RecordError(file.name, None, problem, cure)
    for option in ("map", "rename", "drop", "columns", "encoding", "quoting"):
        if getattr(source, option) not in (None, [], (), {}):
            problem = f"{option}= acts on text and columns, and this file holds token ids"
            raise RecordError(file.name, None, problem, "Give it a Source of its own, without options")
    if file.compression:
        raise RecordError(file.name, None, "a file of token ids is read by ranges", "Decompress it first")
    data = _ranged(file)
    if not data.has_size or (data.size > _MOST_BYTES_WITHOUT_RANGES and not data.is_seekable):
        problem = "token ids are streamed by ranges, which this file's server or archive does not give"
        raise RecordError(file.name, None, problem, "Download or unpack it, or leave out streaming=True")
    if file.index:
        return MegatronTokens.of(data, _ranged(file.index), vocabulary)
    head = data.read_range(0, HEAD_BYTES)
    return FlatTokens.of(flat_array(data, head, vocabulary), head, vocabulary)


def pieces(file: File, stored: IO[bytes], request: ReadRequest) -> Iterator[Piece]:
    for documents in open_tokens(file, request).section(0, 1, request.most_bytes):
        for run in documents.runs(min(request.most_records, CHUNK_RECORDS)):
            yield run.piece(run.digest)


def _ranged(file: File) -> RangedFile:
    if isinstance(file, RangedFile):
        return file
    with file.open() as stored:
        return RangedFile(file.name, file.path, file.system, size=stored.seek(0, os.SEEK_END))

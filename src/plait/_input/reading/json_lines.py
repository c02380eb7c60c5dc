"""JSON Lines. The driver only finds the line ends; workers parse."""

from __future__ import annotations

import codecs
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO

import xxhash

from plait._core.errors import Fault, Origin
from plait._input.limits import MAX_RECORD_BYTES, is_too_large, too_large
from plait._input.reading.files import File, is_utf8
from plait._input.reading.records import parse_all, wrong_encoding
from plait._input.reading.slices import CHUNK_BYTES, CHUNK_RECORDS, Chunk, Piece, runs
from plait._input.reading.source import Request

_BLANK = b" \t\r\n\x1a" + codecs.BOM_UTF8  # files joined with `cat` keep their marks, and DOS ends one with ^Z


def pieces(file: File, stored: IO[bytes], request: Request) -> Iterator[Piece]:
    if is_utf8(request.source.encoding):
        with file.as_bytes(stored) as stream:
            yield from _pieces(file, stream.read, request, carried=not file.sliceable)
    else:
        with file.as_text(stored, request.source.encoding) as text:
            yield from _pieces(file, lambda count: text.read(count).encode(), request, carried=True)


def _pieces(file: File, read: Callable[[int], bytes], request: Request, *, carried: bool) -> Iterator[Piece]:
    start, number = 0, 1
    most_lines = min(request.most_records, CHUNK_RECORDS)
    for lines in runs(_lines(file, read), lambda line: (1, len(line)), most_lines, CHUNK_BYTES):
        data = b"".join(lines)
        if records := sum(1 for line in lines if line.lstrip(_BLANK)):
            digest = _digest(data, number)
            if carried:
                parse = partial(_parse, file.name, number, data)
            else:
                parse = partial(_read_range, file, number, start, len(data), digest)
            yield Piece(parse, digest, records, len(data), len(data), carried)
        start, number = start + len(data), number + len(lines)


def _lines(file: File, read: Callable[[int], bytes]) -> Iterator[bytes]:
    """Unlike a string, bytes split at LF, CRLF and CR alone, and never at a U+2028 inside a record."""
    rest, done = b"", 0
    while block := read(max(1 << 16, min(len(rest), MAX_RECORD_BYTES // 4))):
        lines = (rest + block).splitlines(keepends=True)
        if is_too_large(lines[0]):
            raise too_large().at(file.line(done + 1))
        rest = lines.pop()
        done += len(lines)
        yield from lines
    if rest:
        yield rest


def _digest(data: bytes, first_line: int) -> str:
    return xxhash.xxh3_128_hexdigest(data, seed=first_line)


def _read_range(file: File, first_line: int, start: int, size: int, digest: str) -> list[Chunk]:
    with file.open() as stored:
        stored.seek(start)
        data = stored.read(size)
    if _digest(data, first_line) != digest:
        raise file.changed()
    return _parse(file.name, first_line, data)


def _parse(name: str, first_line: int, data: bytes) -> list[Chunk]:
    lines = [line.lstrip(_BLANK).rstrip() for line in data.splitlines()]
    origins = [Origin(name, "line", number) for number, line in enumerate(lines, first_line) if line]
    return [Chunk(parse_all([_decode(line) for line in lines if line]), origins)]


def _decode(line: bytes) -> str | Fault:
    try:
        return line.decode()
    except UnicodeDecodeError:
        return wrong_encoding(None)

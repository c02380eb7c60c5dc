"""JSON Lines, and JSON whose records span lines: an array of records, or pretty-printed objects."""

from __future__ import annotations

import codecs
import io
import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO

import xxhash

from plait._core.errors import Fault, Origin, RecordError, show
from plait._input.limits import MAX_RECORD_BYTES, is_too_large, too_deep, too_large
from plait._input.reading.files.opening import HEAD_CHARACTERS, File, is_utf8, wrong_encoding
from plait._input.reading.json_text import Entry, carry, invalid_json, parse_all, raw_decode
from plait._input.reading.slices import CHUNK_RECORDS, Chunk, Piece, runs
from plait._input.reading.source import ReadRequest

# Files that were joined keep their byte-order marks, and DOS ends a file with ^Z.
_BLANK = b" \t\r\n\x1a" + codecs.BOM_UTF8
_SPACE = re.compile(r"[ \t\r\n\ufeff\x1a]*")
_FIRST_LINE = re.compile(r"[^\r\n]*\s*")
_LONGEST_TOKEN = 32  # a number, literal or escape this near the end of the buffer may be incomplete


def is_json_lines(head: str) -> bool:
    """Tell whether a file with this start has a record on each line, even if its first line is broken."""
    head = head.lstrip()
    first = _FIRST_LINE.match(head)
    second_line = first.end() if first else 0
    if head[:second_line].strip() in ("{", "["):
        return False
    try:
        reached = raw_decode(head)[1]
    except json.JSONDecodeError as error:
        return not head.startswith("[") and error.pos <= second_line
    except (ValueError, RecursionError):
        return not head.startswith("[")
    if head[0] == "[" and second_line == len(head) < HEAD_CHARACTERS:  # the whole file is one array on one line
        return False
    return reached <= second_line and not head[reached:second_line].strip()


def line_pieces(file: File, stored: IO[bytes], request: ReadRequest) -> Iterator[Piece]:
    """Read JSON Lines. The driver only finds the ends of the lines, and the workers parse them."""
    if is_utf8(request.source.encoding):
        with file.as_bytes(stored) as stream:
            yield from _runs_of_lines(file, stream.read, request, carried=not file.sliceable)
    else:
        with file.as_text(stored, request.source.encoding) as text:
            yield from _runs_of_lines(file, lambda count: text.read(count).encode(), request, carried=True)


def _runs_of_lines(file: File, read: Callable[[int], bytes], request: ReadRequest, *, carried: bool) -> Iterator[Piece]:
    """Make a piece of each run of lines. Unless it is `carried`, a piece only knows its range in the file."""
    start = 0
    number = 1
    most_lines = min(request.most_records, CHUNK_RECORDS)
    for lines in runs(_lines(file, read), lambda line: (1, len(line)), most_lines, request.most_bytes):
        data = b"".join(lines)
        if records := sum(1 for line in lines if line.lstrip(_BLANK)):
            digest = _digest(data, number)
            if carried:
                parse = partial(parse_lines, file.name, number, data)
            else:
                parse = partial(_read_range, file, number, start, len(data), digest)
            yield Piece(parse, digest, records, len(data), len(data), carried)
        start += len(data)
        number += len(lines)


def _lines(file: File, read: Callable[[int], bytes]) -> Iterator[bytes]:
    """Yield the lines as bytes, which split only at LF, CRLF and CR. A string would also split at U+2028."""
    rest = b""
    done = 0
    while block := read(max(1 << 16, min(len(rest), MAX_RECORD_BYTES // 4))):
        lines = _split_lines(rest + block)
        if is_too_large(lines[0]):
            raise too_large().at(file.line(done + 1))
        rest = lines.pop()
        done += len(lines)
        yield from lines
    if rest:
        yield rest


def _split_lines(data: bytes) -> list[bytes]:
    """Return the lines with their ends. `readlines` is several times quicker, but ends no line at a CR."""
    return data.splitlines(keepends=True) if b"\r" in data else io.BytesIO(data).readlines()


def _digest(data: bytes, first_line: int) -> str:
    return xxhash.xxh3_128_hexdigest(data, seed=first_line)


def _read_range(file: File, first_line: int, start: int, size: int, digest: str) -> list[Chunk]:
    """Read and parse a range of lines in a worker. Refuse it if it differs from what the driver hashed."""
    with file.open() as stored:
        stored.seek(start)
        data = stored.read(size)
    if _digest(data, first_line) != digest:
        raise file.changed()
    return parse_lines(file.name, first_line, data)


def parse_lines(name: str, first_line: int, data: bytes) -> list[Chunk]:
    lines = [line.lstrip(_BLANK).rstrip() for line in _split_lines(data)]
    origins = [Origin(name, "line", number) for number, line in enumerate(lines, first_line) if line]
    return [Chunk(parse_all([_decode(line) for line in lines if line]), origins)]


def _decode(line: bytes) -> str | Fault:
    try:
        return line.decode()
    except UnicodeDecodeError:
        return wrong_encoding(None)


def value_pieces(file: File, stored: IO[bytes], request: ReadRequest) -> Iterator[Piece]:
    """Read an array of records, or objects that follow one another."""
    with file.as_text(stored, request.source.encoding) as text:
        yield from carry(_entries(_Cursor(file, text)), request)


def _entries(cursor: _Cursor) -> Iterator[Entry]:
    if not cursor.accept("["):
        while cursor.peek():
            yield cursor.value()
            cursor.accept(",")
        return
    while not cursor.accept("]"):
        if not cursor.peek():
            raise cursor.expected("a record or ']'")
        yield cursor.value()
        if not cursor.accept(",") and cursor.peek() != "]":
            raise cursor.expected("',' or ']' after a record")
    if cursor.peek():
        raise cursor.expected("nothing after the array of records")


class _Cursor:
    """A position in JSON text. It holds little more of the text than the current value."""

    def __init__(self, file: File, text: IO[str]) -> None:
        self._file, self._text = file, text
        self._buffer = ""
        self._position = 0
        self._line = 1
        self._values = self._last_value_line = 0

    def peek(self) -> str:
        """Skip white space and return the next character, or "" at the end."""
        while True:
            space = _SPACE.match(self._buffer, self._position)
            self._advance(space.end() if space else self._position)
            if self._position < len(self._buffer) or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def accept(self, mark: str) -> bool:
        """Step over the next character if it is `mark`, and tell whether it was."""
        found = self.peek() == mark
        if found:
            self._position += 1
        return found

    def value(self) -> Entry:
        """Step over the next value, and return its origin and its text."""
        self._values += 1
        origin = self._file.line(self._line)
        if self._line == self._last_value_line:  # a whole array is often one line
            origin = Origin(origin.file, f"line {self._line}, item", self._values)
        self._last_value_line = self._line
        end = self._end_of_value(origin)
        text = self._buffer[self._position : end]
        if is_too_large(text):
            raise too_large().at(origin)
        self._advance(end)
        return origin, text

    def expected(self, what: str) -> RecordError:
        rest = self._buffer[self._position : self._position + 30]
        problem = f"this is not valid JSON (expected {what}, found {show(rest) if rest else 'the end of the file'})"
        return RecordError(str(self._file.line(self._line)), None, problem, "Mend the file, or copy it again")

    def _end_of_value(self, origin: Origin) -> int:
        while True:
            try:
                end = raw_decode(self._buffer, self._position)[1]
                if self._buffer[end - 1] == "}" or not self._near_end(end) or not self._read_more():
                    return end
            except json.JSONDecodeError as error:
                cut_short = self._near_end(error.pos) or error.msg.startswith("Unterminated")
                if cut_short and is_too_large(self._buffer[self._position :]):
                    raise too_large().at(origin) from None
                if not cut_short or not self._read_more():
                    self._advance(error.pos)
                    raise invalid_json(error).at(self._file.line(self._line)) from None
            except ValueError as error:
                raise invalid_json(error).at(origin) from None
            except RecursionError:
                raise too_deep().at(origin) from None

    def _near_end(self, position: int) -> bool:
        return position + _LONGEST_TOKEN > len(self._buffer)

    def _advance(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        """Double the buffer, so that parsing a long value again and again takes linear time. False at the end."""
        held = len(self._buffer) - self._position
        more = self._text.read(max(HEAD_CHARACTERS, min(held, MAX_RECORD_BYTES // 4)))
        if more:
            self._buffer, self._position = self._buffer[self._position :] + more, 0
        return bool(more)

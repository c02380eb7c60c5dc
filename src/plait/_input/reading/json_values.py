"""JSON whose records do not keep to one line each: an array of them, or pretty-printed objects."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import IO

from plait._core.errors import Origin, RecordError, show
from plait._input.limits import MAX_RECORD_BYTES, is_too_large, too_deep, too_large
from plait._input.reading.files import HEAD_CHARACTERS, File
from plait._input.reading.records import Entry, carry, invalid_json, raw_decode
from plait._input.reading.slices import Piece
from plait._input.reading.source import Request

_SPACE = re.compile(r"[ \t\r\n\ufeff\x1a]*")
_FIRST_LINE = re.compile(r"[^\r\n]*\s*")
_LONGEST_TOKEN = 32  # a number, literal or escape this near the end of the buffer may be incomplete


def is_one_a_line(head: str) -> bool:
    """Whether a file that starts like this is JSON Lines, perhaps with a broken first line, whatever its name."""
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
    is_all = second_line == len(head) < HEAD_CHARACTERS
    return reached <= second_line and not head[reached:second_line].strip() and not (head[0] == "[" and is_all)


def pieces(file: File, stored: IO[bytes], request: Request) -> Iterator[Piece]:
    with file.as_text(stored, request.source.encoding) as text:
        yield from carry(_entries(_Cursor(file, text)), request.most_records)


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
    """Walks through JSON text, holding little more than the value that it stands on."""

    def __init__(self, file: File, text: IO[str]) -> None:
        self._file, self._text = file, text
        self._buffer, self._position = "", 0
        self._line = 1
        self._values = self._last_value_line = 0

    def peek(self) -> str:
        """The next character that is not white space, or nothing at the end."""
        while True:
            space = _SPACE.match(self._buffer, self._position)
            self._advance(space.end() if space else self._position)
            if self._position < len(self._buffer) or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def accept(self, mark: str) -> bool:
        found = self.peek() == mark
        self._position += found
        return found

    def value(self) -> Entry:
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
        """Doubles what is held, so that parsing a long value again and again takes linear time."""
        held = len(self._buffer) - self._position
        more = self._text.read(max(HEAD_CHARACTERS, min(held, MAX_RECORD_BYTES // 4)))
        if more:
            self._buffer, self._position = self._buffer[self._position :] + more, 0
        return bool(more)

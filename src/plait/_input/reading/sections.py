"""A section of one file, read without the rest, as slices of a few records. This is the way for streaming.

A saved state names a slice by its section and its place in it. So where slices start depends only on the file's
content and on the request, and may not change in a later release.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from plait._core.errors import Origin
from plait._input.reading.files.lines import lines_before, whole_lines
from plait._input.reading.files.opening import is_utf8
from plait._input.reading.files.ranges import RangedFile
from plait._input.reading.formats import Reader, in_partition, json_files, reader_of, text_files
from plait._input.reading.json_text import carry
from plait._input.reading.reshaping.steps import Reshaping, is_word_table
from plait._input.reading.slices import Chunk, Piece, Slice, records_in
from plait._input.reading.source import ReadRequest

_LINE_PARSERS: dict[Reader, Callable[[str, int, bytes], list[Chunk]]] = {
    json_files.line_pieces: json_files.parse_lines,
    text_files.pieces: text_files.parse_lines,
}
_LINE_IN_UNIT = re.compile(r"(?<=^line )\d+")  # as in "line 3, question"


class LineOffset(NamedTuple):
    """Where a slice starts in its file. Its origins count lines from there, since nobody has read those above."""

    file: RangedFile
    position: int

    def moved(self, origin: Origin) -> Origin:
        """Return the origin as counted from the start of the file, which this may have to read."""
        above = lines_before(self.file, self.position)
        if origin.unit == "line":
            return origin._replace(number=above + origin.number)
        return origin._replace(unit=_LINE_IN_UNIT.sub(lambda line: str(above + int(line[0])), origin.unit))


@dataclass(frozen=True)
class FileSlice:
    """Some records of one file, in memory but not parsed yet. It pickles.

    Attributes:
        offset: None if the pieces' origins count from the start of the file.
        dropped: What `map` dropped, if the records are reshaped already, and else None.
    """

    pieces: list[Piece]
    offset: LineOffset | None = None
    from_arrow: bool = False
    dropped: int | None = None

    def parse(self, request: ReadRequest) -> tuple[list[Chunk], int]:
        """Return the records as the spec sees them, and the number that `map` dropped."""
        if self.dropped is not None:
            return list(Slice(self.pieces).chunks()), self.dropped
        reshaping = Reshaping(request)
        if request.source.map is None:
            pieces = list(map(reshaping.piece, self.pieces))
        else:
            entries = reshaping.entries(records_in(self.pieces), from_arrow=self.from_arrow, join_words=False)
            pieces = list(carry(entries, request))
        return list(Slice(pieces).chunks()), reshaping.dropped


class Division(NamedTuple):
    """How a file divides: into how many sections at best, and about how many slices in all."""

    sections: int
    slices: int


class Access(NamedTuple):
    """How one file is read, as its start shows."""

    reader: Reader
    is_word_table: bool

    @classmethod
    def of(cls, file: RangedFile, request: ReadRequest) -> Access:
        return cls(reader_of(file, request), is_word_table(file, request))

    def slices(
        self, file: RangedFile, request: ReadRequest, section: int, sections: int
    ) -> Generator[FileSlice, None, None]:
        """Yield a section's slices. A file that cannot be entered in the middle has them all in section 0."""
        if self.has_line_ranges(file, request):
            yield from self._line_slices(file, request, section, sections)
        elif section == 0:
            with closing(self._pieces(file, request)) as pieces:
                yield from (FileSlice([piece]) for piece in pieces)

    def has_line_ranges(self, file: RangedFile, request: ReadRequest) -> bool:
        is_plain = is_utf8(request.source.encoding) and not file.compression
        return self.reader in _LINE_PARSERS and is_plain and not self.is_word_table

    def _line_slices(self, file: RangedFile, request: ReadRequest, section: int, sections: int) -> Iterator[FileSlice]:
        start, stop = file.size * section // sections, file.size * (section + 1) // sections
        count = max(1, -((start - stop) // request.most_bytes))
        bounds = (start + (stop - start) * number // count for number in range(count + 1))
        for position, data in whole_lines(file, bounds):
            piece = Piece(partial(_LINE_PARSERS[self.reader], file.name, 1, data), "", 0, len(data), 0, True)
            yield FileSlice([in_partition(piece, file)], LineOffset(file, position) if position else None)

    def _pieces(self, file: RangedFile, request: ReadRequest) -> Generator[Piece, None, None]:
        with file.open() as stored:
            for piece in self.reader(replace(file, shared=False), stored, request):
                yield in_partition(piece, file)

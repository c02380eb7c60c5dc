"""A section of one file, read without the rest, as slices of a few records. This is the way for streaming.

A saved state names a slice by its section and its place in it. So where slices start depends only on the file's
content and on the request, and may not change in a later release.
"""

from __future__ import annotations

import codecs
import io
import re
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from math import ceil
from typing import NamedTuple

from plait._core.errors import Origin, RecordError
from plait._input.file_access import FileAccess
from plait._input.reading.files.finding import is_listing, may_be_listing
from plait._input.reading.files.lines import lines_before, whole_lines
from plait._input.reading.files.locations import Location
from plait._input.reading.files.names import FORMATS
from plait._input.reading.files.opening import is_utf8
from plait._input.reading.files.ranges import RangedFile
from plait._input.reading.formats import Reader, in_partition, json_files, reader_of, text_files, tokens
from plait._input.reading.json_text import carry
from plait._input.reading.named_files import access_in, with_access
from plait._input.reading.reshaping.steps import Reshaping, is_word_table
from plait._input.reading.slices import Chunk, Piece, Slice, records_in, runs
from plait._input.reading.source import ReadRequest, Source, Wanted

_LINE_PARSERS: dict[Reader, Callable[[str, int, bytes], list[Chunk]]] = {
    json_files.line_pieces: json_files.parse_lines,
    text_files.pieces: text_files.parse_lines,
}
_LINE_IN_UNIT = re.compile(r"(?<=^line )\d+")  # as in "line 3, question"
_MOST_RECORDS = 4096  # in a slice that is no range of bytes
_SLICES_OF_UNKNOWN_SIZE = 64
_PROBED_BYTES, _MOST_RATIO = 1 << 20, 64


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
        dropped: If the records are reshaped already, how many `map` dropped. Else None.
        file_access: If the spec reads images, what the records may read, under the name of their file.
    """

    pieces: list[Piece]
    offset: LineOffset | None = None
    from_arrow: bool = False
    dropped: int | None = None
    file_access: Mapping[str | None, FileAccess] | None = None

    def parse(self, request: ReadRequest) -> tuple[list[Chunk], int]:
        """Return the records as the spec sees them, and the number that `map` dropped."""
        if self.dropped is not None:
            return self._chunks(self.pieces), self.dropped
        reshaping = Reshaping(request)
        if request.source.map is None:
            pieces = list(map(reshaping.piece, self.pieces))
        else:
            entries = reshaping.entries(records_in(self.pieces), from_arrow=self.from_arrow, join_words=False)
            pieces = list(carry(entries, request))
        return self._chunks(pieces), reshaping.dropped

    def _chunks(self, pieces: list[Piece]) -> list[Chunk]:
        if self.file_access:
            pieces = [with_access(piece, self.file_access) for piece in pieces]
        return list(Slice(pieces).chunks())


class Division(NamedTuple):
    """How many sections suit a file, and about how many slices it has in all."""

    sections: int
    slices: int


def read_request(source: Source, wanted: Wanted, slice_bytes: int) -> ReadRequest:
    return ReadRequest(source, wanted, _MOST_RECORDS, slice_bytes)


class Access(NamedTuple):
    """How one file is read, as its start shows."""

    reader: Reader
    is_word_table: bool = False
    token_file: tokens.TokenFile | None = None

    @classmethod
    def of(cls, file: RangedFile, request: ReadRequest) -> Access:
        if may_be_listing(file.name) and is_listing(Location(file.name, file.path, file.system), file, request.source):
            problem = "this is a list of other files, but the first file with its ending holds records"
            raise RecordError(file.name, None, problem, "Pass it as a Source of its own, or leave it out")
        access = cls(reader_of(file, request))
        if access.reader is tokens.pieces:
            return cls(access.reader, token_file=tokens.open_tokens(file, request))
        return cls(access.reader, is_word_table(file, access.pieces(file, request), request))

    def estimator(self, file: RangedFile, request: ReadRequest) -> Callable[[RangedFile], Division]:
        """Return a function that guesses from its size how a file of this one's kind divides."""
        slices_per_byte = _compression_ratio(file) / request.most_bytes
        sections_per_byte = slices_per_byte if self.token_file or self._has_line_ranges(file, request) else 0
        if _is_parquet(file) and file.is_seekable and not file.compression:
            from plait._input.reading.formats import parquet_sections  # pyarrow takes long to import

            groups, slices = parquet_sections.groups_and_pieces(file, request)
            slices_per_byte = slices / file.size
            sections_per_byte = 0 if self.is_word_table else min(groups, slices) / file.size

        def division(other: RangedFile) -> Division:
            slices = _whole(other.size * slices_per_byte) if other.has_size else _SLICES_OF_UNKNOWN_SIZE
            return Division(_whole(other.size * sections_per_byte), slices)

        return division

    def slices(
        self, file: RangedFile, request: ReadRequest, section: int, sections: int
    ) -> Generator[FileSlice, None, None]:
        """Yield a section's slices. A file that cannot be entered in the middle has them all in section 0."""
        file_access: dict[str | None, FileAccess] = {}
        if request.by_spec.has_images:
            file_access[file.name] = access_in(file, tuple(map(str, request.source.may_read or ())))
        with closing(self._slices(file, request, section, sections)) as slices:
            yield from (replace(each, file_access=file_access) for each in slices)

    def _slices(
        self, file: RangedFile, request: ReadRequest, section: int, sections: int
    ) -> Generator[FileSlice, None, None]:
        if self._has_line_ranges(file, request):
            yield from self._line_slices(file, request, section, sections)
        elif self.token_file:
            for documents in self.token_file.section(section, sections, request.most_bytes):
                yield FileSlice([in_partition(documents.piece(), file)])
        elif self.is_word_table:
            yield from self._sentence_slices(file, request) if section == 0 else ()
        elif _is_parquet(file):
            pieces = self.pieces(file, request, section, sections)
            for run in runs(pieces, lambda piece: (piece.records, piece.weight), _MOST_RECORDS, request.most_bytes):
                yield FileSlice(run, from_arrow=True)
        elif section == 0:
            yield from (FileSlice([piece]) for piece in self.pieces(file, request))

    def pieces(
        self, file: RangedFile, request: ReadRequest, section: int = 0, sections: int = 1
    ) -> Generator[Piece, None, None]:
        """Yield the records as the file has them, with origins that count from its start. Only Parquet has sections."""
        if _is_parquet(file):
            from plait._input.reading.formats import parquet_sections  # pyarrow takes long to import

            yield from (in_partition(each, file) for each in parquet_sections.pieces(file, request, section, sections))
            return
        with file.open() as stored:
            yield from (in_partition(piece, file) for piece in self.reader(file, stored, request))

    def _has_line_ranges(self, file: RangedFile, request: ReadRequest) -> bool:
        is_plain = is_utf8(request.source.encoding) and not file.compression and not file.is_in_archive
        return self.reader in _LINE_PARSERS and is_plain and file.has_size and not self.is_word_table

    def _line_slices(self, file: RangedFile, request: ReadRequest, section: int, sections: int) -> Iterator[FileSlice]:
        start, stop = file.size * section // sections, file.size * (section + 1) // sections
        count = max(1, ceil((stop - start) / request.most_bytes))
        bounds = (start + (stop - start) * number // count for number in range(count + 1))
        counts_now = not start and not file.is_seekable  # counting later would download all that is above, each time
        first_line = 1
        for position, data in whole_lines(file, bounds):
            lines = data if position else data.removeprefix(codecs.BOM_UTF8)
            piece = Piece(partial(_LINE_PARSERS[self.reader], file.name, first_line, lines), "", 0, len(lines), 0, True)
            offset = LineOffset(file, position) if position and not counts_now else None
            yield FileSlice([in_partition(piece, file)], offset)
            if counts_now:
                first_line += len(lines.splitlines())

    def _sentence_slices(self, file: RangedFile, request: ReadRequest) -> Iterator[FileSlice]:
        """Reshape the rows here, since only that shows where a sentence ends, and so where a slice may."""
        reshaping, counted = Reshaping(request), 0
        rows = records_in(self.pieces(file, request))
        for piece in carry(reshaping.entries(rows, from_arrow=_is_parquet(file), join_words=True), request):
            yield FileSlice([piece], dropped=reshaping.dropped - counted)
            counted = reshaping.dropped
        if reshaping.dropped > counted:
            yield FileSlice([], dropped=reshaping.dropped - counted)


def _compression_ratio(file: RangedFile) -> float:
    """Return how many times larger the start of a file is once it is unpacked."""
    if not file.compression:
        return 1
    with file.open() as stored:
        head, size = stored.read(_PROBED_BYTES), 0
    with suppress(RecordError), file.as_bytes(io.BytesIO(head)) as unpacked:  # the head ends in the middle
        while size < _MOST_RATIO * len(head) and (block := unpacked.read(1 << 14)):
            size += len(block)
    return max(size / max(len(head), 1), 1)


def _whole(count: float) -> int:
    return max(1, ceil(round(count, 6)))  # 7.000000001 is 7


def _is_parquet(file: RangedFile) -> bool:
    return FORMATS.get(file.suffix) == "parquet"

"""Lines in a range of a file's bytes, and their numbers. A line ends at LF, CRLF or CR."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import pairwise

from plait._input.limits import MAX_RECORD_BYTES, is_too_large, too_large
from plait._input.reading.files.ranges import RangedFile

_LINE_END = re.compile(rb"\n|\r(?=[^\n])")  # a CR at the end of the buffer may be half of a CRLF
_SPARE_BYTES = 1 << 14  # read along with a range, so that its last line rarely needs a second request
_COUNTED_BYTES = 1 << 22


def whole_lines(file: RangedFile, bounds: Iterable[int]) -> Iterator[tuple[int, bytes]]:
    """For each range between two `bounds`, yield the lines that start in it, if any do, with their position."""
    with file.open_unbuffered() as stream:
        held, data = 0, b""  # `data` has the file's bytes from the position `held` on
        for start, stop in pairwise(bounds):
            if start == stop:
                continue
            # The byte before a range tells whether a line starts with it.
            held, data = max(start - 1, 0), data[max(start - 1, 0) - held :]
            if (missing := stop + 1 - held - len(data)) > 0:
                stream.seek(held + len(data))
                data += stream.read(missing + _SPARE_BYTES)
            first = _line_start(data, 0) if start else 0
            if first is None or held + first >= stop:
                continue
            while (end := _line_start(data, stop - 1 - held)) is None and held + len(data) < file.size:
                _refuse_long_line(file, held, data)
                data += stream.read(min(len(data), MAX_RECORD_BYTES // 4))
            _refuse_long_line(file, held, data[:end])
            yield held + first, data[first:end]


def _line_start(data: bytes, after: int) -> int | None:
    """Return the first index above `after` at which a line starts."""
    found = _LINE_END.search(data, after)
    return found.end() if found else None


def _refuse_long_line(file: RangedFile, position: int, data: bytes) -> None:
    if len(data) > MAX_RECORD_BYTES:
        last = data.splitlines(keepends=True)[-1]
        if is_too_large(last):
            raise too_large().at(file.line(lines_before(file, position + len(data) - len(last)) + 1))


def lines_before(file: RangedFile, position: int) -> int:
    """Count the lines above the one that starts at `position`. That reads the file from the nearest count so far."""
    known = _known_counts(file)
    start = position if position in known else max(each for each in list(known) if each < position)
    count = known[start]
    if start == position:
        return count
    with file.open_unbuffered() as stream:
        stream.seek(max(start - 1, 0))
        before = stream.read(min(start, 1))
        while start < position:
            block = stream.read(min(position - start, _COUNTED_BYTES))
            count += block.count(b"\n")
            if b"\r" in block or before == b"\r":
                count += block.count(b"\r") - (before + block).count(b"\r\n")
            start, before = start + len(block), block[-1:]
            known[start] = count
    return count


@lru_cache(maxsize=4096)
def _known_counts(file: RangedFile) -> dict[int, int]:
    """Return the number of line ends before each position up to which this process has counted."""
    return {0: 0}

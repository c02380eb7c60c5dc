"""CSV and TSV. Parsing is strict, and every cell is a string."""

from __future__ import annotations

import csv
import json
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from operator import itemgetter
from typing import IO

from plait._core.errors import Fault, Origin, RecordError, show
from plait._core.notes import Note
from plait._input.limits import MAX_RECORD_BYTES, too_large
from plait._input.reading.files.opening import File
from plait._input.reading.formats.csv_headers import Header, find_header, keys_of, without_empty_end
from plait._input.reading.json_text import Entry, carry
from plait._input.reading.slices import Piece
from plait._input.reading.source import ReadRequest

_REPEATED_HEADER = Note(
    "a row that repeats the header was left out", "Files that were joined have such rows", in_summary=True
)


def pieces(file: File, stored: IO[bytes], request: ReadRequest) -> Iterator[Piece]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_BYTES))  # the module has no limit per reader
    encoding = request.source.encoding
    header = find_header(file, file.head(encoding), request)
    if header is None:
        return
    quoted = request.source.quoting
    if quoted is None:
        quoted = (file.suffix == "csv" and header.delimiter != "\t") or _is_quoted(file, header, encoding)
    with file.as_text(stored, encoding, newline="") as text:
        yield from carry(_entries(file, _body(file, text, header), header, quoted=quoted), request)


def _body(file: File, text: IO[str], header: Header) -> Iterator[str]:
    """Yield the lines below the header."""
    return map(itemgetter(1), islice(file.numbered_lines(text), header.lines, None))


def _is_quoted(file: File, header: Header, encoding: str | None) -> bool:
    """Tell whether the whole file parses strictly with quoted cells, and not by chance.

    Two stray quotes can pair up and swallow the rows between them. So if every line is a whole row as it stands, then
    a cell of several lines, or a quote that no CSV writer would have left bare, shows that quotes are text.
    """
    width = len(header.names)
    lines: list[str] = []  # those of the current row
    rectangular = True  # whether every line would be a whole row if quotes were text
    suspect = False  # whether a row spans lines, or has a quote that no CSV writer would have left bare

    def noted(line: str) -> str:
        lines.append(line)
        return line

    with file.open() as stored, file.as_text(stored, encoding, newline="") as text:
        if not any('"' in block for block in iter(partial(text.read, 1 << 20), "")):
            return True
    with file.open() as stored, file.as_text(stored, encoding, newline="") as text:
        try:
            for cells in csv.reader(map(noted, _body(file, text, header)), delimiter=header.delimiter, strict=True):
                rectangular &= all(line.count(header.delimiter) == width - 1 for line in lines if line.strip())
                if len(lines) > 1:
                    rectangular &= width > 1
                    suspect = True
                elif '"' in lines[0]:
                    suspect |= any('"' in cell and cell.replace('"', '""') not in lines[0] for cell in cells)
                lines.clear()
        except csv.Error:
            return False
    return not (rectangular and suspect)


def _entries(file: File, lines: Iterable[str], header: Header, *, quoted: bool) -> Iterator[Entry]:
    reader = csv.reader(
        lines,
        delimiter=header.delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=header.spaced,
        strict=True,
    )
    names = header.names
    width = len(names)
    spellings = {name.strip().casefold() for name in (*names, *header.cells)}
    origin = file.line(header.lines + 1)
    yield from ((origin, note) for note in header.notes)
    try:
        for cells in reader:
            filled = len(cells if cells and cells[-1].strip() else without_empty_end(cells))
            if filled and not filled <= width <= len(cells) <= header.most_cells:
                yield origin, _wrong_cell_count(cells, header, quoted=quoted)
            elif (
                filled
                and cells[0].strip().casefold() in spellings
                and (found := _repeated_header(cells, header, origin))
            ):
                yield origin, found
            elif filled:
                yield origin, json.dumps(dict(zip(names, cells, strict=False)))
            origin = file.line(header.lines + reader.line_num + 1)
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_large().at(origin) from None
        cure = "Close the quote, and double each quote inside a cell. If quotes are plain text here, pass quoting=False"
        raise RecordError(str(origin), None, f"the row's quotes do not pair up ({error})", cure) from None


def _repeated_header(cells: list[str], header: Header, origin: Origin) -> Note | Fault | None:
    """Return a note or a fault if the row repeats the header, as in tables that were joined or sorted. Else None."""
    cells = cells[: len(header.names)]
    own, keys = keys_of(cells), keys_of(header.names)
    if len(keys) == 1:
        if cells != header.cells:
            return None
        cure = "Remove it if it is a header. If it is a record, delete the header above and pass columns="
        return Fault("repeated header", None, f"the row {show(cells)} is the same as the header", cure)
    if own != keys and sorted(own) == sorted(keys):
        problem = f"this row is a header with the columns in another order than {show(header.names)}"
        raise RecordError(str(origin), None, problem, "Save each table as a file of its own, and pass them as a list")
    return _REPEATED_HEADER if own == keys else None


def _wrong_cell_count(cells: list[str], header: Header, *, quoted: bool) -> Fault:
    problem = f"the row must have one cell for each of {show(header.names)}, but has {len(cells)}: {show(cells)}"
    cure = f"Mend the row, and quote any cell that holds {header.delimiter!r} or a line break"
    if not quoted:
        cure += ". Quotes were read as text here; quoting=True changes that"
    return Fault("wrong number of cells", None, problem, cure)

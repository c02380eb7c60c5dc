"""Where the table starts in a CSV or TSV file, what separates its cells, and what its columns are called."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple

from plait._core.errors import RecordError, nearest, show
from plait._core.notes import Note
from plait._input.reading.files import File
from plait._input.reading.source import Request

_SAMPLE_ROWS = 60
_TITLE_ROWS = 20
_LONGEST_NAME = 200
_DECLARED_DELIMITER = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)
_NUMBER = re.compile(r"\s*[-+]?\d[\d.,]*\s*")
_NAME = re.compile(r"\s*([^\W\d]|#)[\w #.-]{0,30}")
_TITLE = Note("the rows above the header were taken for a title", "None of them has the shape of a record")


class Header(NamedTuple):
    delimiter: str
    names: list[str]
    cells: list[str]  # as they are written, if they stand above the records
    lines: int  # above the first record
    most_cells: int  # over the number of names if rows end with empty cells
    notes: Sequence[Note] = ()

    @property
    def spaced(self) -> bool:
        """Whether a space follows each delimiter."""
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:])


class _Row(NamedTuple):
    cells: list[str]  # without the empty ones at the end
    width: int  # with them
    last_line: int

    @property
    def filled(self) -> tuple[int, ...]:
        return tuple(place for place, cell in enumerate(self.cells) if cell.strip())


class _Table(NamedTuple):
    """One way to read the top of a file: split at `delimiter`, and from row `top` on."""

    delimiter: str
    rows: list[_Row]
    top: int = 0

    @property
    def first(self) -> _Row:
        return self.rows[self.top]

    def fit(self, columns: int) -> float:
        """The share of all rows that would be whole rows of the table."""
        return sum(len(row.cells) <= columns <= row.width for row in self.rows[self.top :]) / len(self.rows)

    def header(self, names: list[str]) -> Header:
        widths = [row.width for row in self.rows[self.top + 1 :]]
        padded = min(widths) if len(widths) > 1 else 0
        return Header(self.delimiter, names, self.first.cells, self.first.last_line, max(self.first.width, padded))


def find_header(file: File, head: str, request: Request) -> Header | None:
    """None for a file without a single cell."""
    declared = _DECLARED_DELIMITER.match(head)
    delimiters = declared[1] if declared else ",;\t|" if file.suffix == "csv" else "\t,;|"
    skipped = 1 if declared else 0
    tables = [table for mark in delimiters if (table := _sample(head, mark, skipped, request)).rows]
    if not tables or not head.strip(",;\t\n "):
        return None
    if request.source.columns is not None:
        return _given_header(file, tables, list(request.source.columns), skipped)
    table = _by_shape(tables) if request.wanted is None else _by_names(file, tables, request.wanted)
    _refuse_records_above(file, table)
    names = _renamed([cell.strip() for cell in table.first.cells], request.wanted or ())
    for name, count in Counter(names).items():
        if count > 1 and name and request.wants(name):
            where = str(file.line(table.first.last_line))
            raise RecordError(where, name, f"{count} columns have this name", "Rename the others")
    return table.header(names)._replace(notes=[_TITLE] if table.top else [])


def keys_of(names: Iterable[str]) -> list[str]:
    return list(map(_key, names))


def without_empty_end(cells: list[str]) -> list[str]:
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return cells[:end]


def _sample(head: str, delimiter: str, skipped: int, request: Request) -> _Table:
    quote = None if request.source.quoting is False else '"'
    reader = csv.reader(io.StringIO(head), delimiter=delimiter, quotechar=quote)
    rows = (_Row(without_empty_end(cells), len(cells), reader.line_num) for cells in reader)
    return _Table(delimiter, list(islice((row for row in rows if row.cells and row.last_line > skipped), _SAMPLE_ROWS)))


def _given_header(file: File, tables: list[_Table], names: list[str], skipped: int) -> Header:
    # Any absent delimiter fits one column, and one that fits a few rows does so by chance.
    fitting = [table for table in tables if len(names) > 1 and table.fit(len(names)) > 0.5]
    table = max(fitting, key=lambda table: table.fit(len(names)), default=tables[0])
    if keys_of(table.first.cells) == keys_of(names):
        return table.header(names)
    _refuse_other_header(file, table)
    return Header(table.delimiter, names, [], skipped, max(len(names), min(row.width for row in table.rows)))


def _refuse_other_header(file: File, table: _Table) -> None:
    """A first row of names, one of which stands over nothing but numbers, is no record."""
    first, *below = (row.cells for row in table.rows)
    if len(first) < 2 or len(below) < 2 or not all(_NAME.fullmatch(cell) for cell in first if cell):
        return
    for name, *cells in zip(first, *below, strict=False):
        if name and all(map(_NUMBER.fullmatch, cells)):
            problem = f"columns= is for a file with no header, but the row {show(first)} looks like one"
            cure = "Use rename= (--rename) in place of columns=. If the row is a record, put a header above it"
            raise RecordError(str(file.line(table.first.last_line)), None, problem, cure)


def _refuse_records_above(file: File, table: _Table) -> None:
    """A title is no whole row of the table, or fills few cells, and other ones than any record does."""
    width, below = len(table.first.cells), {row.filled for row in table.rows[table.top + 1 :]}
    for row in table.rows[: table.top]:
        if len(row.cells) <= width <= row.width and (len(row.filled) * 2 > width or row.filled in below):
            problem = f"{show(row.cells)} may be a record, but stands above the header in line {table.first.last_line}"
            cure = "Delete it if it is a title. If it is a record, move the header up, or pass its names as columns="
            raise RecordError(str(file.line(row.last_line)), None, problem, cure)


def _by_names(file: File, tables: list[_Table], wanted: Iterable[str]) -> _Table:
    """The header is the row that names the most wanted columns. What stands above it is a title.

    A row that comes after a header of its own width is a record, whatever it holds.
    """
    keys = set(map(_key, wanted))

    def named(table: _Table) -> int:
        count = len(keys.intersection(map(_key, table.first.cells)))
        width, above = len(table.first.cells), table.rows[: table.top]
        below_title = all(len(row.cells) < width for row in above) or (width == 1 and len(above) <= 2)
        return count if count > 1 or below_title else 0  # one cell among records may hold a name by chance

    def merit(table: _Table) -> tuple[float, ...]:
        is_plain_tsv = table.delimiter == tables[0].delimiter == "\t"  # no text holds a tab as it may a comma
        return named(table), len(table.first.cells), -table.top, is_plain_tsv, table.fit(table.first.width)

    def follows_a_header(table: _Table) -> bool:
        above = (table._replace(top=top) for top in range(table.top))
        return any(named(other) and len(other.first.cells) >= len(table.first.cells) for other in above)

    options = [table._replace(top=top) for table in tables for top in range(min(len(table.rows), _TITLE_ROWS))]
    best = max(options, key=merit)
    if follows_a_header(best):
        best = max((table for table in options if not follows_a_header(table)), key=merit)
    if not named(best):
        raise _no_header(file, _by_shape(tables).first, wanted)
    return best


def _by_shape(tables: list[_Table]) -> _Table:
    """With no names to look for, the header is the first row that is as wide as most."""
    options = []
    for table in tables:
        may_be_prose = table is not tables[0] and table.delimiter == "," and table.first.width == 1
        if not may_be_prose:
            usual = Counter(len(row.cells) for row in table.rows).most_common(1)[0][0]
            options.append(table._replace(top=[len(row.cells) >= usual for row in table.rows].index(True)))
    return max(options, key=lambda table: (table.first.width > 1, table.fit(len(table.first.cells)), table.first.width))


def _renamed(names: list[str], wanted: Iterable[str]) -> list[str]:
    """A wanted name that no column has exactly goes to one that differs only in case and spacing."""
    wanted = set(wanted)
    missing = {_key(name): name for name in sorted(wanted.difference(names), reverse=True)}
    return [name if name in wanted else missing.get(_key(name), name) for name in names]


def _key(name: str) -> str:
    """`Pos Scores`, `pos-scores` and `posScores` all stand for `pos_scores`."""
    return re.sub(r"[\s_\-]+", "", name[:_LONGEST_NAME]).strip('"').casefold()


def _no_header(file: File, row: _Row, wanted: Iterable[str]) -> RecordError:
    problem = f"no header names a column that the spec reads, {show(sorted(wanted))}; this row is {show(row.cells)}"
    cure = f"If the file has no header, name its {row.width} columns with columns= (--columns)"
    for name in sorted(wanted):
        if close := nearest(name, [cell[:_LONGEST_NAME] for cell in row.cells]):
            cure = f"The nearest to {name!r} is {show(close)}: use one name in the file and the spec. {cure}"
            break
    return RecordError(str(file.line(row.last_line)), None, problem, cure)

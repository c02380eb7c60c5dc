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
from plait._input.reading.files.opening import File
from plait._input.reading.source import ReadRequest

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
    cells: list[str]  # the header's cells as they are written, or none if the file has no header
    lines: int  # the number of lines above the first record
    most_cells: int  # more than the number of names if rows end with empty cells
    notes: Sequence[Note] = ()

    @property
    def spaced(self) -> bool:
        """Whether a space follows each delimiter."""
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:])


class _Row(NamedTuple):
    cells: list[str]  # without the empty cells at the end
    width: int  # the number of cells, empty ones included
    last_line: int

    @property
    def filled(self) -> tuple[int, ...]:
        """The indices of the cells that are not blank."""
        return tuple(index for index, cell in enumerate(self.cells) if cell.strip())


class _Guess(NamedTuple):
    """One way to read the top of a file: split at `delimiter`, with the header in row `top`."""

    delimiter: str
    rows: list[_Row]
    top: int = 0

    @property
    def first(self) -> _Row:
        return self.rows[self.top]

    def fit(self, columns: int) -> float:
        """Return the share of all rows that would be whole rows of a table with this many columns."""
        return sum(len(row.cells) <= columns <= row.width for row in self.rows[self.top :]) / len(self.rows)

    def header(self, names: list[str]) -> Header:
        widths = [row.width for row in self.rows[self.top + 1 :]]
        padded = min(widths) if len(widths) > 1 else 0
        return Header(self.delimiter, names, self.first.cells, self.first.last_line, max(self.first.width, padded))


def find_header(file: File, head: str, request: ReadRequest) -> Header | None:
    """Find the header in the file's `head`. Return None for a file without a single cell."""
    delimiters = ",;\t|" if file.suffix == "csv" else "\t,;|"
    skipped = 0
    if declared := _DECLARED_DELIMITER.match(head):  # Excel's first line, as in "sep=;"
        delimiters = declared[1]
        skipped = 1
    guesses = [guess for mark in delimiters if (guess := _sample(head, mark, skipped, request)).rows]
    if not guesses or not head.strip(",;\t\n "):
        return None
    if request.source.columns is not None:
        return _given_header(file, guesses, list(request.source.columns), skipped)
    guess = _by_shape(guesses) if request.wanted is None else _by_names(file, guesses, request.wanted)
    _refuse_records_above(file, guess)
    names = _with_wanted_spellings([cell.strip() for cell in guess.first.cells], request.wanted or ())
    for name, count in Counter(names).items():
        if count > 1 and name and request.wants(name):
            where = str(file.line(guess.first.last_line))
            raise RecordError(where, name, f"{count} columns have this name", "Rename the others")
    return guess.header(names)._replace(notes=[_TITLE] if guess.top else [])


def keys_of(names: Iterable[str]) -> list[str]:
    return list(map(_key, names))


def without_empty_end(cells: list[str]) -> list[str]:
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return cells[:end]


def _sample(head: str, delimiter: str, skipped: int, request: ReadRequest) -> _Guess:
    quote = None if request.source.quoting is False else '"'
    reader = csv.reader(io.StringIO(head), delimiter=delimiter, quotechar=quote)
    rows = (_Row(without_empty_end(cells), len(cells), reader.line_num) for cells in reader)
    return _Guess(delimiter, list(islice((row for row in rows if row.cells and row.last_line > skipped), _SAMPLE_ROWS)))


def _given_header(file: File, guesses: list[_Guess], names: list[str], skipped: int) -> Header:
    # Any delimiter that does not occur fits a single column, and a delimiter that fits few rows does so by chance.
    """Return the header for the names in `columns=`. The file's first row is passed over if it has those names."""
    fitting = [guess for guess in guesses if len(names) > 1 and guess.fit(len(names)) > 0.5]
    guess = max(fitting, key=lambda guess: guess.fit(len(names)), default=guesses[0])
    if keys_of(guess.first.cells) == keys_of(names):
        return guess.header(names)
    _refuse_other_header(file, guess)
    return Header(guess.delimiter, names, [], skipped, max(len(names), min(row.width for row in guess.rows)))


def _refuse_other_header(file: File, guess: _Guess) -> None:
    """Refuse a first row that looks like a header: it has only names, and one stands over nothing but numbers."""
    first, *below = (row.cells for row in guess.rows)
    if len(first) < 2 or len(below) < 2 or not all(_NAME.fullmatch(cell) for cell in first if cell):
        return
    for name, *cells in zip(first, *below, strict=False):
        if name and all(map(_NUMBER.fullmatch, cells)):
            problem = f"columns= is for a file with no header, but the row {show(first)} looks like one"
            cure = "Use rename= in place of columns=. If the row is a record, put a header above it"
            raise RecordError(str(file.line(guess.first.last_line)), None, problem, cure)


def _refuse_records_above(file: File, guess: _Guess) -> None:
    """Refuse a row above the header that may be a record.

    A title is no whole row of the table, or else it fills few cells, and not the same cells as any record.
    """
    width = len(guess.first.cells)
    below = {row.filled for row in guess.rows[guess.top + 1 :]}
    for row in guess.rows[: guess.top]:
        if len(row.cells) <= width <= row.width and (len(row.filled) * 2 > width or row.filled in below):
            problem = f"{show(row.cells)} may be a record, but stands above the header in line {guess.first.last_line}"
            cure = "Delete it if it is a title. If it is a record, move the header up, or pass its names as columns="
            raise RecordError(str(file.line(row.last_line)), None, problem, cure)


def _by_names(file: File, guesses: list[_Guess], wanted: Iterable[str]) -> _Guess:
    """Choose as the header the row that names the most wanted columns. What stands above it is a title.

    A row that comes after a header of its own width is a record, whatever it holds.
    """
    keys = set(map(_key, wanted))

    def wanted_names(guess: _Guess) -> int:
        count = len(keys.intersection(map(_key, guess.first.cells)))
        width = len(guess.first.cells)
        above = guess.rows[: guess.top]
        below_title = all(len(row.cells) < width for row in above) or (width == 1 and len(above) <= 2)
        return count if count > 1 or below_title else 0  # one cell among records may hold a name by chance

    def merit(guess: _Guess) -> tuple[float, ...]:
        is_plain_tsv = guess.delimiter == guesses[0].delimiter == "\t"  # texts often hold commas, and rarely tabs
        return wanted_names(guess), len(guess.first.cells), -guess.top, is_plain_tsv, guess.fit(guess.first.width)

    def follows_a_header(guess: _Guess) -> bool:
        above = (guess._replace(top=top) for top in range(guess.top))
        return any(wanted_names(other) and len(other.first.cells) >= len(guess.first.cells) for other in above)

    options = [guess._replace(top=top) for guess in guesses for top in range(min(len(guess.rows), _TITLE_ROWS))]
    best = max(options, key=merit)
    if follows_a_header(best):
        best = max((guess for guess in options if not follows_a_header(guess)), key=merit)
    if not wanted_names(best):
        raise _no_header(file, _by_shape(guesses).first, wanted)
    return best


def _by_shape(guesses: list[_Guess]) -> _Guess:
    """Choose as the header the first row that is as wide as most rows, when there are no names to look for."""
    options = []
    for guess in guesses:
        may_be_prose = guess is not guesses[0] and guess.delimiter == "," and guess.first.width == 1
        if not may_be_prose:
            usual = Counter(len(row.cells) for row in guess.rows).most_common(1)[0][0]
            options.append(guess._replace(top=[len(row.cells) >= usual for row in guess.rows].index(True)))
    return max(options, key=lambda guess: (guess.first.width > 1, guess.fit(len(guess.first.cells)), guess.first.width))


def _with_wanted_spellings(names: list[str], wanted: Iterable[str]) -> list[str]:
    """Give a column the wanted name from which it differs only in case and spacing, if no column has that name."""
    wanted = set(wanted)
    missing = {_key(name): name for name in sorted(wanted.difference(names), reverse=True)}
    return [name if name in wanted else missing.get(_key(name), name) for name in names]


def _key(name: str) -> str:
    """Return a name without case and spacing, so that `Pos Scores`, `pos-scores` and `posScores` are equal."""
    return re.sub(r"[\s_\-]+", "", name[:_LONGEST_NAME]).strip('"').casefold()


def _no_header(file: File, row: _Row, wanted: Iterable[str]) -> RecordError:
    problem = f"no header names a column that the spec reads, {show(sorted(wanted))}; this row is {show(row.cells)}"
    cure = f"If the file has no header, name its {row.width} columns with columns="
    for name in sorted(wanted):
        if close := nearest(name, [cell[:_LONGEST_NAME] for cell in row.cells]):
            cure = f"The nearest to {name!r} is {show(close)}: use one name in the file and the spec. {cure}"
            break
    return RecordError(str(file.line(row.last_line)), None, problem, cure)

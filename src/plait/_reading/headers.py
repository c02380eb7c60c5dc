"""Where the table starts in a CSV or TSV file, what separates its cells, and what its columns are called."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from plait._core.errors import RecordError, nearest, show
from plait._reading.files import File
from plait._reading.source import Request

_SAMPLE_ROWS = 60
_TITLE_ROWS = 20
_DECLARED_DELIMITER = re.compile(r'"?sep=(.)"?[,;\t]*\n', re.IGNORECASE)


class Header(NamedTuple):
    delimiter: str
    names: list[str]
    lines: int  # above the first record
    spaced: bool = False  # a space follows each delimiter


class _Row(NamedTuple):
    cells: list[str]  # without the empty ones at the end
    width: int  # with them
    last_line: int


class _Guess(NamedTuple):
    merit: tuple[int, ...]
    delimiter: str
    row: _Row


def find_header(file: File, head: str, request: Request) -> Header | None:
    """None for a file without a single cell."""
    declared = _DECLARED_DELIMITER.match(head)
    delimiters = declared[1] if declared else ",;\t|" if file.suffix == "csv" else "\t,;|"
    top = 1 if declared else 0
    samples = {delimiter: _sample(head, delimiter, top, request) for delimiter in delimiters}
    samples = {delimiter: rows for delimiter, rows in samples.items() if rows}
    if not samples or not head.strip(",;\t\n "):
        return None
    if request.source.columns is not None:
        return _given_header(samples, list(request.source.columns), top)
    by_key = {_key(name): name for name in sorted(request.wanted or (), reverse=True)}
    guesses = [guess for delimiter, rows in samples.items() for guess in _named_rows(delimiter, rows, by_key)]
    widest = max((_first_full_row(*sample) for sample in samples.items()), key=lambda guess: guess.merit)
    if request.wanted is not None and not guesses:
        raise _no_header(file, widest.row, request.wanted)
    _, delimiter, row = max(guesses, key=lambda guess: guess.merit, default=widest)
    names = [cell.strip() for cell in row.cells]
    names = [
        name if request.wants(name) or by_key.get(_key(name)) in names else by_key.get(_key(name), name)
        for name in names
    ]
    for name, count in Counter(names).items():
        if count > 1 and name and request.wants(name):
            raise RecordError(
                str(file.line(row.last_line)), name, f"{count} columns have this name", "Rename the others"
            )
    spaced = len(names) > 1 and all(cell.startswith(" ") for cell in row.cells[1:])
    return Header(delimiter, names, row.last_line, spaced)


def same_names(cells: Sequence[str], names: Sequence[str]) -> bool:
    return len(cells) >= len(names) and all(_key(cell) == _key(name) for cell, name in zip(cells, names, strict=False))


def without_empty_end(cells: list[str]) -> list[str]:
    end = len(cells)
    while end and not cells[end - 1].strip():
        end -= 1
    return cells[:end]


def _key(name: str) -> str:
    """`Pos Scores`, `pos-scores` and `posScores` all stand for `pos_scores`."""
    return re.sub(r"[\s_\-\ufeff]+", "", name).strip('"').casefold()


def _sample(head: str, delimiter: str, top: int, request: Request) -> list[_Row]:
    quoting = csv.QUOTE_NONE if request.source.quoting is False else csv.QUOTE_MINIMAL
    reader = csv.reader(io.StringIO(head), delimiter=delimiter, quoting=quoting)
    rows = (_Row(without_empty_end(cells), len(cells), reader.line_num) for cells in reader)
    with suppress(csv.Error):
        return list(islice((row for row in rows if row.cells and row.last_line > top), _SAMPLE_ROWS))
    return []


def _fitting(rows: list[_Row], width: int) -> int:
    return sum(len(row.cells) <= width <= row.width for row in rows) * 100 // max(len(rows), 1)


def _given_header(samples: dict[str, list[_Row]], names: list[str], top: int) -> Header:
    delimiter = max(samples, key=lambda delimiter: _fitting(samples[delimiter], len(names)))
    first = samples[delimiter][0]
    return Header(delimiter, names, first.last_line if same_names(first.cells, names) else top)


def _named_rows(delimiter: str, rows: list[_Row], keys: Collection[str]) -> Iterator[_Guess]:
    """Rows that name a wanted column, unless that looks like chance and the rows above like records."""
    for index, row in enumerate(rows[:_TITLE_ROWS]):
        width = len(row.cells)
        named = len({key for cell in row.cells if len(cell) < 200 and (key := _key(cell)) in keys})
        if named >= min(2, width) or (named and all(len(above.cells) < width for above in rows[:index])):
            yield _Guess((named, width, -index, _fitting(rows[index:], width)), delimiter, row)


def _first_full_row(delimiter: str, rows: list[_Row]) -> _Guess:
    """With no names to look for, the header is the first row that is as wide as most."""
    usual = Counter(len(row.cells) for row in rows).most_common(1)[0][0]
    index, row = next((index, row) for index, row in enumerate(rows) if len(row.cells) >= usual)
    width = len(row.cells)
    return _Guess((width > 1, _fitting(rows[index:], width), width), delimiter, row)


def _no_header(file: File, row: _Row, wanted: Collection[str]) -> RecordError:
    problem = f"no header names a column that the spec reads, {show(sorted(wanted))}; this row is {show(row.cells)}"
    cure = f"If the file has no header, name its {row.width} columns with columns= (--columns)"
    for name in sorted(wanted):
        if close := nearest(name, [cell for cell in row.cells if len(cell) < 200]):
            cure = f"The nearest to {name!r} is {show(close)}: use one name in the file and the spec. {cure}"
            break
    return RecordError(str(file.line(row.last_line)), None, problem, cure)

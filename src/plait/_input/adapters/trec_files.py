"""Files of judgments and runs, with a line for each passage of a query, as TREC and BEIR write them."""

from __future__ import annotations

import lzma
import re
import zlib
from collections.abc import Iterable, Iterator

from plait._core.errors import RecordError, show

Entry = tuple[str, str, str, float | None]
"""Where the line stands, its query, its passage and its score."""

# The indices of the query, the passage and the score, by a line's number of cells.
_CELLS = {"qrels": {3: (0, 1, 2), 4: (0, 2, 3)}, "run": {6: (0, 2, 4)}}
_FORMS = {"qrels": "'query 0 passage relevance', or that without the 0", "run": "'query Q0 passage rank score name'"}
_ROUND = re.compile(r"Q?\d\d?(\.\d)?", re.IGNORECASE)  # the second cell, which TREC-COVID fills with 0.5 to 5
_QUOTED = re.compile(r'"(?:[^"]|"")*"')
_QUERY_HEADER = re.compile(r"\W*(q|topic)\D*", re.IGNORECASE)


def entries_of_file(kind: str, path: str) -> Iterator[Entry]:
    """Yield an entry for each line of a file. `kind` is "qrels" or "run"."""
    import fsspec

    try:
        with fsspec.open(path, "rt", encoding="utf-8-sig", compression="infer") as lines:
            rows = _rows(kind, path, lines)
            for where, cells in _checking_ranks(path, rows) if kind == "run" else rows:
                query, passage, score = (cells[index] for index in _CELLS[kind][len(cells)])
                yield where, query, passage, _number(score)
    except (OSError, UnicodeError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise RecordError(path, None, f"it cannot be read ({error})", f"Give the {kind} as a UTF-8 file") from error


def _rows(kind: str, path: str, lines: Iterable[str]) -> Iterator[tuple[str, list[str]]]:
    """Yield each line's cells. All lines must have as many as the first, or an id with a space would shift the rest."""
    width = None
    cure = f"A line is {_FORMS[kind]}"
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        cells = _cells(kind, line)
        where = f"{path}, line {number}"
        is_first = width is None
        width = width or len(cells)
        if len(cells) != width or width not in _CELLS[kind]:
            others = "" if is_first else f", and the first line {width}"
            raise RecordError(where, None, f"it has {len(cells)} cells{others}", cure)
        if is_first and _QUERY_HEADER.fullmatch(cells[0]) and _number(cells[_CELLS[kind][width][2]]) is None:
            continue
        if width == 4 and not _ROUND.fullmatch(cells[1]):
            raise RecordError(where, None, f"its second cell is {show(cells[1])}", cure)
        yield where, cells


def _cells(kind: str, line: str) -> list[str]:
    """Split a line at tabs, or else at any white space. Between tabs an id may hold spaces, and BEIR quotes it."""
    cells = [cell.strip() for cell in line.strip().split("\t")]
    if len(cells) not in _CELLS[kind]:
        return line.split()
    if len(cells) == 3:
        return [cell[1:-1].replace('""', '"') if _QUOTED.fullmatch(cell) else cell for cell in cells]
    return cells


def _checking_ranks(path: str, rows: Iterable[tuple[str, list[str]]]) -> Iterator[tuple[str, list[str]]]:
    """Pass a run's rows on, and refuse scores that are distances or ranks. As in trec_eval, scores decide the order."""
    rises = falls = False
    last_query, last_rank, last_score = None, 0.0, 0.0
    for where, cells in rows:
        query, rank, score = cells[0], _number(cells[3]), _number(cells[4])
        if rank is None or not rank.is_integer():
            raise RecordError(where, None, f"its rank is {show(cells[3])}", f"A line is {_FORMS['run']}")
        if score is None:
            raise RecordError(where, None, f"its score is {show(cells[4])}", f"A line is {_FORMS['run']}")
        yield where, cells
        if query == last_query:
            slope = (rank - last_rank) * (score - last_score)
            rises, falls = rises or slope > 0, falls or slope < 0
        last_query, last_rank, last_score = query, rank, score
    if rises and not falls:
        problem = "its scores rise with its ranks, so the best passage has the lowest"
        raise RecordError(path, None, problem, "If they are distances, negate them")


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None

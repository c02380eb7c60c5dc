"""CoNLL files: a word and its tags on each line, and a blank line after each sentence."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import IO

from plait._core.errors import Fault, show
from plait._reading.files import File
from plait._reading.lines import numbered_lines
from plait._reading.records import Entry, carry
from plait._reading.slices import Piece
from plait._reading.source import Request

_CONLL_U = ("id", "tokens", "lemmas", "tags", "xpos", "feats", "head", "deprel", "deps", "misc")
_COMMENT = re.compile(r"# [^\t]* =|# [a-z_]+=[^\t]*$|# newdoc|# newpar|# id ")
_HEADER = re.compile(r"(word|token)s?[ \t](.*[ \t])?((ner|pos)([_-]?tags?)?|tags?|labels?)\s*", re.IGNORECASE)
_NO_WORD = re.compile(r"\d+[-.]\d+")  # in CoNLL-U, a contraction of the words below it, or a word that is left unsaid


def pieces(file: File, stored: IO[bytes], request: Request) -> Iterator[Piece]:
    with file.as_text(stored, request.source.encoding) as text:
        yield from carry(_entries(file, text, request.source.columns), request.most_records)


def has_header_and_sentences(head: str) -> bool:
    """Unlike a table with the same header, it has blank lines between rows that hold one word each."""
    header, _, rest = head.partition("\n")
    rows = [line.strip() for line in rest.strip().splitlines()]
    return bool(_HEADER.fullmatch(header)) and "" in rows and not any(" " in row and "\t" in row for row in rows)


def _entries(file: File, text: IO[str], names: Sequence[str] | None) -> Iterator[Entry]:
    """The first sentence says how many columns there are."""
    are_named, is_numbered = names is not None, False
    for is_sentence, lines in groupby(numbered_lines(file, text), lambda line: _is_in_sentence(*line)):
        rows = [(number, _cells(line)) for number, line in lines if is_sentence and not _is_comment(file, line)]
        if not rows:
            continue
        is_first, names = names is None, names or _names([cells for _, cells in rows])
        if names == _CONLL_U:
            rows = [(number, cells) for number, cells in rows if not _NO_WORD.fullmatch(cells[0])] or rows
        wrong = next(((number, cells) for number, cells in rows if len(cells) != len(names)), None)
        columns = dict(zip(names, zip(*(cells for _, cells in rows), strict=False), strict=False))
        has_numbers = not are_named and len(names) > 2 and _counts(columns.get("tokens", ()))
        is_numbered |= has_numbers and (is_first or len(rows) > 2)  # a later sentence may well be "1" or "1 2"
        if wrong:
            problem = f"the line must have a cell for each of {show(names)}, but has {show(wrong[1])}"
            yield file.line(wrong[0]), Fault("wrong number of cells", None, problem, "Mend the line")
        elif has_numbers and is_numbered:
            cure = "Name the columns, as in columns=['number', 'tokens', 'tags']"
            yield file.line(rows[0][0]), Fault("wrong column", None, "the first column numbers the words", cure)
        elif any(" " in tag for tag in columns.get("tags", ())):
            cure = "Put one word on each line. A file with a sentence on each needs a header, and the suffix .tsv"
            yield file.line(rows[0][0]), Fault("wrong column", "tags", "a line has several tags in one cell", cure)
        else:
            yield file.line(rows[0][0]), json.dumps(columns)


def _is_in_sentence(number: int, line: str) -> bool:
    is_header = number == 1 and _HEADER.fullmatch(line)
    return bool(line.strip(" \t\x1a")) and not line.startswith("-DOCSTART-") and not is_header


def _is_comment(file: File, line: str) -> bool:
    """Elsewhere than in CoNLL-U, "#" may be a word."""
    return line.startswith("#") and (file.suffix == "conllu" or bool(_COMMENT.match(line)))


def _cells(line: str) -> list[str]:
    line = line.rstrip(" \t")
    return line.split("\t") if "\t" in line else [cell for cell in line.split(" ") if cell]


def _names(rows: list[list[str]]) -> tuple[str, ...]:
    width = len(rows[0])
    if width == len(_CONLL_U) and rows[0][0].startswith("1"):
        return _CONLL_U
    return ("tokens", *(f"column_{number}" for number in range(2, width)), "tags")[:width]


def _counts(cells: Sequence[str]) -> bool:
    return any(list(cells) == [str(first + place) for place in range(len(cells))] for first in (0, 1))

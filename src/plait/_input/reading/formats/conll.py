"""CoNLL files: a word and its tags on each line, and a blank line after each sentence."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from typing import IO, Any, NamedTuple

from plait._core.errors import Fault, show
from plait._input.reading.files.opening import HEAD_CHARACTERS, File
from plait._input.reading.formats.conll_columns import is_header, names_by_position, names_from_header
from plait._input.reading.json_text import Entry, carry
from plait._input.reading.slices import Piece
from plait._input.reading.source import ReadRequest, Wanted, is_sentence_id

_CONLL_U = ("id", "tokens", "lemmas", "tags", "xpos", "feats", "head", "deprel", "deps", "misc")
_UNSPECIFIED_AT = (3, 4, 6, 7)  # UPOS, XPOS, HEAD and DEPREL, where "_" means that there is no value
_COMMENT = re.compile(r"# [^\t]* =|# [a-z_]+=[^\t]*$|# newdoc|# newpar|# id ")
_NO_WORD = re.compile(r"\d+[-.]\d+")  # in CoNLL-U, the id of a multiword token or of an empty node
_SAMPLE_SENTENCES = 200


class _WordLine(NamedTuple):
    number: int
    text: str
    cells: list[str]


class _Layout(NamedTuple):
    names: Sequence[str]
    header: list[str] | None
    is_numbered: bool  # the first column counts each sentence's words, so "#" there opens a comment

    @property
    def is_conll_u(self) -> bool:
        return self.is_numbered and len(self.names) == len(_CONLL_U)


def pieces(file: File, stored: IO[bytes], request: ReadRequest) -> Iterator[Piece]:
    with file.as_text(stored, request.source.encoding) as text:
        yield from carry(_entries(file, text, _layout(file, request)), request)


def is_table(head: str, wanted: Wanted) -> bool:
    """Tell whether a file with this start is a table with a header, and not CoNLL with its blank lines."""
    first, _, rest = head.partition("\n")
    delimiter = next((mark for mark in "\t,;|" if mark in first), " ")
    cells = [cell.strip('" ') for cell in first.strip().split(delimiter)]
    if not is_header(cells, wanted):
        return wanted.words in cells and not first.startswith("#")
    if delimiter != "\t":
        return delimiter != " "
    rows = [line.strip() for line in rest.strip().splitlines()]
    return "" not in rows or any(" " in row and "\t" in row for row in rows)


def _layout(file: File, request: ReadRequest) -> _Layout:
    """Work out from the start of the file what its columns are."""
    wanted = request.in_source
    names = request.source.columns
    head = file.head(request.source.encoding)
    lines = head.split("\n") if len(head) < HEAD_CHARACTERS - 1 else head.split("\n")[:-1]
    blocks = [list(block) for block in islice(_blocks(enumerate(lines, 1)), _SAMPLE_SENTENCES)]
    header = None
    if blocks and (is_header(cells := blocks[0][0].cells, wanted) or cells == list(names or ())):
        header = blocks[0].pop(0).cells
        names = names or names_from_header(header, wanted)
    sentences = [words for block in blocks if (words := [line for line in block if not line.text.startswith("#")])]
    is_numbered = sum(map(_counts_words, sentences)) * 2 > len(sentences)
    if names:
        return _Layout(names, header, is_numbered and names[0] not in ("tokens", wanted.words))
    if file.suffix == "conllu" or (is_numbered and len(sentences[0][0].cells) == len(_CONLL_U)):
        return _Layout(_CONLL_U, None, is_numbered=True)
    if is_numbered:
        rows = [line for sentence in sentences for line in sentence]
    else:
        rows = [line for block in blocks for line in block if not _COMMENT.match(line.text)]
    try:
        names = names_by_position([line.cells for line in rows], wanted) if rows else ["tokens", "tags"]
    except Fault as fault:
        raise fault.at(file.line(rows[0].number)) from None
    return _Layout(names, None, is_numbered=False)


def _blocks(lines: Iterable[tuple[int, str]]) -> Iterator[Iterator[_WordLine]]:
    """Yield the runs of lines that blank lines separate."""
    for is_filled, run in groupby(lines, lambda line: _is_in_sentence(line[1])):
        if is_filled:
            yield (_WordLine(number, text, _cells(text)) for number, text in run)


def _is_in_sentence(line: str) -> bool:
    return bool(line.strip(" \t\x1a")) and not line.startswith("-DOCSTART-")


def _cells(line: str) -> list[str]:
    line = line.rstrip(" \t")
    return line.split("\t") if "\t" in line else [cell for cell in line.split(" ") if cell]


def _counts_words(lines: Sequence[_WordLine]) -> bool:
    """Tell whether the lines' first cells count up from 0 or from 1."""
    ids = [line.cells[0] for line in lines if not _NO_WORD.fullmatch(line.cells[0])]
    return bool(ids) and any(ids == [str(first + index) for index in range(len(ids))] for first in (0, 1))


def _entries(file: File, text: IO[str], layout: _Layout) -> Iterator[Entry]:
    numbered = ((number, line.removesuffix("\n")) for number, line in file.numbered_lines(text))
    for block in _blocks(numbered):
        for lines in _sentences(block, layout):
            if wrong := next((line for line in lines if len(line.cells) != len(layout.names)), None):
                problem = f"the line must have a cell for each of {show(layout.names)}, but has {show(wrong.cells)}"
                cure = "Mend the line, or name the columns with columns="
                yield file.line(wrong.number), Fault("wrong number of cells", None, problem, cure)
            else:
                yield file.line(lines[0].number), _record(lines, layout)


def _sentences(block: Iterable[_WordLine], layout: _Layout) -> Iterator[list[_WordLine]]:
    """Yield a block's lines without comments: as one sentence, or as several if a column of ids says so."""
    id_indices = [index for index, name in enumerate(layout.names) if is_sentence_id(name)]
    sentence: list[_WordLine] = []
    current: list[str] = []
    for line in block:
        is_comment = line.text.startswith("#") and (layout.is_numbered or _COMMENT.match(line.text))
        if is_comment or line.cells == layout.header:
            continue
        ids = [line.cells[index] for index in id_indices if index < len(line.cells)]
        if any(ids) and ids != current:
            if sentence:
                yield sentence
            sentence, current = [], ids
        sentence.append(line)
    if sentence:
        yield sentence


def _record(lines: list[_WordLine], layout: _Layout) -> str | Fault:
    """Return a sentence as the JSON text of a record, with a list for each column."""
    if layout.is_conll_u and not _counts_words(lines):
        problem = f"the words' ids must count from 1, but are {show([line.cells[0] for line in lines])}"
        return Fault("wrong word ids", None, problem, "Put a blank line after each sentence, and leave out no word")
    if layout.is_numbered:
        lines = [line for line in lines if not _NO_WORD.fullmatch(line.cells[0])] or lines
    columns: list[Any] = list(zip(*(line.cells for line in lines), strict=True))
    if layout.is_conll_u:
        if set(columns[1]) == {"_"} and not set(columns[3]) <= {"PUNCT", "SYM", "X"}:
            cure = "Merge in the treebank's text, which it gives apart for its licence"
            return Fault("empty text", layout.names[1], "the words are all '_', which stands for no value", cure)
        for index in _UNSPECIFIED_AT:
            values = [None if cell == "_" else cell for cell in columns[index]]
            columns[index] = values if any(values) else None
    record = dict(zip(layout.names, columns, strict=True))
    if any(" " in tag for tag in record.get("tags") or () if tag):
        cure = "Put one word on each line. A file with a sentence on each needs a header, and the suffix .tsv"
        return Fault("wrong column", "tags", "a line has several tags in one cell", cure)
    return json.dumps(record)

"""Which column of a tagging file has the words, and which has the tags."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from itertools import pairwise

from plait._core.errors import Fault, show
from plait._input.reading.source import Wanted, is_sentence_id

WORDS = ("tokens", "words", "token", "word")
TAGS = ("tags", "ner_tags", "labels", "tag", "ner_tag", "label", "ner")

_POS = re.compile(r"[ux]?pos(_?tags?)?")
_SPAN_TAG = re.compile(r"O|[BIESLUM][-_].+", re.IGNORECASE)
_CHUNK_TAG = re.compile(r"[BIES]-(NP|VP|NC|VC)")  # as in CoNLL-2000 and -2003
_NUMBER = re.compile(r"\d+([-.]\d+)?")


def is_header(cells: Sequence[str], wanted: Wanted) -> bool:
    """Tell whether a line names the words' column and another known one. "Words" alone may well open a sentence."""
    keys = set(map(_key, cells))
    others = keys.difference(WORDS, [_key(wanted.words)])
    known = (key in (*TAGS, _key(wanted.tags)) or _POS.fullmatch(key) or is_sentence_id(key) for key in others)
    return others != keys and any(known) and cells[0] != "#"


def names_from_header(cells: Sequence[str], wanted: Wanted) -> list[str]:
    """Return the header's names. The words become `tokens` and the tags `tags`, unless the spec uses their names."""
    spelt = {_key(name): name for name in sorted(wanted)}
    names = [spelt.get(_key(cell), cell) for cell in cells]
    keys = list(map(_key, names))
    words = [index for index, key in enumerate(keys) if key in WORDS]
    tags = [index for index, key in enumerate(keys) if key in TAGS]
    if not tags and _POS.fullmatch(keys[-1]):
        tags = [len(keys) - 1]
    for indices, default, chosen in ((words, "tokens", wanted.words), (tags, "tags", wanted.tags)):
        if len(indices) == 1 and chosen not in names:
            names[indices[0]] = default
    return names


def names_by_position(rows: Sequence[Sequence[str]], wanted: Wanted) -> list[str]:
    """Name the first column `tokens` and the last `tags`. Raise a Fault if these `rows` put that in doubt."""
    width = len(rows[0])
    names = ["tokens", *(f"column_{number}" for number in range(2, width)), "tags"][:width]
    columns = list(zip(*(cells for cells in rows if len(cells) == width), strict=True))
    if width == 1 or wanted.layout != "conll":
        return names
    first = columns[0]
    spans = [index for index in range(1, width) if _has_span_tags(columns[index])]
    likely = [index for index in spans if not any(map(_CHUNK_TAG.fullmatch, columns[index]))] or spans
    tags = likely[0] if likely else width - 1
    if len(first) > 1 and _most(map(_NUMBER.fullmatch, first)):
        raise _unclear("the first column numbers the words or the sentences", width, {0: "number", 1: "tokens"}, tags)
    if _has_span_tags(first) and not _has_span_tags(columns[-1]):
        raise _unclear("the first column has tags, where words are usual", width, {width - 1: "tokens"}, 0)
    if width > 2 and len(first) > 2 and _most(one == other for one, other in pairwise(first)):
        raise _unclear("the first column repeats itself, as an id does", width, {0: "sentence_id", 1: "tokens"}, tags)
    if width > 2 and wanted.tags == "tags" and likely != [width - 1]:
        raise _unclear(f"it is not clear which cell of {show(list(rows[0]))} is the tag", width, {0: "tokens"}, tags)
    return names


def _unclear(problem: str, width: int, names: dict[int, str], tags: int) -> Fault:
    """Return the fault that asks for `columns=`. Its example has `names` and `tags` at their likely indices."""
    example = [({tags: "tags"} | names).get(index, f"column_{index + 1}") for index in range(width)]
    cure = f"Name the {width} columns with columns=, as in columns={example}"
    return Fault("wrong column", None, problem, cure)


def _has_span_tags(column: Sequence[str]) -> bool:
    return _most(map(_SPAN_TAG.fullmatch, column))


def _most(tests: Iterable[object]) -> bool:
    """Tell whether more than half of the values are true."""
    results = list(map(bool, tests))
    return sum(results) * 2 > len(results)


def _key(name: str) -> str:
    return name.strip('" ').lower().replace("-", "_").replace(" ", "_")

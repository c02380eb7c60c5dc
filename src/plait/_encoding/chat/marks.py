"""Marks: put into a record's texts, they show where a template sets each one down.

A mark is a run of digits, since those survive whatever a template does to a text: JSON, escaping or a change of case.
With « and » for the marks that open and close a piece, and · for a guard,

    <think>\\nHm.\\n</think>\\n\\nSay <|end|>.    becomes    <think>\\n«Hm.»\\n</think>\\n\\n«Say <·|end|>.»

White space and the template's keywords stay outside, so it trims and splits the text as it would without marks. A guard
keeps the name of a control token from being taken for one of the template's own.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from itertools import accumulate
from typing import Any, Generic, NamedTuple, TypeVar

from plait._core.errors import Fault
from plait._encoding.text.rendered import Place

PREFIX = "7304958162083541"  # no end of it is also its start, so a record's digits cannot run into a mark
_MARK = re.compile(PREFIX + "([0-9]{8})")
_GUARD_CODE, _TAG_OPENS_CODE, _TAG_CLOSES_CODE, _FIRST_PIECE_CODE = 0, 2, 3, 4  # even codes open, and odd ones close


def _mark(code: int) -> str:
    return f"{PREFIX}{code:08}"


_GUARD, TAG_OPENS, TAG_CLOSES = map(_mark, (_GUARD_CODE, _TAG_OPENS_CODE, _TAG_CLOSES_CODE))

Source = TypeVar("Source")


class Marker(Generic[Source]):
    """Marks the texts of one record. `pieces` says, for each piece by its number, which text it is from."""

    def __init__(self, keywords: re.Pattern[str]) -> None:
        self._keywords = keywords
        self.pieces: list[Source] = []

    def mark(self, text: str, source: Source, *, even_if_blank: bool = False) -> str:
        parts, before = self._keywords.split(text), len(self.pieces)
        parts[::2] = [self._around(part, source) if part.strip() else part for part in parts[::2]]
        if even_if_blank and len(self.pieces) == before:
            parts.append(self._around("", source))
        return "".join(parts)

    def _around(self, text: str, source: Source) -> str:
        code = _FIRST_PIECE_CODE + 2 * len(self.pieces)
        self.pieces.append(source)
        core = text.strip()
        lead = text.index(core[:1])
        return f"{text[:lead]}{PREFIX}{code:08}{core}{PREFIX}{code + 1:08}{text[lead + len(core) :]}"


def guarded(text: str, controls: re.Pattern[str]) -> str:
    return controls.sub(lambda name: name[0][0] + _GUARD + name[0][1:], text)


def with_each_text(value: Any, change: Callable[[str], str], *, keys: bool) -> Any:
    """A copy of a JSON value in which every text is changed, at any depth."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {
            change(key) if keys and isinstance(key, str) else key: with_each_text(inner, change, keys=keys)
            for key, inner in value.items()
        }
    return [with_each_text(inner, change, keys=keys) for inner in value] if isinstance(value, list | tuple) else value


class Unmarked(NamedTuple):
    """A rendering without its marks.

    `pieces` has the start, the end and the number of each piece that came through whole, in order. `guards` are the
    first characters of guarded names, and `tags` the `{% generation %}` blocks.
    """

    text: str
    pieces: list[tuple[int, int, int]]
    guards: list[int]
    tags: list[Place]


def unmarked(rendering: str) -> Unmarked:
    if PREFIX not in rendering:
        return Unmarked(rendering, [], [], [])
    parts = _MARK.split(rendering)
    found, opened = Unmarked("".join(parts[::2]), [], [], []), {}
    for place, code in zip(accumulate(map(len, parts[::2])), map(int, parts[1::2]), strict=False):
        if code == _GUARD_CODE:
            found.guards.append(place - 1)
        elif code % 2 == 0:
            opened[code + 1] = place
        elif code == _TAG_CLOSES_CODE and code in opened:
            found.tags.append((opened.pop(code), place))
        elif code in opened:
            found.pieces.append((opened.pop(code), place, (code - _FIRST_PIECE_CODE) // 2))
    return found


def aligned(marked: Unmarked, text: str) -> Unmarked:
    """Where the marks changed what the template does to a text: find the pieces by the template's words around them."""
    starts = [*(start for start, _, _ in marked.pieces), len(marked.text)]
    if not text.startswith(marked.text[: starts[0]]):
        raise _rewritten()
    pieces, cursor = [], starts[0]
    for (start, end, number), next_start in zip(marked.pieces, starts[1:], strict=True):
        piece, words = marked.text[start:end], marked.text[end:next_start]
        if next_start == len(marked.text):
            stop = len(text) - len(words) if text.endswith(words, cursor) else -1
        else:
            stop = cursor + len(piece) if text.startswith(piece + words, cursor) else text.find(words, cursor)
        if stop < 0:
            raise _rewritten()
        pieces.append((cursor, stop, number))
        cursor = stop + len(words)
    return Unmarked(text, pieces, [], [])


def _rewritten() -> Fault:
    problem = "the chat template rewrites the conversation so much that its texts cannot be found"
    return Fault("chat template", None, problem, "Pass a plainer chat_template=")

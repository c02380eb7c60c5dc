"""A column that holds a list of words, as the text that they make with a space between each two."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from plait._core.errors import Fault, show
from plait._core.notes import Note
from plait._core.ragged import Array, offsets_of
from plait._encoding.fields.rows import Rows
from plait._encoding.text.backend import Backend
from plait._encoding.text.words import STAND_IN_WORD, without_tokens
from plait._input.records import refuse_list_as_text

_STOOD_IN = Note(
    f"a word gives no token, so {STAND_IN_WORD} stands in for it and bears its tag",
    "Remove such words and their tags with map=",
)


class Words(NamedTuple):
    """`starts` has each word's first character, or is None for plain text, whose words are the tokenizer's."""

    text: str
    starts: Array | None

    @property
    def identity(self) -> str:
        return "" if self.starts is None else self.starts.tobytes().hex()


def read_words(rows: Rows, column: str, backend: Callable[[], Backend], *, inference: bool) -> list[Words]:
    """A text in place of the list is split at white space or, in `inference`, left to the tokenizer."""
    values = rows.column(column)
    lists = [_words(rows, row, column, value, inference) for row, value in enumerate(values)]
    dropped = without_tokens([word for words in lists for word in words or ()], backend()) if any(lists) else set()
    found = []
    for row, words in enumerate(lists):
        if words is None:
            found.append(Words(values[row], None))
            continue
        if not dropped.isdisjoint(words):
            rows.note(row, _STOOD_IN)
            words = [STAND_IN_WORD * len(word) if word in dropped else word for word in words]
        found.append(Words(" ".join(words), offsets_of([len(word) + 1 for word in words])[:-1].astype(np.int32)))
    return found


def as_words(value: Any, column: str) -> list[Any]:
    """A list as it is, and a text split at white space."""
    refuse_list_as_text(value, column)
    value = value.split() if isinstance(value, str) else value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(value, list | tuple) or not all(isinstance(word, str | int | float) for word in value):
        raise Fault(
            "wrong type", column, f"it must have an entry for each word, unlike {show(value)}", "Convert it with map="
        )
    return list(value)


def _words(rows: Rows, row: int, column: str, value: Any, inference: bool) -> list[str] | None:
    """None for plain text."""
    if value is None:
        rows.fail_missing(row, column)
        return []
    try:
        words = as_words(value, column)
        if not words:
            raise Fault("empty text", column, "it has no words", "Skip such records with on_error='skip'")
        if "" in words:
            problem = f"word {words.index('')} has no characters"
            raise Fault("empty text", column, problem, "Remove it and its tag with map=")
    except Fault as fault:
        rows.fail(row, fault)
        return []
    return None if inference and isinstance(value, str) else list(map(str, words))

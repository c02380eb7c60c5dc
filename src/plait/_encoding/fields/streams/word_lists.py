"""A column that holds a list of words, read as the text that they make when joined by spaces."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from plait._core.errors import Fault, show
from plait._core.notes import Note
from plait._core.ragged import Array, offsets_of
from plait._encoding.fields.items import Items
from plait._encoding.fields.reading import as_python
from plait._encoding.text.backend import backend_of
from plait._encoding.text.tokenizer import Tokenizer
from plait._encoding.text.words import STAND_IN_WORD, words_without_tokens
from plait._input.records import refuse_list_as_text

_STOOD_IN = Note(
    f"a word gives no token, so {STAND_IN_WORD} stands in for it and bears its tag",
    "Remove such words and their tags with map=",
)


class Words(NamedTuple):
    """A text and the first character of each word. `starts` is None for plain text, which the tokenizer splits."""

    text: str
    starts: Array | None

    @property
    def identity(self) -> str:
        return "" if self.starts is None else self.starts.tobytes().hex()


def read_words(items: Items, column: str, tokenizer: Tokenizer, *, inference: bool) -> list[Words]:
    """Read lists of words. A text in place of a list is split at white space or, in inference, left whole."""
    values = items.column(column)
    lists = [_words(items, item, column, value, inference) for item, value in enumerate(values)]
    all_words = [word for words in lists for word in words or ()]
    dropped = words_without_tokens(all_words, backend_of(tokenizer)) if all_words else set()
    found = []
    for item, words in enumerate(lists):
        if words is None:
            found.append(Words(values[item], None))
            continue
        if not dropped.isdisjoint(words):
            items.note(item, _STOOD_IN)
            words = [STAND_IN_WORD * len(word) if word in dropped else word for word in words]
        found.append(Words(" ".join(words), offsets_of([len(word) + 1 for word in words])[:-1].astype(np.int32)))
    return found


def as_words(value: Any, column: str) -> list[Any]:
    """Return a list as it is, and a text split at white space."""
    refuse_list_as_text(value, column)
    value = value.split() if isinstance(value, str) else as_python(value)
    if not isinstance(value, list | tuple) or not all(isinstance(word, str | int | float) for word in value):
        raise Fault(
            "wrong type", column, f"it must have an entry for each word, unlike {show(value)}", "Convert it with map="
        )
    return list(value)


def _words(items: Items, item: int, column: str, value: Any, inference: bool) -> list[str] | None:
    """Return an item's words, or None for plain text."""
    if value is None:
        items.fail_missing(item, column)
        return []
    try:
        words = as_words(value, column)
        if not words:
            raise Fault("empty text", column, "it has no words", "Skip such records with on_error='skip'")
        if "" in words:
            problem = f"word {words.index('')} has no characters"
            raise Fault("empty text", column, problem, "Remove it and its tag with map=")
    except Fault as fault:
        items.fail(item, fault)
        return []
    return None if inference and isinstance(value, str) else list(map(str, words))

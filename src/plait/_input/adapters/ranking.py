"""A source with scored candidates, as BRIO keeps it or as plain objects."""

from __future__ import annotations

from typing import Any

from plait._input.adapters.base import BuiltIn, find, joined
from plait._input.records import Adapted, Record

_ALIASES = {
    "source": ("article", "source"),
    "reference": ("reference", "abstract"),
    "candidates": ("candidates",),
}
_UNTOKENIZED = {"source": "article_untok", "reference": "abstract_untok", "candidates": "candidates_untok"}
_COLUMNS = (*(name for names in _ALIASES.values() for name in names), *_UNTOKENIZED.values())


def adapt(record: Record, *, score: str | None) -> Adapted:
    """Give the record `source`, `reference` and `candidates`. A candidate has a `text`, and its score under `score`."""
    adapted = Adapted(record)
    adapted.private = ("text", "score", (score or "score").partition(".")[0])
    for column, aliases in _ALIASES.items():
        name, value = find(record, (_UNTOKENIZED[column], *aliases))
        adapted.used.update((name, *aliases) if name == _UNTOKENIZED[column] else (name,))
        adapted.names[column] = find(record, aliases)[0] if value is None else name
        adapted[column] = value if column == "candidates" else joined(value, " ")
    if isinstance(adapted["candidates"], list | tuple):
        adapted["candidates"] = [_candidate(candidate, score or "score") for candidate in adapted["candidates"]]
    return adapted


def _candidate(candidate: Any, score: str) -> Any:
    match candidate:
        case {"text": text}:
            return {**candidate, "text": joined(text, " ")}
        case [list() | tuple() as text, value] | [str() as text, int() | float() as value]:
            return {"text": joined(text, " "), score: value}
    return candidate if isinstance(candidate, dict) else {"text": joined(candidate, " ")}


RANKING = BuiltIn(adapt, _COLUMNS)

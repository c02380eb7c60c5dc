"""A source with scored candidates, as BRIO keeps it or as plain objects."""

from __future__ import annotations

from typing import Any

from plait._input.adapters.aliases import find, joined
from plait._input.adapters.built_in import BuiltIn
from plait._input.records import Adapted, Record

_ALIASES = {
    "source": ("article", "source"),
    "reference": ("reference", "abstract"),
    "candidates": ("candidates",),
}
_UNTOKENIZED = {"source": "article_untok", "reference": "abstract_untok", "candidates": "candidates_untok"}
_COLUMNS = (*(name for names in _ALIASES.values() for name in names), *_UNTOKENIZED.values())


def adapt(record: Record, *, score: str | None) -> Adapted:
    """To `source`, `reference` and `candidates`, each with its `text` and, under the name `score`, its score."""
    columns = Adapted(record)
    columns.private = ("text", "score", (score or "score").partition(".")[0])
    for column, aliases in _ALIASES.items():
        name, value = find(record, (_UNTOKENIZED[column], *aliases))
        columns.used.update((name, *aliases) if name == _UNTOKENIZED[column] else (name,))
        columns.names[column] = find(record, aliases)[0] if value is None else name
        columns[column] = value if column == "candidates" else joined(value, " ")
    if isinstance(columns["candidates"], list | tuple):
        columns["candidates"] = [_candidate(candidate, score or "score") for candidate in columns["candidates"]]
    return columns


def _candidate(candidate: Any, score: str) -> Any:
    match candidate:
        case {"text": text}:
            return {**candidate, "text": joined(text, " ")}
        case [list() | tuple() as text, value] | [str() as text, int() | float() as value]:
            return {"text": joined(text, " "), score: value}
    return candidate if isinstance(candidate, dict) else {"text": joined(candidate, " ")}


RANKING = BuiltIn(adapt, _COLUMNS)

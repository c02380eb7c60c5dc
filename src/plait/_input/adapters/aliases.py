"""Find a column that goes by several names."""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from plait._core.errors import Fault, show
from plait._input.records import Record


def find(record: Record, aliases: Sequence[str]) -> tuple[str, Any]:
    """The first name that has a value, and that value; else a name to report as missing, and None."""
    empty = None
    for name in aliases:
        if name in record:
            if record[name] is not None:
                return name, record[name]
            empty = empty or name
    return empty or aliases[0], None


def refuse_misspelt(record: Record, aliases: tuple[str, ...], known: frozenset[str] | tuple[str, ...]) -> None:
    """For an optional column that is absent: a near miss would otherwise be ignored without a word."""
    if found := _misspelt(tuple(record), aliases, known):
        column, meant = found
        problem = f"this column is not read, but looks like {show(meant)}"
        raise Fault("misspelt column", column, problem, "Rename it, or remove it with map=")


@lru_cache(maxsize=256)
def _misspelt(
    columns: tuple[str, ...], aliases: tuple[str, ...], known: frozenset[str] | tuple[str, ...]
) -> tuple[str, str] | None:
    for column in columns:
        if column not in known and column not in aliases:
            for close in difflib.get_close_matches(str(column).strip().lower(), aliases, n=1, cutoff=0.85):
                return column, close
    return None


def as_list(value: Any) -> list[Any]:
    if value is None or type(value) is list:
        return value or []
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, list | tuple) else [] if value == "" else [value]


def joined(value: Any, separator: str) -> Any:
    """A list of sentences as one text; anything else as it is."""
    is_sentences = isinstance(value, list | tuple) and all(isinstance(part, str) for part in value)
    return separator.join(value) if is_sentences else value

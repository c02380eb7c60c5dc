"""What all adapters share: how one is declared, and helpers that find and read a record's columns."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from plait._core.errors import Fault, show
from plait._input.reading.source import FileLayout
from plait._input.records import Adapted, Record
from plait._input.unread import Needed

_DECIMAL = re.compile(r"[-+]?\d+(\.\d*|(\.\d*)?[eE][-+]?\d\d?)")


class BuiltIn(NamedTuple):
    """An adapter's function, and what it may read.

    Attributes:
        adapt: Adapts one record. It takes the adapter's options as keywords.
        columns: All the columns that it may read. A name that ends in "_1" stands for every number.
        common_names: Those `columns` that files often use for something else, and that may well stay unread.
        needed: The words that mark an unread column as one that the adapter must not pass over.
        hints: For a known column that is left unread, how to use it.
        table_row: Adapts one row of a table, such as a corpus.
        differs_in_inference: Whether `adapt` also takes the keyword `inference`.
        layout: A file layout that it reads besides tables and JSON.
        named_columns: Gives more columns that it may read, from its options.
        named_are_common: Whether those count among `common_names` too.
        faults_among: Finds the faults that show only beside other records, by the records' indices.
        split_by: One of its own columns. Records with the same text there stay on one side of a split.
    """

    adapt: Callable[..., Adapted]
    columns: tuple[str, ...]
    common_names: tuple[str, ...] = ()
    needed: Needed | None = None
    hints: Mapping[str, str] = {}
    table_row: Callable[[Any], Record] = dict
    differs_in_inference: bool = False
    layout: FileLayout | None = None
    named_columns: Callable[..., tuple[str, ...]] | None = None
    named_are_common: bool = False
    split_by: str | None = None
    faults_among: Callable[[Sequence[Record]], dict[int, Fault]] | None = None


def find(record: Record, aliases: Sequence[str]) -> tuple[str, Any]:
    """Return the first of the `aliases` that has a value, and that value. Else return a name to report, and None."""
    empty = None
    for name in aliases:
        if name in record:
            if record[name] is not None:
                return name, record[name]
            empty = empty or name
    return empty or aliases[0], None


def refuse_misspelt(record: Record, aliases: tuple[str, ...], known: frozenset[str] | tuple[str, ...]) -> None:
    """Refuse a column that is not `known` and looks like one of the `aliases` of an absent, optional column."""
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
            close = difflib.get_close_matches(str(column).strip().lower(), aliases, n=1, cutoff=0.85)
            if close:
                return column, close[0]
    return None


def as_list(value: Any) -> list[Any]:
    """Return a list or an array as a list, None and "" as an empty list, and any other value as a list of one."""
    if value is None or type(value) is list:
        return value or []
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value == "" else [value]


def joined(value: Any, separator: str) -> Any:
    """Join a list of sentences into one text. Return any other value as it is."""
    is_sentences = isinstance(value, list | tuple) and all(isinstance(sentence, str) for sentence in value)
    return separator.join(value) if is_sentences else value


def spelling(label: object) -> str:
    """Return a label as text, so that 1, 1.0, True and " 1" all give "1"."""
    if label is None:
        return ""
    text = str(int(label) if isinstance(label, bool) else label).strip()
    is_whole = _DECIMAL.fullmatch(text) and float(text).is_integer()
    return str(int(float(text))) if is_whole else text

"""A record, and the ways to read a column or an id from one."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from plait._core.errors import Fault, show

Record = Mapping[str, Any]

ID_COLUMNS = ("id", "_id", "docid", "doc_id")

COUNTS_AS = "/counts_as"
"""A key under which an adapter may name another Take's column. The member then gets that Take's `constants`."""

_OBJECTS = (dict, Mapping)  # a check for dict alone is much faster, so it comes first
_TRUTHS = {"yes": True, "true": True, "no": False, "false": False}
_LIST_AS_TEXT = re.compile(r"""\[\s*(\]|\{.*\}\s*\]|(["']).*["']\s*\])\Z""", re.DOTALL)
_EXACT_IN_A_FLOAT = 1 << 53  # a larger float may have been rounded to another record's id


class Adapted(dict[str, Any]):
    """A record as an adapter hands it on: the source's columns, with the adapter's own added.

    Attributes:
        source: The record as it was read.
        names: The source's name for each of the adapter's columns, so that errors speak of the user's file.
        used: The source's columns that went into the adapter's own, and so do not count as unread.
        private: The record's columns that a group's members do not inherit.
        has_positives: Whether a group's first Take holds positives, which the later Takes must not repeat.
        members_differ: Whether a group's members must stay different, so that no cut may make two of them equal.
    """

    private: Collection[str] = ()
    has_positives = False
    members_differ = False

    def __init__(self, source: Record) -> None:
        super().__init__(source)
        self.source = source
        self.names: dict[str, str] = {}
        self.used: set[str] = set()


def lookup(value: Any, path: str) -> Any:
    """Return the value at a dotted path such as "ctxs.0.text", or None. A key that itself has dots comes first."""
    if isinstance(value, _OBJECTS):
        found = value.get(path)
        if found is not None or "." not in path:
            return found
        head, _, rest = path.partition(".")
        return lookup(value.get(head), rest)
    head, _, rest = path.partition(".")
    if isinstance(value, list | tuple) and head.isdecimal() and int(head) < len(value):
        return lookup(value[int(head)], rest) if rest else value[int(head)]
    return None


def has_column(record: Record | None, path: str) -> bool:
    """Say whether a record has this column, even if it is null."""
    return record is not None and (path in record or path.partition(".")[0] in record)


def refuse_list_as_text(value: Any, column: str) -> None:
    """Refuse a text such as "['a', 'b']", which is how a CSV file holds a list."""
    if isinstance(value, str) and _LIST_AS_TEXT.match(value):
        problem = f"{show(value)} looks like a list written as text"
        raise Fault("wrong type", column, problem, "Parse it with map=, or wrap it in a list if it is one text")


def paths_in(value: Any, depth: int = 2) -> list[str]:
    """List the dotted paths in a record, for a message: {"a": {"b": 1}, "c": 2} gives ["a.b", "c"]."""
    if not depth or not isinstance(value, Mapping):
        return []
    return [f"{key}.{rest}" if rest else str(key) for key in value for rest in paths_in(value[key], depth - 1) or [""]]


def missing(column: str, present: Iterable[str]) -> Fault:
    """Return the fault for a column without a value. `present` are the columns that the record has."""
    present = list(present)
    if column in present:
        return Fault("missing column", column, "it is empty", "Fill it in, or skip such records with on_error='skip'")
    cure = "; name the right one, or rename it with map="
    fault = Fault("missing column", column, "it is missing", f"The columns are {show(present)}{cure}")
    return fault.suggesting(column, present, "The nearest column is {}" + cure)


def id_of(record: Record) -> str | None:
    """Return the id in the first of `ID_COLUMNS` that has a value, as text."""
    value = next((record[name] for name in ID_COLUMNS if record.get(name) is not None), None)
    return id_text(value)


def id_text(value: object) -> str | None:
    """Return an id as text, so that 7, 7.0 and "7" are one id. Return None for a value that cannot be an id."""
    if isinstance(value, float) and value.is_integer() and abs(value) < _EXACT_IN_A_FLOAT:
        value = int(value)
    return str(value) if isinstance(value, str | int | np.integer) and value != "" else None


def truth_indices(texts: Sequence[Any]) -> dict[bool, int]:
    """Find the indices of the texts that mean True and False: ["No", "Yes."] gives {False: 0, True: 1}."""
    words = (str(text).strip(" .").lower() for text in texts)
    return {_TRUTHS[word]: index for index, word in enumerate(words) if word in _TRUTHS}

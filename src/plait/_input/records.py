"""A record, and the ways to read a column or an id from one."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from plait._core.errors import Fault, show

_OBJECTS = (dict, Mapping)  # the first is checked much faster


def lookup(value: Any, path: str) -> Any:
    """The value at a dotted path, or None. A key that itself holds dots comes first, and a number indexes a list."""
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


Record = Mapping[str, Any]


COUNTS_AS = "/counts_as"
"""A key that an adapter may give a member: the column of another Take, whose constants the member then has."""


_LIST_AS_TEXT = re.compile(r"""\[\s*(\]|\{.*\}\s*\]|(["']).*["']\s*\])\Z""", re.DOTALL)


def refuse_list_as_text(value: Any, column: str) -> None:
    """As a CSV file holds a list."""
    if isinstance(value, str) and _LIST_AS_TEXT.match(value):
        problem = f"{show(value)} looks like a list written as text"
        raise Fault("wrong type", column, problem, "Parse it with map=, or wrap it in a list if it is one text")


def paths_in(value: Any, depth: int = 2) -> list[str]:
    if not depth or not isinstance(value, Mapping):
        return []
    return [f"{key}.{rest}" if rest else str(key) for key in value for rest in paths_in(value[key], depth - 1) or [""]]


def missing(column: str, present: Iterable[str]) -> Fault:
    present = list(present)
    if column in present:
        return Fault("missing column", column, "it is empty", "Fill it in, or skip such records with on_error='skip'")
    cure = "; name the right one, or rename it with map="
    fault = Fault("missing column", column, "it is missing", f"The columns are {show(present)}{cure}")
    return fault.suggesting(column, present, "The nearest column is {}" + cure)


class Adapted(dict[str, Any]):
    """An adapter's record. `names` gives the source's name for a column, so that messages speak of the user's file.

    Attributes:
        used: The source's columns that went into the adapter's own.
        private: Columns that a group's members do not inherit.
        has_positives: Whether a group's first Take holds positives, which the later ones must not repeat.
        members_differ: Whether a group's members are told apart, so that no cut may make two of them equal.
    """

    private: Collection[str] = ()
    has_positives = False
    members_differ = False

    def __init__(self, source: Record) -> None:
        super().__init__(source)
        self.source = source
        self.names: dict[str, str] = {}
        self.used: set[str] = set()


ID_COLUMNS = ("id", "_id", "docid", "doc_id")


_EXACT_IN_A_FLOAT = 1 << 53  # a larger one may have been rounded to another row's id


def id_of(row: Record) -> str | None:
    """Ids compare as text, so that 7 and "7" are one id."""
    value = next((row[name] for name in ID_COLUMNS if row.get(name) is not None), None)
    return id_text(value)


def id_text(value: object) -> str | None:
    if isinstance(value, float) and value.is_integer() and abs(value) < _EXACT_IN_A_FLOAT:
        value = int(value)
    return str(value) if isinstance(value, str | int | np.integer) and value != "" else None


def truth_places(texts: Sequence[Any]) -> dict[bool, int]:
    """Where True and False stand among such texts as "Yes" and "No"."""
    words = (str(text).strip(" .").lower() for text in texts)
    return {
        word in ("yes", "true"): place for place, word in enumerate(words) if word in ("yes", "true", "no", "false")
    }

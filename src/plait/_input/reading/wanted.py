"""Which columns of a source are worth reading."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

FileLayout = Literal["lines", "conll", "squad"]

_NUMBERED = re.compile(r"(.*?)[ _]?\d+")


@dataclass(frozen=True)
class Wanted:
    """The top-level columns that may be read. Readers may give None for the values of all others.

    Attributes:
        names: In these, "negative_1" stands for every numbered negative.
        watches: Whether a column that is not read looks as if it matters. Readers then tell if it is filled.
        as_text: Those that a template reads, and that stay text where Arrow says that they hold JSON.
        as_given: Those that are only kept, and stay as Arrow gives them.
        has_chats: Whether the nulls that Arrow adds to objects would show.
        layout: A way of keeping records that only some recipes read, and that no file's name or start gives away.
        words: For "conll", the column that has the words.
        tags: And the one that has their tags.
    """

    names: frozenset[str]
    watches: Callable[[str], bool]
    as_text: frozenset[str]
    as_given: frozenset[str]
    has_chats: bool
    layout: FileLayout | None = None
    words: str = ""
    tags: str = ""

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __contains__(self, name: object) -> bool:
        if name in self.names:
            return True
        numbered = _NUMBERED.fullmatch(str(name))
        if numbered is None:
            return False
        return not self.names.isdisjoint([f"{numbered[1].lower()}_1", f"{str(name).rstrip('0123456789')}1"])

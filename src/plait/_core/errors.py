"""The errors that plait raises, and helpers for their messages."""

from __future__ import annotations

import copy
import difflib
import reprlib
from collections.abc import Collection, Iterable
from itertools import islice
from typing import NamedTuple


class Error(ValueError):
    """The base of plait's errors."""

    def __str__(self) -> str:
        return "\n".join(map(visible, super().__str__().split("\n")))


class SpecError(Error):
    """A spec, a recipe or a loader was declared in a way that cannot work."""


class StoreError(Error):
    """A prepared dataset is missing, damaged, too new or in the way."""


class RecordError(Error):
    """A record, or the file that holds it, cannot be used. Says where, in which field, what is wrong and the cure."""

    def __init__(self, where: str, field: str | None, problem: str, cure: str) -> None:
        super().__init__(where, field, problem, cure)
        self.where, self.field, self.problem, self.cure = where, field, problem, cure

    def __str__(self) -> str:
        field = f", field {self.field!r}" if self.field else ""
        return visible(f"{self.where}{field}: {self.problem}. {self.cure}.")


class MissingAttribute(Error, AttributeError):
    """Raised for an attribute that only some datasets have. It is an AttributeError, so `hasattr` works."""


class Origin(NamedTuple):
    """Where a record stands in its source, as in `train.jsonl, line 12`."""

    file: str | None
    unit: str
    number: int

    def __str__(self) -> str:
        position = f"{self.unit} {self.number}"
        return f"{self.file}, {position}" if self.file else position


class Fault(Exception):
    """What is wrong with a record, raised by code that does not know its file and line. `at` adds those.

    Attributes:
        reason: A few fixed words, such as "missing column". Skipped records are counted by it.
        field: The record's column that is at fault.
        problem, cure: The first starts in lower case and the second with a capital. Neither ends with a full stop.
        expected: Whether the spec asks to skip such records, whatever `on_error` says.
    """

    expected = False
    _misspelling: tuple[object, Collection[object], str] | None = None

    def __init__(self, reason: str, field: str | None, problem: str, cure: str) -> None:
        super().__init__(reason, field, problem, cure)
        self.reason, self.field, self.problem, self.cure = reason, field, problem, cure

    def in_field(self, field: str | None) -> Fault:
        """Return a copy that names another column."""
        moved = copy.copy(self)
        moved.field = field
        return moved

    def suggesting(self, name: object, known: Collection[object], cure: str = "The nearest is {}") -> Fault:
        """Have `at` give this cure instead if `name` looks like a misspelling of one of the `known` names."""
        self._misspelling = name, known, cure
        return self

    def at(self, where: Origin | str, *, search: bool = True) -> RecordError:
        """Return the error for users. Without `search` it looks for no misspelling, which is slow for many records."""
        if search and self._misspelling and (close := nearest(*self._misspelling[:2])):
            return RecordError(str(where), self.field, self.problem, self._misspelling[2].format(show(close)))
        return RecordError(str(where), self.field, self.problem, self.cure)


class SourceFault(Fault):
    """A fault that puts all records in doubt, such as labels that count from 1. `on_error="skip"` does not skip it."""


class TooLong(Fault):
    """A row over the limit of a stream with `too_long="skip"`."""

    expected = True

    @classmethod
    def of(cls, field: str | None, limit: int) -> TooLong:
        problem = f"it is over the limit of {limit} tokens, and too_long='skip' allows no cut"
        return cls("too long", field, problem, "Raise max_length, or pass too_long='cut'")


class Blank(Fault):
    """A document without text, such as the line between two paragraphs. It is skipped, since it has no target."""

    expected = True


_LONGEST_NAME = 200
_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 60
_SHORT.maxlevel = 2
_SHORT.maxlist = _SHORT.maxtuple = 12


def show(value: object) -> str:
    """Return a short repr of a user's value for a message, with control characters escaped."""
    return _SHORT.repr(value)


def visible(text: str) -> str:
    r"""Escape the characters that a terminal or a browser would obey or hide, so that ESC becomes `\x1b`."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else letter.encode("unicode_escape").decode() for letter in text)


def not_among(reason: str, field: str | None, problem: str, name: object, known: Collection[object]) -> Fault:
    """Return the fault for a record whose value is none of the `known` ones."""
    some = list(islice(known, _SHORT.maxlist + 1))
    return Fault(reason, field, problem, f"Choose from {show(some)}").suggesting(name, known)


def nearest(name: object, known: Iterable[object]) -> str | None:
    """Return the known name that `name` most likely misspells, if any."""
    by_lower = {str(other).lower(): str(other) for other in known}
    close = difflib.get_close_matches(str(name)[:_LONGEST_NAME].lower(), by_lower, n=1)
    return by_lower[close[0]] if close else None


def suggest(name: object, known: Iterable[object]) -> str:
    """Return a cure for an unknown name: the nearest real one, or else all of them."""
    known = list(known)
    close = nearest(name, known)
    return f"The nearest is {show(close)}" if close else f"Choose from {show(known)}"

"""Classes by name, and the numbers that a model knows them by."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np

from plait._core.errors import Fault, SpecError, not_among, show
from plait._core.ragged import Array
from plait._input.records import truth_places

_TRUTH = {"true": "1", "false": "0"}
MISSING_WORDS = frozenset({"n/a", "#n/a", "<na>", "na", "nan", "null"})  # what spreadsheets, R and pandas write


def class_name(label: object) -> str:
    """1, 1.0, True and " 1" are one class, since files of unlike formats give each. "" is none."""
    if label is None or label != label:  # pandas writes NaN for nothing
        return ""
    text = unicodedata.normalize("NFC", str(label).strip())
    return _TRUTH.get(text.lower()) or (text[:-2] if text.endswith(".0") and is_number(text) else text)


def plain_spelling(name: str) -> str:
    """ "Not spam." and "not_spam" are alike in it. Tags such as "PRP$", "$." and "." stay apart."""
    name = name.casefold()
    bare = name.strip("\"'.")
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", bare) if sum(map(str.isalnum, bare)) > 1 else name


def is_number(name: str) -> bool:
    try:
        float(name)
    except ValueError:
        return False
    return any(map(str.isdigit, name))  # "nan" and "infinity" may well be classes


def checked_classes(classes: object) -> tuple[Any, ...] | None:
    if classes is None:
        return None
    listed = tuple(classes) if isinstance(classes, list | tuple | range) else ()
    names = {class_name(each) for each in listed if isinstance(each, str | int)} - {""}
    if not listed or len(names) != len(listed):
        raise SpecError(f"classes must list distinct names, such as ['negative', 'positive'], not {show(classes)}.")
    return listed


def count_classes(classes: Sequence[Any], numbers: Array) -> dict[str, int]:
    counts = np.bincount(numbers[numbers >= 0].astype(np.int64), minlength=len(classes))
    return dict(zip(map(str, classes), counts.tolist(), strict=True))


class Classes:
    """A label is a class's name or, if no name is a number, its place in the list."""

    def __init__(self, classes: Sequence[Any]) -> None:
        self._names = [class_name(each) for each in classes]
        self._numbers = {name: number for number, name in enumerate(self._names)}
        if not any(map(is_number, self._names)):
            self._numbers |= {str(number): number for number in range(len(classes))}
        self._by_spelling = {plain_spelling(name): name for name in self._names}
        self._truths = truth_places(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def number_of(self, label: object, column: str) -> int:
        if isinstance(label, bool) and label in self._truths:
            return self._truths[label]
        number = self._numbers.get(class_name(label)) if isinstance(label, str | int | float) else None
        if number is None:
            raise self._unknown(label, column)
        return number

    def _unknown(self, label: object, column: str) -> Fault:
        name, problem = class_name(label), f"{show(label)} is not among the {len(self)} classes"
        if twin := self._by_spelling.get(plain_spelling(name)):
            cure = f"Write it as {show(twin)}, or list it in classes= if it is a class of its own"
        elif name.lower() in MISSING_WORDS or name == "-":
            cure = "If it means no label, skip such records with on_error='skip'. If it is a class, list it in classes="
        else:
            return not_among("unknown class", column, problem, str(label), self._names)
        return Fault("unknown class", column, problem, cure)

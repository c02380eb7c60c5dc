"""Classes: their names, the numbers that a model knows them by, and finding them in the data."""

from __future__ import annotations

import re
import unicodedata
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from plait._core.arrays import Arrays
from plait._core.errors import Fault, SpecError, not_among, show
from plait._core.ragged import Array
from plait._encoding.fields.field import Field
from plait._encoding.fields.items import Items
from plait._encoding.fields.node import Node
from plait._encoding.fields.reading import as_python
from plait._input.records import truth_indices

_TRUTH = {"true": "1", "false": "0"}
MISSING_WORDS = frozenset({"n/a", "#n/a", "<na>", "na", "nan", "null"})  # what spreadsheets, R and pandas write


def class_name(label: object) -> str:
    """Return a label as a name. 1, 1.0, True and " 1" give the same, since formats differ. No label gives ""."""
    if label is None or label != label:  # pandas writes NaN for nothing
        return ""
    text = unicodedata.normalize("NFC", str(label).strip())
    return _TRUTH.get(text.lower()) or (text[:-2] if text.endswith(".0") and is_number(text) else text)


def plain_spelling(name: str) -> str:
    """Simplify a name, so that "Not spam." and "not_spam" are alike. Tags such as "PRP$" and "$." stay apart."""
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
    """Numbers the labels. A label is a class's name or, if no name is a number, its index in the list."""

    def __init__(self, classes: Sequence[Any]) -> None:
        self._names = [class_name(each) for each in classes]
        self._numbers = {name: number for number, name in enumerate(self._names)}
        if not any(map(is_number, self._names)):
            self._numbers |= {str(number): number for number in range(len(classes))}
        self._by_spelling = {plain_spelling(name): name for name in self._names}
        self._truths = truth_indices(self._names)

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


_NO_LABEL = ("", "-1", "-100")


@dataclass
class LabelCounts:
    """The labels of one field so far.

    Attributes:
        named: Each number that came with a name beside it, as a ClassLabel's does, and that name.
        has_unnamed: Whether a label came without one.
    """

    labels: Counter[str] = field(default_factory=Counter)
    named: set[tuple[str, str]] = field(default_factory=set)
    has_unnamed: bool = False
    has_lists: bool = False

    def add(self, label: Any, name: Any) -> None:
        """Count a record's label, or its list of them. `name` is what the record has in `<column>_name`."""
        label = as_python(label)
        is_list = isinstance(label, list | tuple)
        self.has_lists |= is_list
        labels, names = (label, name) if is_list else ([label], [name])
        if not isinstance(names, list) or len(names) != len(labels):
            names = [None] * len(labels)
        for each, own_name in zip(labels, names, strict=True):
            if isinstance(each, str | int | float) and (text := class_name(each)) not in _NO_LABEL:
                self.labels[text] += 1
                if isinstance(each, int) and isinstance(own_name, str):
                    self.named.add((text, own_name))
                else:
                    self.has_unnamed = True

    @property
    def has_only_names(self) -> bool:
        """Whether no label is a number. Names among numbers are more likely faults, such as "N/A"."""
        return bool(self.labels) and not any(map(is_number, self.labels))

    @property
    def has_only_named_numbers(self) -> bool:
        return bool(self.named) and not self.has_unnamed

    def sorted_classes(self, field: str) -> list[str]:
        """Return the names in order, each in its most frequent spelling. The others, and "N/A", make bad records."""
        if numbers := sorted(filter(is_number, self.labels)):
            raise SpecError(
                f"The labels of {field!r} are names, and later numbers too, such as {numbers[0]}. "
                "Say which class each number is with classes=."
            )
        by_spelling: dict[str, str] = {}
        # SNLI writes "-" where its judges disagree. Among tags, or beside "+", it is a class.
        missing = MISSING_WORDS if self.has_lists or "+" in self.labels else MISSING_WORDS | {"-"}
        for name, _ in self.labels.most_common():
            if name.lower() not in missing:
                by_spelling.setdefault(plain_spelling(name), name)
        return sorted(by_spelling.values())

    def listed_classes(self, field: str, class_lists: Iterable[Sequence[str]]) -> list[str]:
        """Return the source's own list of classes that the names come from, which keeps their numbers.

        Names that are themselves numbers give no list, since a label without its name could then mean either.
        """
        names, with_all_names, has_lists = {name for _, name in self.named}, [], False
        for classes in class_lists:
            has_lists = True
            if self.named <= {(str(number), name) for number, name in enumerate(classes)}:
                return _usable(classes)
            if names <= set(classes):
                with_all_names.append(classes)
        if with_all_names:
            return _usable(with_all_names[0])
        if has_lists and len(self.named) > min(len(names), len(self.labels)):
            raise SpecError(
                f"The parts of the source have different classes for {field!r}, so one number stands for several of "
                f"{show(sorted(names))}. List them all in classes=."
            )
        return []


def _usable(classes: Sequence[str]) -> list[str]:
    names = set(map(class_name, classes)) - {""}
    return list(classes) if len(names) == len(classes) and not any(map(is_number, names)) else []


class ClassNode(Node):
    """A field whose values may be classes.

    Attributes:
        finds_classes: Whether it may yet have to learn them from the data, through `count_labels`.
    """

    finds_classes: bool

    @abstractmethod
    def count_labels(self, items: Items, counts: LabelCounts) -> None: ...

    def may_be_classes(self, counts: LabelCounts) -> bool:
        """Say whether the names that were counted may be numbered."""
        return True

    @abstractmethod
    def field_with(self, classes: Sequence[Any] | None, multi_label: bool) -> Field:
        """Return the field as it is once it knows its classes."""

    @abstractmethod
    def class_counts(self, arrays: Arrays, rows: Array) -> dict[str, int]:
        """Count how often these rows have each class, for `inspect`."""

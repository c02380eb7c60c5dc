"""What the labels of a source are like, and which classes follow from that."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from plait._core.errors import SpecError, show
from plait._encoding.fields.classes import MISSING_WORDS, class_name, is_number, plain_spelling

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
        """`name` is what the record has in `<column>_name`."""
        label = label.tolist() if hasattr(label, "tolist") else label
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
        """Names among numbers are more likely faults, such as "N/A"."""
        return bool(self.labels) and not any(map(is_number, self.labels))

    @property
    def has_only_named_numbers(self) -> bool:
        return bool(self.named) and not self.has_unnamed

    def sorted_classes(self, field: str) -> list[str]:
        """Of several spellings the most frequent. The others, and words such as "N/A", then make bad records."""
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
        """The one of the source's lists that the names come from, which keeps their numbers and the unused classes.

        Names that are numbers themselves give none, since a label without its name could then mean either.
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

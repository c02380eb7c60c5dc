"""Classes by name, and the numbers that a model knows them by."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from plait._core.errors import SpecError, not_among, show

_TRUTH = {"true": "1", "false": "0"}
_NO_LABEL = {"", "-1", "-100"}


def class_name(label: object) -> str:
    """1, 1.0, True and " 1" are one class, since files of unlike formats give each. "" is none."""
    if label is None or label != label:  # pandas writes NaN for nothing
        return ""
    text = str(label).strip()
    return _TRUTH.get(text.lower()) or (text[:-2] if text.endswith(".0") and _is_number(text) else text)


def truth_places(texts: Sequence[Any]) -> dict[bool, int]:
    """Where True and False stand among such texts as "Yes" and "No"."""
    words = (str(text).strip(" .").lower() for text in texts)
    return {
        word in ("yes", "true"): place for place, word in enumerate(words) if word in ("yes", "true", "no", "false")
    }


def _is_number(name: str) -> bool:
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


class Classes:
    """A label is a class's name or, if no name is a number, its place in the list."""

    def __init__(self, classes: Sequence[Any]) -> None:
        self._names = [class_name(each) for each in classes]
        self._numbers = {name: number for number, name in enumerate(self._names)}
        if not any(map(_is_number, self._names)):
            self._numbers |= {str(number): number for number in range(len(classes))}

        self._truths = truth_places(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def number_of(self, label: object, column: str) -> int:
        if isinstance(label, bool) and label in self._truths:
            return self._truths[label]
        number = self._numbers.get(class_name(label)) if isinstance(label, str | int | float) else None
        if number is None:
            problem = f"{show(label)} is not among the {len(self)} classes"
            raise not_among("unknown class", column, problem, str(label), self._names)
        return number


@dataclass
class LabelsSeen:
    """What a column's labels are like."""

    names: set[str] = field(default_factory=set)
    has_lists: bool = False

    def add(self, label: Any) -> None:
        label = label.tolist() if hasattr(label, "tolist") else label
        is_list = isinstance(label, list | tuple)
        self.has_lists |= is_list
        self.names.update(
            class_name(each) for each in (label if is_list else [label]) if isinstance(each, str | int | float)
        )
        self.names -= _NO_LABEL

    @property
    def has_only_names(self) -> bool:
        """Names among numbers are more likely faults, such as "N/A"."""
        return bool(self.names) and not any(map(_is_number, self.names))

    def classes(self, field: str) -> list[str]:
        if numbers := sorted(filter(_is_number, self.names)):
            raise SpecError(
                f"The labels of {field!r} are names, and later numbers too, such as {numbers[0]}. "
                "Say which class each number is with classes=."
            )
        return sorted(self.names)

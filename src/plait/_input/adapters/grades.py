"""What a passage itself says of its relevance, which must agree with the list that it is in."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from plait._core.errors import Fault
from plait._input.adapters.base import as_list

_KEYS = (
    *("label", "labels", "relevance", "rel", "relevant", "is_relevant", "selected", "is_selected"),
    *("is_positive", "is_gold", "isgold", "is_supporting"),
)
_ANY_KEY = frozenset(_KEYS)
_WORDS = dict.fromkeys(("true", "yes", "relevant", "positive"), 1.0)
_WORDS |= dict.fromkeys(("false", "no", "irrelevant", "negative"), 0.0)


def grade_of(value: Any) -> float | None:
    """Return a judgment as a number, which is 0 or less for an irrelevant passage. None if it is no judgment."""
    try:
        grade = float(_WORDS.get(value.strip().lower(), value) if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        return None
    return None if math.isnan(grade) else grade


def own_grades(passages: Any) -> dict[int, float]:
    """Return the grade of each passage that has one, by its index. `passages` are objects, or parallel lists."""
    if isinstance(passages, dict):
        values = as_list(_judgment(passages))
    elif dict in map(type, listed := as_list(passages)):
        values = [_judgment(passage) if isinstance(passage, dict) else None for passage in listed]
    else:
        return {}
    return graded(values)


def graded(values: Sequence[Any]) -> dict[int, float]:
    """Return the grade of each value that is a judgment, by its index."""
    grades = {index: grade_of(value) for index, value in enumerate(values) if value is not None}
    return {index: grade for index, grade in grades.items() if grade is not None}


def require_right_roles(names: Sequence[str], positives: dict[int, float], negatives: dict[int, float]) -> None:
    """Refuse a passage whose grade contradicts its list. `names` are the columns of the positives and the negatives.

    A negative may have some relevance, as long as it has less than every positive.
    """
    cure = "Move it to the other list with map=, or remove the judgment if it means something else"
    for index, grade in positives.items():
        if grade <= 0:
            raise Fault("wrong role", f"{names[0]}[{index}]", f"it is a positive, but judged {grade:g}", cure)
    least = min(positives.values(), default=1)
    for index, grade in negatives.items():
        if grade >= least:
            raise Fault("wrong role", f"{names[1]}[{index}]", f"it is a negative, but judged {grade:g}", cure)


def _judgment(passage: dict[str, Any]) -> Any:
    if _ANY_KEY.isdisjoint(passage):
        return None
    return next((passage[key] for key in _KEYS if passage.get(key) is not None), None)

"""Class labels, as numbers or names, turned into the words that answer a prompt."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from plait._core.errors import Fault, not_among, show
from plait._input.adapters.built_in import BuiltIn
from plait._input.records import Adapted, Record

_COLUMNS = ("label", "label_name")
_DECIMAL = re.compile(r"[-+]?\d+(\.\d*|(\.\d*)?[eE][-+]?\d\d?)")
_UNLABELLED = ("", "-1", "nan")


def adapt(record: Record, *, answers: Mapping[str, str], lower: Sequence[str]) -> Adapted:
    """`answers` maps each spelling of a label to its answer. The columns in `lower` lose their case and odd spacing."""
    columns = Adapted(record)
    for name in lower:
        if isinstance(columns.get(name), str):
            columns[name] = " ".join(columns[name].lower().split())
    label, name = spelling(record.get("label")), spelling(record.get("label_name"))
    answer = answers.get(name) or answers.get(label) or answers.get(label.lower())
    if answer is None and label not in _UNLABELLED:
        problem = f"the label {show(record.get('label'))} has no answer"
        if label.isdecimal() and not any(known.isdecimal() for known in answers):
            cure = "Copies of a task number their labels differently, so say which is which with answers={0: ...}"
            raise Fault("answer not allowed", "label", problem, cure)
        raise not_among("answer not allowed", "label", problem, label, answers)
    columns["label"] = answer
    columns.used.add("label_name")
    return columns


def spelling(label: object) -> str:
    """1, 1.0, True and " 1" are one label."""
    text = "" if label is None else str(int(label) if isinstance(label, bool) else label).strip()
    is_whole = _DECIMAL.fullmatch(text) and float(text).is_integer()
    return str(int(float(text))) if is_whole else text


LABELS = BuiltIn(adapt, _COLUMNS)

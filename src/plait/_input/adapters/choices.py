"""Multiple choice as the benchmarks keep it, and class labels turned into the words that answer a prompt."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from string import ascii_uppercase
from typing import Any

from plait._core.errors import Fault, SourceFault, not_among, show
from plait._input.adapters.base import BuiltIn, as_list, find, spelling
from plait._input.records import Adapted, Record, lookup, missing, paths_in, refuse_list_as_text, truth_indices
from plait._input.unread import Needed

_LISTS = ("choices", "options", "endings")
_STEMS = ("choice", "option", "ending", "sol", "answer")
_LETTERS = tuple(ascii_uppercase[:10])
_LABELS = ("label", "answerKey", "answer_index", "answer", "gold")
_UNLABELLED = ("", "-1", "nan")
_COLUMN = re.compile(r"(.*?)[ _]?(\d{1,4}|[A-J]|(?<=_)[a-j])")

_COMMON_NAMES = (*_LISTS[1:], *_LABELS[1:], *_LETTERS)
# The columns that an answer may rest on.
_QUESTION_COLUMNS = ("question", "context", "passage", "article", "paragraph", "story", "premise")
_COLUMNS = (*_LISTS, *_LABELS, *_LETTERS, *_QUESTION_COLUMNS)


def _named_columns(*, choices: str | Sequence[str], prompt: Sequence[str]) -> tuple[str, ...]:
    """List the columns that the adapter may read with this value of `choices`."""
    if not isinstance(choices, str):
        return tuple(choices)
    endings = ("_1", *_LETTERS, *(f"_{letter}" for letter in (*_LETTERS, *map(str.lower, _LETTERS))))
    return (choices, choices.partition(".")[0], *(stem + end for stem in _stems(choices) for end in endings))


def adapt_options(record: Record, *, choices: str | Sequence[str], prompt: Sequence[str]) -> Adapted:
    """Give the record `options`, whose members have an `option`, and `label`, the index of the right option.

    The options may be a list, numbered or lettered columns, or ARC's texts with their keys. `prompt` names columns.
    """
    adapted = Adapted(record)
    for column in prompt:  # a field would let a member lack the first segment of a pair, as for a title
        if lookup(record, column) is None:
            raise missing(column, paths_in(record))
    adapted.members_differ = True
    adapted.used.update(_quoted_in(prompt, record))
    name, texts, keys = _options(adapted, choices)
    if len(texts) < 2:
        problem = f"it has {len(texts)} choices, and needs two or more"
        raise Fault("too few members", name, problem, "Add more, or skip it with on_error='skip'")
    if blank := [index for index, text in enumerate(texts) if text is None or not str(text).strip()]:
        raise Fault("empty text", f"{name}[{blank[0]}]", "the choice is blank", "Fill it in, or remove it with map=")
    adapted["options"] = {"option": texts}
    adapted.names |= {"options": name, "options.option": name}
    column, label = find(record, _LABELS)
    if isinstance(label, list) and len(label) == 1:  # as AGIEval has it
        [label] = label
    adapted["label"] = _right_index(label, column, texts, keys)
    adapted.names["label"] = column
    adapted.used.add(column)
    _require_one_answer(adapted, column, texts, keys)
    return adapted


def _quoted_in(prompt: Sequence[str], record: Record) -> list[str]:
    """List the `_QUESTION_COLUMNS` whose text the prompt shows already. Any other of them is refused as unread."""
    others = {
        column: text
        for column in _QUESTION_COLUMNS
        if column not in prompt and isinstance(text := record.get(column), str)
    }
    shown = " ".join(str(lookup(record, column)) for column in prompt) if others else ""
    return [column for column, text in others.items() if text.strip() in shown]


def _require_one_answer(adapted: Adapted, column: str, texts: Sequence[Any], keys: Sequence[str]) -> None:
    """Refuse a record whose label columns name different options, as when its number counts from 1."""
    index = adapted["label"]
    for other in _LABELS:
        label = adapted.source.get(other)
        if index is None or other == column or not isinstance(label, str) or spelling(label).isdecimal():
            continue
        adapted.used.add(other)
        try:
            named = _right_index(label, other, texts, keys)
        except Fault:
            continue  # it may be an explanation
        if named is not None and texts[named] != texts[index]:
            problem = f"it names {show(texts[index])}, but {other!r} names {show(texts[named])}"
            raise Fault("wrong label", column, problem, "Leave the wrong one out with Source(drop=)")


def _stems(choices: str) -> tuple[str, ...]:
    return _STEMS if choices == _LISTS[0] else (choices,)


def _options(adapted: Adapted, choices: str | Sequence[str]) -> tuple[str, list[Any], list[str]]:
    """Return the name of the options' column, their texts, and their keys such as A and B, if they have any."""
    record = adapted.source
    if isinstance(choices, str):
        name, value = find(record, _LISTS) if choices == _LISTS[0] else (choices, lookup(record, choices))
        if value is not None:
            adapted.used.add(name.partition(".")[0])
            refuse_list_as_text(value, name)
            return name, *_texts_and_keys(value, name)
        keys = _option_columns(tuple(map(str, record)), choices)
        if not keys:
            raise missing(name, paths_in(record))
    else:
        keys = dict.fromkeys(choices, "")
        if absent := [column for column in keys if column not in record]:
            raise missing(absent[0], paths_in(record))
    adapted.used.update(keys)
    texts = [record[column] for column in keys]
    while texts and spelling(texts[-1]) in ("", "nan"):  # a table has as many columns as its longest row
        texts.pop()
    return next(iter(keys)), texts, [key for key in keys.values() if key]


def _texts_and_keys(value: Any, column: str) -> tuple[list[Any], list[str]]:
    if isinstance(value, Mapping) and "text" in value:
        return as_list(value["text"]), list(map(spelling, as_list(value.get("label"))))
    if isinstance(value, Mapping):
        filled = {str(key): text for key, text in value.items() if text is not None}  # Arrow adds other records' keys
        if all(isinstance(text, int | float) for text in filled.values()) and any(len(key) > 2 for key in filled):
            problem = f"{show(value)} looks like choices with their scores, and not like keys with their choices"
            raise Fault("wrong type", column, problem, "Make it a list, and give the record a 'label', with map=")
        return list(filled.values()), list(filled)
    members = as_list(value)
    if members and all(isinstance(member, Mapping) and "text" in member for member in members):
        return [member["text"] for member in members], [spelling(member.get("label")) for member in members]
    return members, []


@lru_cache(maxsize=256)
def _option_columns(columns: tuple[str, ...], choices: str) -> dict[str, str]:
    """Find columns such as ending0 and ending1, or A and B. Return them in order, each with its number or letter."""
    matches = [match for column in columns if (match := _COLUMN.fullmatch(column))]
    stems = (*_STEMS, "") if choices == _LISTS[0] else (choices,)  # "" is for bare letters
    for stem in stems:
        own = {match[0]: match[2].upper() for match in matches if match[1].lower() == stem.lower()}
        if len(own) > 1 and (stem or set(own) <= set(_LETTERS)):
            return dict(sorted(own.items(), key=lambda item: item[1].zfill(4)))
    return {}


def _right_index(label: Any, column: str, texts: Sequence[Any], keys: Sequence[str]) -> int | None:
    """Return the index of the option that a label names, or None for an unlabelled record.

    A label may be an index from 0, a key, a letter or the option's text. Refuse it if those readings disagree.
    """
    given = spelling(label)
    if given in _UNLABELLED:
        return None
    if isinstance(label, bool) and label in (truths := truth_indices(texts)):
        return truths[label]
    readings = set()
    if given.isdecimal() and column != "answerKey" and not (column == "answer" and _are_numbers(keys)):
        readings.add(int(given))
    if not (readings and column in ("label", "answer_index", "gold")):
        known = list(keys or ascii_uppercase)
        if given.upper() in known:
            readings.add(known.index(given.upper()))
        if given.isdecimal() and not readings and column == "answerKey":  # with no keys beside it, it counts from 1
            readings.add(int(given) - 1)
        # MMLU's answers are numbers that mean indices, among texts that may spell numbers too.
        alike = [index for index, text in enumerate(texts) if isinstance(label, str) or not isinstance(text, str)]
        if alike and column != "answerKey":
            readings = {index for index in readings if index < len(texts) or keys}
            readings.update([index for index in alike if spelling(texts[index]) == given][:1])
    if len(readings) > 1:
        problem = f"{show(label)} may mean the choice at place {min(readings)} or at {max(readings)}, counting from 0"
        raise Fault("wrong label", column, problem, "Give the record a 'label' that counts from 0, with map=")
    if not readings or not 0 <= min(readings) < len(texts):
        problem = f"{show(label)} names none of its {len(texts)} choices"
        # A label just past either end shows that the other records' labels are off by one too.
        if given == "0":
            raise SourceFault("wrong label", column, problem, "If these count from 0, rename the column to 'label'")
        kind = SourceFault if given == str(len(texts)) else Fault
        raise kind("wrong label", column, problem, "Labels count from 0: if these count from 1, lower all with map=")
    return readings.pop()


def _are_numbers(keys: Sequence[str]) -> bool:
    """Tell whether the keys are numbers, as in WinoGrande, whose `answer` "2" means `option2`."""
    return bool(keys) and all(map(str.isdecimal, keys))


OPTIONS = BuiltIn(adapt_options, _COLUMNS, common_names=_COMMON_NAMES, needed=Needed(), named_columns=_named_columns)


def adapt_labels(record: Record, *, answers: Mapping[str, str], lower: Sequence[str]) -> Adapted:
    """Replace `label` by its entry in `answers`. The columns in `lower` lose their case and their odd spacing."""
    adapted = Adapted(record)
    for name in lower:
        if isinstance(adapted.get(name), str):
            adapted[name] = " ".join(adapted[name].lower().split())
    label, name = spelling(record.get("label")), spelling(record.get("label_name"))
    answer = answers.get(name) or answers.get(label) or answers.get(label.lower())
    if answer is None and label not in _UNLABELLED:
        problem = f"the label {show(record.get('label'))} has no answer"
        if label.isdecimal() and not any(known.isdecimal() for known in answers):
            cure = "Copies of a task number their labels differently, so say which is which with answers={0: ...}"
            raise Fault("answer not allowed", "label", problem, cure)
        raise not_among("answer not allowed", "label", problem, label, answers)
    adapted["label"] = answer
    adapted.used.add("label_name")
    return adapted


LABELS = BuiltIn(adapt_labels, ("label", "label_name"))

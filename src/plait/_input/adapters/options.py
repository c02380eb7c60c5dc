"""Multiple choice as the benchmarks keep it: a list, numbered or lettered columns, or ARC's texts with their keys."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from string import ascii_uppercase
from typing import Any

from plait._core.errors import Fault, SourceFault, show
from plait._input.adapters.aliases import as_list, find
from plait._input.adapters.built_in import BuiltIn
from plait._input.adapters.labels import spelling
from plait._input.records import Adapted, Record, lookup, missing, paths_in, refuse_list_as_text, truth_places
from plait._input.unread import Needed

_LISTS = ("choices", "options", "endings")
_STEMS = ("choice", "option", "ending", "sol", "answer")
_LETTERS = tuple(ascii_uppercase[:10])
_LABELS = ("label", "answerKey", "answer_index", "answer", "gold")
_COLUMN = re.compile(r"(.*?)[ _]?(\d{1,4}|[A-J]|(?<=_)[a-j])")

_COMMON_NAMES = (*_LISTS[1:], *_LABELS[1:], *_LETTERS)
_GROUNDS = ("question", "context", "passage", "article", "paragraph", "story", "premise")  # what an answer rests on
_COLUMNS = (*_LISTS, *_LABELS, *_LETTERS, *_GROUNDS)


def _named(*, choices: str | Sequence[str], prompt: Sequence[str]) -> tuple[str, ...]:
    """The columns that these options may ask for."""
    if not isinstance(choices, str):
        return tuple(choices)
    endings = ("_1", *_LETTERS, *(f"_{letter}" for letter in (*_LETTERS, *map(str.lower, _LETTERS))))
    return (choices, choices.partition(".")[0], *(stem + end for stem in _stems(choices) for end in endings))


def adapt(record: Record, *, choices: str | Sequence[str], prompt: Sequence[str]) -> Adapted:
    """To `options`, whose members have an `option`, and `label`, the right one's place. `prompt` names columns."""
    adapted = Adapted(record)
    for column in prompt:  # a member may lack the first segment of a pair, as it may a title
        if lookup(record, column) is None:
            raise missing(column, paths_in(record))
    adapted.members_differ = True
    adapted.used.update(_quoted_in(prompt, record))
    name, texts, keys = _options(adapted, choices)
    if len(texts) < 2:
        problem = f"it has {len(texts)} choices, and needs two or more"
        raise Fault("too few members", name, problem, "Add more, or skip it with on_error='skip'")
    if blank := [place for place, text in enumerate(texts) if text is None or not str(text).strip()]:
        raise Fault("empty text", f"{name}[{blank[0]}]", "the choice is blank", "Fill it in, or remove it with map=")
    adapted["options"] = {"option": texts}
    adapted.names |= {"options": name, "options.option": name}
    column, label = find(record, _LABELS)
    if isinstance(label, list) and len(label) == 1:  # as AGIEval has it
        [label] = label
    adapted["label"], adapted.names["label"] = _place(label, column, texts, keys), column
    adapted.used.add(column)
    _require_one_answer(adapted, column, texts, keys)
    return adapted


def _quoted_in(prompt: Sequence[str], record: Record) -> list[str]:
    """The columns whose text the prompt has already. Any other of the `_GROUNDS` is refused as unread."""
    grounds = {
        column: text for column in _GROUNDS if column not in prompt and isinstance(text := record.get(column), str)
    }
    shown = " ".join(str(lookup(record, column)) for column in prompt) if grounds else ""
    return [column for column, text in grounds.items() if text.strip() in shown]


def _require_one_answer(adapted: Adapted, column: str, texts: Sequence[Any], keys: Sequence[str]) -> None:
    """A letter or a text beside a number shows if that counts from 1."""
    place = adapted["label"]
    for other in _LABELS:
        label = adapted.source.get(other)
        if place is None or other == column or not isinstance(label, str) or spelling(label).isdecimal():
            continue
        adapted.used.add(other)
        try:
            named = _place(label, other, texts, keys)
        except Fault:
            continue  # it may be an explanation
        if named is not None and texts[named] != texts[place]:
            problem = f"it names {show(texts[place])}, but {other!r} names {show(texts[named])}"
            raise Fault("wrong label", column, problem, "Leave the wrong one out with Source(drop=)")


def _stems(choices: str) -> tuple[str, ...]:
    return _STEMS if choices == _LISTS[0] else (choices,)


def _options(adapted: Adapted, choices: str | Sequence[str]) -> tuple[str, list[Any], list[str]]:
    """The name of their column, their texts, and the keys that the record gives them, if any."""
    record = adapted.source
    if isinstance(choices, str):
        name, value = find(record, _LISTS) if choices == _LISTS[0] else (choices, lookup(record, choices))
        if value is not None:
            adapted.used.add(name.partition(".")[0])
            refuse_list_as_text(value, name)
            return name, *_texts_and_keys(value, name)
        keys = _spread_over(tuple(map(str, record)), choices)
        if not keys:
            raise missing(name, paths_in(record))
    else:
        keys = dict.fromkeys(choices, "")
        for column in keys.keys() - record.keys():
            raise missing(column, paths_in(record))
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
def _spread_over(columns: tuple[str, ...], choices: str) -> dict[str, str]:
    """Columns such as ending0 and ending1, or A and B, in order, each with its number or letter."""
    matches = [match for column in columns if (match := _COLUMN.fullmatch(column))]
    for stem in (*_stems(choices), *[""] * (choices == _LISTS[0])):
        own = {match[0]: match[2].upper() for match in matches if match[1].lower() == stem.lower()}
        if len(own) > 1 and (stem or set(own) <= set(_LETTERS)):
            return dict(sorted(own.items(), key=lambda item: item[1].zfill(4)))
    return {}


def _place(label: Any, column: str, texts: Sequence[Any], keys: Sequence[str]) -> int | None:
    """A label is a place from 0, a key or a letter, or the right choice's text. If those differ, it is refused."""
    given = spelling(label)
    if given in ("", "-1", "nan"):
        return None
    if isinstance(label, bool) and label in (truths := truth_places(texts)):
        return truths[label]
    readings = set()
    if given.isdecimal() and column != "answerKey" and not (column == "answer" and _are_numbers(keys)):
        readings.add(int(given))
    if not (readings and column in ("label", "answer_index", "gold")):
        known = list(keys or ascii_uppercase)
        readings.update([known.index(given.upper())] if given.upper() in known else [])
        if given.isdecimal() and not readings and column == "answerKey":  # with no keys beside it, it counts from 1
            readings.add(int(given) - 1)
        # MMLU's answers are numbers that mean places, among texts that may spell numbers too.
        alike = [place for place, text in enumerate(texts) if isinstance(label, str) or not isinstance(text, str)]
        if alike and column != "answerKey":
            readings = {place for place in readings if place < len(texts) or keys}
            readings.update([place for place in alike if spelling(texts[place]) == given][:1])
    if len(readings) > 1:
        problem = f"{show(label)} may mean the choice at place {min(readings)} or at {max(readings)}, counting from 0"
        raise Fault("wrong label", column, problem, "Give the record a 'label' that counts from 0, with map=")
    if not readings or not 0 <= min(readings) < len(texts):
        problem = f"{show(label)} names none of its {len(texts)} choices"
        # One past an end shows that the other labels, which do name a choice, are off by one too.
        if given == "0":
            raise SourceFault("wrong label", column, problem, "If these count from 0, rename the column to 'label'")
        kind = SourceFault if given == str(len(texts)) else Fault
        raise kind("wrong label", column, problem, "Labels count from 0: if these count from 1, lower all with map=")
    return readings.pop()


def _are_numbers(keys: Sequence[str]) -> bool:
    """As in WinoGrande, whose `answer` "2" means `option2`."""
    return bool(keys) and all(map(str.isdecimal, keys))


OPTIONS = BuiltIn(adapt, _COLUMNS, common_names=_COMMON_NAMES, needed=Needed(), named_columns=_named)

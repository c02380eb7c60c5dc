"""Words with their tags, under the names that the hub's datasets give them, and questions with answers as in SQuAD."""

from __future__ import annotations

from typing import Any

from plait._core.errors import Fault, SourceFault, show
from plait._input.adapters.base import BuiltIn, find
from plait._input.reading.formats.conll_columns import TAGS, WORDS
from plait._input.reading.reshaping.squad import LEVELS
from plait._input.records import Adapted, Record
from plait._input.unread import is_filled

_ALIASES = {"tokens": WORDS, "tags": TAGS}
_SQUAD_COLUMNS = (*LEVELS, "is_impossible", "plausible_answers")
_TAGGING_COLUMNS = (*WORDS, *TAGS, *(f"{name}_name" for name in TAGS))


def adapt_tagging(record: Record, *, words: str, tags: str, inference: bool) -> Adapted:
    """Give the record the columns `words` and `tags`. Only their default names have aliases."""
    adapted = Adapted(record)
    for column in {words, tags} & _ALIASES.keys():
        adapted.names[column], adapted[column] = find(record, _ALIASES[column])
        adapted.used.add(adapted.names[column])
    if tags == "tags":
        found = adapted.names["tags"]
        adapted["tags_name"] = record.get(f"{found}_name")
        adapted.names["tags_name"] = f"{found}_name"
        adapted.used.add(f"{found}_name")
        if not inference:
            _refuse_other_tags(record, found)
    return adapted


def _refuse_other_tags(record: Record, found: str) -> None:
    """Refuse a record with a second column of tags that differs from the `found` one."""
    for other in TAGS:
        if other == found or record.get(other) is None:
            continue
        own, others = _as_list(record[found]), _as_list(record[other])
        if len(own) == len(others) > 1 and _spellings(record, found).isdisjoint(_spellings(record, other)):
            problem = f"{show(found)} and {show(other)} both have a tag for each word, and they differ"
            cure = f"Choose with tags={show(other)}, or leave that column out with drop=[{show(other)}]"
            raise SourceFault("two columns of tags", other, problem, cure)


def _spellings(record: Record, column: str) -> set[tuple[str, ...]]:
    """Return a column's tags as they are written, and also by their ClassLabel names."""
    return {tuple(map(str, _as_list(record.get(name)))) for name in (column, f"{column}_name")} - {()}


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, str):
        return value.split()
    if hasattr(value, "tolist"):
        value = value.tolist()
    return list(value) if isinstance(value, list | tuple) else []


TAGGING = BuiltIn(
    adapt_tagging, _TAGGING_COLUMNS, common_names=_TAGGING_COLUMNS, differs_in_inference=True, layout="conll"
)


def adapt_extraction(record: Record, *, inference: bool) -> Adapted:
    """Give a question that `is_impossible` an empty list of `answers`. Its `plausible_answers` are wrong ones."""
    adapted = Adapted(record)
    adapted.used.update(_SQUAD_COLUMNS)
    if isinstance(question := record.get("question"), str):
        adapted["question"] = question.lstrip()  # some in SQuAD open with more spaces than a row has room for
    answers = record.get("answers")
    has_answer = any(answers.values()) if isinstance(answers, dict) else is_filled(answers)
    if record.get("is_impossible") is False and not (has_answer or inference):
        raise Fault("bad position", "answers", "the question is not impossible, yet has no answer", "Correct one")
    if record.get("is_impossible") is True:
        if has_answer:
            raise Fault("bad position", "answers", "the question is impossible, yet has an answer", "Correct one")
        adapted["answers"] = []
    return adapted


EXTRACTION = BuiltIn(
    adapt_extraction, _SQUAD_COLUMNS, common_names=_SQUAD_COLUMNS, layout="squad", differs_in_inference=True
)

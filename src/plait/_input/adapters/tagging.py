"""Words and their tags, under the names that the hub's datasets give them."""

from __future__ import annotations

from typing import Any

from plait._core.errors import SourceFault, show
from plait._input.adapters.aliases import find
from plait._input.adapters.built_in import BuiltIn
from plait._input.reading.formats.conll_columns import TAGS, WORDS
from plait._input.records import Adapted, Record

_ALIASES = {"tokens": WORDS, "tags": TAGS}
_COLUMNS = (*WORDS, *TAGS, *(f"{name}_name" for name in TAGS))


def adapt(record: Record, *, words: str, tags: str, inference: bool) -> Adapted:
    """Only the default names have other spellings."""
    adapted = Adapted(record)
    for column in {words, tags} & _ALIASES.keys():
        adapted.names[column], adapted[column] = find(record, _ALIASES[column])
        adapted.used.add(adapted.names[column])
    if tags == "tags":
        found = adapted.names["tags"]
        adapted.names["tags_name"], adapted["tags_name"] = f"{found}_name", record.get(f"{found}_name")
        adapted.used.add(f"{found}_name")
        if not inference:
            _refuse_other_tags(record, found)
    return adapted


def _refuse_other_tags(record: Record, found: str) -> None:
    for other in TAGS:
        if other == found or record.get(other) is None:
            continue
        own, others = _as_list(record[found]), _as_list(record[other])
        if len(own) == len(others) > 1 and _spellings(record, found).isdisjoint(_spellings(record, other)):
            problem = f"{show(found)} and {show(other)} both have a tag for each word, and they differ"
            cure = f"Choose with tags={show(other)}, or leave that column out with drop=[{show(other)}]"
            raise SourceFault("two columns of tags", other, problem, cure)


def _spellings(record: Record, column: str) -> set[tuple[str, ...]]:
    """The tags as they stand, and by their names."""
    return {tuple(map(str, _as_list(record.get(name)))) for name in (column, f"{column}_name")} - {()}


def _as_list(value: Any) -> list[Any]:
    value = value.split() if isinstance(value, str) else value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, list | tuple) else []


TAGGING = BuiltIn(adapt, _COLUMNS, common_names=_COLUMNS, differs_in_inference=True, layout="conll")

"""Words and their tags, under the names that the hub's datasets give them."""

from __future__ import annotations

from plait._adapters.aliases import find
from plait._adapters.built_in import BuiltIn
from plait._fields.rows import Adapted, Record

_ALIASES = {"tokens": ("tokens", "words"), "tags": ("tags", "ner_tags", "labels")}
_COLUMNS = tuple(name for names in _ALIASES.values() for name in names)


def adapt(record: Record, *, words: str, tags: str) -> Adapted:
    """Only the default names have other spellings."""
    adapted = Adapted(record)
    for column in {words, tags} & _ALIASES.keys():
        adapted.names[column], adapted[column] = find(record, _ALIASES[column])
        adapted.used.add(adapted.names[column])
    return adapted


TAGGING = BuiltIn(adapt, _COLUMNS, common_names=_COLUMNS, layout="conll")

"""Adapters: plain functions from a record in any known layout to a recipe's own columns.

An adapter passes on what it finds and leaves it to the fields to ask for what is missing, so that one adapter serves
training and inference. It hands on every other column, and says which ones it used.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from plait._adapters import (
    conversations,
    extraction,
    labels,
    options,
    passages,
    preferences,
    reranking,
    summaries,
    tagging,
)
from plait._core.errors import require_one_of
from plait._fields.rows import Adapted, Record
from plait._fields.table import ID_COLUMNS
from plait._reading.wanted import FileLayout


class BuiltIn(NamedTuple):
    """An adapter's function, and what it may read.

    Attributes:
        columns: Those that it read in revision 1. A name that ends in "_1" stands for every number.
        later_columns: Those that it has come to read since.
        common_names: Those of either kind that files often use for something else, and that may well stay unread.
        words: A column with such a word in its name looks as if it matters.
        hints: For a column that is known and left unread, how to use it.
        layout: Files that it reads besides tables and JSON.
        named_columns: From its options to more columns that it may read.
    """

    record: Callable[..., Adapted]
    columns: tuple[str, ...]
    later_columns: tuple[str, ...] = ()
    common_names: tuple[str, ...] = ()
    words: frozenset[str] = frozenset()
    hints: Mapping[str, str] = {}
    table_row: Callable[[Any], Record] = dict
    differs_in_inference: bool = False
    layout: FileLayout | None = None
    named_columns: Callable[..., tuple[str, ...]] | None = None


def _adapt_table_row(record: Record, *, of: str | None = None) -> Adapted:
    """A row as the adapter `of` reads it when it stands in a table."""
    adapted = Adapted(record)
    adapted.update(_BUILT_IN[of].table_row(record) if of else {})
    adapted.used.update([*ID_COLUMNS, *["contents"] * (adapted.get("text") is not record.get("text"))])
    return adapted


_BUILT_IN: dict[str, BuiltIn] = {
    "table": BuiltIn(_adapt_table_row, (*ID_COLUMNS, "contents"), common_names=(*ID_COLUMNS, "contents")),
    "retrieval": BuiltIn(
        passages.adapt,
        passages.COLUMNS,
        passages.LATER_COLUMNS,
        passages.COMMON_NAMES,
        passages.WORDS,
        passages.HINTS,
        passages.as_passage,
        differs_in_inference=True,
    ),
    "ranking": BuiltIn(summaries.adapt, summaries.COLUMNS),
    "labels": BuiltIn(labels.adapt, labels.COLUMNS),
    "chat": BuiltIn(
        conversations.adapt_chat, conversations.COLUMNS, conversations.LATER_COLUMNS, words=conversations.WORDS
    ),
    "context": BuiltIn(conversations.adapt_context, conversations.COLUMNS, words=conversations.WORDS),
    "preference": BuiltIn(preferences.adapt, preferences.COLUMNS, preferences.LATER_COLUMNS, words=conversations.WORDS),
    "unpaired": BuiltIn(conversations.adapt_unpaired, conversations.UNPAIRED_COLUMNS, words=conversations.WORDS),
    "reranking": BuiltIn(
        reranking.adapt,
        (*passages.COLUMNS, *passages.LATER_COLUMNS, *reranking.COLUMNS),
        common_names=passages.COMMON_NAMES,
        words=passages.WORDS,
        table_row=reranking.as_passage,
        differs_in_inference=True,
    ),
    "options": BuiltIn(options.adapt, options.COLUMNS, common_names=options.COMMON_NAMES, named_columns=options.named),
    "documents": BuiltIn(Adapted, (), layout="lines"),
    "tagging": BuiltIn(tagging.adapt, tagging.COLUMNS, common_names=tagging.COLUMNS, layout="conll"),
    "extraction": BuiltIn(
        extraction.adapt, extraction.COLUMNS, common_names=extraction.COLUMNS, layout="squad", differs_in_inference=True
    ),
}


@dataclass(frozen=True)
class Adapter:
    """A built-in adapter by its name and options, which is all that a saved spec holds of it."""

    name: str
    options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_one_of("adapter", self.name, _BUILT_IN)

    @property
    def built_in(self) -> BuiltIn:
        own = _BUILT_IN[self.name]
        return own._replace(columns=(*own.columns, *own.named_columns(**self.options))) if own.named_columns else own

    def function(self, *, inference: bool) -> Callable[[Record], Adapted]:
        mode = {"inference": inference} if self.built_in.differs_in_inference else {}
        return partial(self.built_in.record, **self.options, **mode)

    def table_row(self, row: Record) -> Record:
        return self.built_in.table_row(row)

"""Adapters: plain functions from a record in any known layout to a recipe's own columns.

An adapter passes on what it finds and leaves it to the fields to ask for what is missing, so that one adapter serves
training and inference. It hands on every other column, and says which ones it used.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from plait._core.arguments import require_one_of
from plait._input.adapters import (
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
from plait._input.adapters.built_in import BuiltIn
from plait._input.records import ID_COLUMNS, Adapted, Record


def _adapt_table_row(record: Record, *, of: str | None = None) -> Adapted:
    """A row as the adapter `of` reads it when it stands in a table."""
    adapted = Adapted(record)
    adapted.update(_BUILT_IN[of].table_row(record) if of else {})
    adapted.used.update([*ID_COLUMNS, *["contents"] * (adapted.get("text") is not record.get("text"))])
    return adapted


_BUILT_IN: dict[str, BuiltIn] = {
    "table": BuiltIn(_adapt_table_row, (*ID_COLUMNS, "contents"), common_names=(*ID_COLUMNS, "contents")),
    "retrieval": passages.RETRIEVAL,
    "ranking": summaries.RANKING,
    "labels": labels.LABELS,
    "chat": conversations.CHAT,
    "context": conversations.CONTEXT,
    "preference": preferences.PREFERENCE,
    "unpaired": conversations.UNPAIRED,
    "reranking": reranking.RERANKING,
    "options": options.OPTIONS,
    "documents": BuiltIn(Adapted, (), layout="lines"),
    "tagging": tagging.TAGGING,
    "extraction": extraction.EXTRACTION,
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

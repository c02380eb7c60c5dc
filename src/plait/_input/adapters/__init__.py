"""Adapters: plain functions from a record in any known layout to a recipe's own columns.

An adapter passes on what it finds and leaves it to the fields to ask for what is missing, so that one adapter serves
training and inference. It hands on every other column, and says which columns it used. `plait.adapters` has the
public names, and `base` what all adapters share.

    retrieval, reranking  A query with passages. `grades` checks the passages' own judgments.
    ranking               A source with scored candidates.
    conversations         Chats. `turns` finds the messages among a record's columns.
    preferences           A chosen and a rejected answer. `pairs` has the providers' own layouts.
    choices               Multiple choice, and class labels as words.
    spans                 Tagged words, and answers within a context.
    rollouts              Ready ids, with masks that say which to learn.

`judgments` is no adapter. It makes records for retrieval from queries and the `trec_files` that judge them.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from plait._core.arguments import require_one_of
from plait._input.adapters import choices, conversations, preferences, ranking, reranking, retrieval, rollouts, spans
from plait._input.adapters.base import BuiltIn
from plait._input.records import ID_COLUMNS, Adapted, Record


def _adapt_table_row(record: Record, *, of: str | None = None) -> Adapted:
    """Read a table's row as the adapter named `of` does, for a spec that encodes a table on its own."""
    adapted = Adapted(record)
    if of:
        adapted.update(_BUILT_IN[of].table_row(record))
    adapted.used.update(ID_COLUMNS)
    if adapted.get("text") is not record.get("text"):
        adapted.used.add("contents")
    return adapted


_BUILT_IN: dict[str, BuiltIn] = {
    "table": BuiltIn(_adapt_table_row, (*ID_COLUMNS, "contents"), common_names=(*ID_COLUMNS, "contents")),
    "retrieval": retrieval.RETRIEVAL,
    "ranking": ranking.RANKING,
    "labels": choices.LABELS,
    "chat": conversations.CHAT,
    "context": conversations.CONTEXT,
    "preference": preferences.PREFERENCE,
    "unpaired": conversations.UNPAIRED,
    "reranking": reranking.RERANKING,
    "options": choices.OPTIONS,
    "documents": BuiltIn(Adapted, (), layout="lines"),
    "tagging": spans.TAGGING,
    "extraction": spans.EXTRACTION,
    "rollouts": rollouts.ROLLOUTS,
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
        if own.named_columns is None:
            return own
        named = own.named_columns(**self.options)
        common = (*own.common_names, *named) if own.named_are_common else own.common_names
        return own._replace(columns=(*own.columns, *named), common_names=common)

    def function(self, *, inference: bool) -> Callable[[Record], Adapted]:
        """Return the function that adapts one record, with the options bound."""
        mode = {"inference": inference} if self.built_in.differs_in_inference else {}
        return partial(self.built_in.adapt, **self.options, **mode)

    def table_row(self, row: Record) -> Record:
        return self.built_in.table_row(row)

"""Adapters: plain functions from a record in any known layout to a recipe's own columns.

An adapter passes on what it finds and leaves it to the fields to ask for what is missing, so that one adapter serves
training and inference.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from plait._adapters import conversations, labels, passages, summaries
from plait._core.errors import require_one_of


class _BuiltIn(NamedTuple):
    record: Callable[..., Mapping[str, Any]]
    columns: tuple[str, ...]
    table_row: Callable[[Any], Mapping[str, Any]] = dict


_BUILT_IN = {
    "retrieval": _BuiltIn(passages.adapt, passages.COLUMNS, passages.as_passage),
    "ranking": _BuiltIn(summaries.adapt, summaries.COLUMNS),
    "labels": _BuiltIn(labels.adapt, labels.COLUMNS),
    "chat": _BuiltIn(conversations.adapt_chat, conversations.CHAT_COLUMNS),
    "context": _BuiltIn(conversations.adapt_context, conversations.CHAT_COLUMNS),
    "preference": _BuiltIn(conversations.adapt_preference, conversations.PREFERENCE_COLUMNS),
}


@dataclass(frozen=True)
class Adapter:
    """A built-in adapter by its name and options, which is all that a saved spec holds of it."""

    name: str
    options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_one_of("adapter", self.name, _BUILT_IN)

    @property
    def columns(self) -> tuple[str, ...]:
        """Those that it may read. A name that ends in "_1" stands for every number."""
        return _BUILT_IN[self.name].columns

    def record(self, record: Mapping[str, Any]) -> Mapping[str, Any]:
        return _BUILT_IN[self.name].record(record, **self.options)

    def table_row(self, row: Mapping[str, Any]) -> Mapping[str, Any]:
        return _BUILT_IN[self.name].table_row(row)
